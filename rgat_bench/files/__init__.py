"""Helpers for files and folders, which know nothing about graphs or runs."""
