"""Compares and explains runs, with timed trials, hardware ceilings and reports."""
