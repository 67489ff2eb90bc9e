"""Implements the command line: it parses flags, runs a command and prints the result."""
