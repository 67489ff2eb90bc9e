"""Turns settings into an open `Engine`: choosing, loading, batching and workers. No LoadGen."""
