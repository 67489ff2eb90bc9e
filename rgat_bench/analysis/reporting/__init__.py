"""Builds the content of `report`, and renders it as HTML and Markdown."""
