"""Finds each source's best targets, exactly, without ever holding all of the scores."""
