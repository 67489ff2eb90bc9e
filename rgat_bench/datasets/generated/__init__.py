"""Random graphs in IGBH's layout."""
