"""Compares a backend's answers with the reference model in float64."""
