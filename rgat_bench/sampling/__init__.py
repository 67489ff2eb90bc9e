"""Samples the neighbourhoods of seed nodes."""
