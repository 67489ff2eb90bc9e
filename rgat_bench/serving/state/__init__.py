"""Keeps a server's updates on disk, and applies them to its graph."""
