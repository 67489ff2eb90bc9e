"""Turns settings into a run: resolves them, starts the backend, measures and publishes."""
