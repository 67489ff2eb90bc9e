"""Implements the `compliance`, `submit` and `check` commands."""
