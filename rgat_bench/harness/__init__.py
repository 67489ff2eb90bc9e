"""All that touches LoadGen."""
