"""The parts of `compliance`, `submit` and `check`."""
