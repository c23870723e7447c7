"""Callbacks that log memory: `vramscope.callbacks.transformers` and `vramscope.callbacks.lightning`."""
