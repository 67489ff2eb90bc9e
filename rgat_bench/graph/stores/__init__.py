"""Prepared stores on disk and shared stores in memory."""
