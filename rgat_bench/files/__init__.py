"""Provides file and folder helpers that know nothing about graphs or runs."""
