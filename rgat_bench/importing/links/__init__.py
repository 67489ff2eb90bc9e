"""Splits a user's model of links into a decoder, and an encoder that is imported as usual."""
