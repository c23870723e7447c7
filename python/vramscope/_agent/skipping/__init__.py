"""Shortens a long generation, without changing what the allocator is asked for.

Each token takes a forward pass, and each pass makes the requests of the one before, a little larger. Once
that has been seen, the next passes are not run. Their requests are replayed on PyTorch's allocator, the
program's tensors are given the sizes that they would have reached, and `generate` goes on from there. The
next real step checks the prediction. If it fails, the allocator has a false history, and the work
has to start again.

Start at `decoding`, which decides for each token whether to run it.

- `programs` picks the calls of `generate` to shorten under `run`.
- `requests` records and replays what a step asks of the allocator.
- `state` reads and moves what the program carries from one step to the next.
- `trend` predicts both.
- `boundaries` has the lengths at which a step may differ from those before. Those are always run.
"""

from .decoding import shortened

__all__ = ["shortened"]
