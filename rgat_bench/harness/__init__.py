"""Holds all the code that drives LoadGen or reads its files."""
