"""The decoder of a link model, which scores a pair from its two nodes' rows alone."""
