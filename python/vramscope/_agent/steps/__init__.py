"""Counts the iterations of a training loop. With `--steps`, runs the largest batch too, and then stops.

- `iterations` counts, and decides when to stop.
- `worst_batch` chooses the batches that must run first, and says what could not be checked.
- `look_ahead` finds them, by reading the rest of the epoch.
- `loaders` wraps each `DataLoader`, so that the program can be given those batches early.
- `batch_log` records the batches that a loader has produced, and `shapes` measures one.
"""
