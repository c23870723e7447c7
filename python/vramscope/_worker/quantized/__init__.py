"""Quantized weights: those of a checkpoint, and those that `--quantize` makes as it loads.

Each of the `formats` knows how it stores a matrix, so a config is enough to give a checkpoint's `layout`.
transformers loads that from sparse files. Where it cannot run a format here, `stand_in` holds the same bytes,
and the model's ordinary code runs beside them.
"""
