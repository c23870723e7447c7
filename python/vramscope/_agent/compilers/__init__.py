"""Makes Triton and `torch.compile` quick in a dry run, with the allocations of a first run on a real card.

- `folders` keeps their own caches in the scratch folder, so each run starts with empty ones.
- `cache` reads and writes the entries that outlast a run.
- `versions` identifies the compilers, for the keys of those entries.
- `kernels` skips or keeps the compiling of Triton's kernels.
- `graphs` keeps the graphs of Inductor and AOTAutograd.
- `tuning` cuts autotuning down to what allocates. Its results are never kept, since a first run has none.
"""
