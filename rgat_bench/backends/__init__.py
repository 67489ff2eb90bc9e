"""Backends turn node ids into logits."""
