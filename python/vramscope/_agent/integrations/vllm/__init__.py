"""Lets stock vLLM size its cache on the virtual GPU, and records what it found. The sizing is never changed.

- `engine` records the settings and the cache, in the process that schedules.
- `ranks` records what each rank takes, and gives it the context that a real one has.
- `kernels` stands in for the kernels that vLLM and FlashInfer would compile.
- `prices` tells the virtual clock what those kernels, and its others, do.
- `tokens` gives requests their tokens.
- `fallbacks` flags the paths that a production image would not take.
- `models` loads a model with no weights.
- `server` keeps `vllm serve` to this machine, and ends it once it is ready.
"""
