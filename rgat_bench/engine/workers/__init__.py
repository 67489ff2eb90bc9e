"""Runs one backend in many processes, on this machine or on a Ray cluster."""
