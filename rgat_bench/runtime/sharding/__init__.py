"""Features that are split between the workers of a Ray cluster."""
