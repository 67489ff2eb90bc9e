"""The one description of a model, which every backend reads, and its plain interpreter."""
