"""Compares a backend's answers with the plain model in float64."""
