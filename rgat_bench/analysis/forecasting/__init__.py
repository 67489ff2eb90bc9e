"""Estimates what IGBH-full will take on this machine, from short measurements."""
