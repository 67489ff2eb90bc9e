"""Checks a backend's answers against the plain model in float64."""
