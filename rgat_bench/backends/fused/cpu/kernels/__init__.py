"""The inner loops, which are generated for each instruction set and number format."""
