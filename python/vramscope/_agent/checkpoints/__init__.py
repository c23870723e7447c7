"""Checkpoints with no weights in them, for `run --no-weights` and for the worker."""
