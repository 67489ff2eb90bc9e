"""The inner loops, which are generated for each engine and number format."""
