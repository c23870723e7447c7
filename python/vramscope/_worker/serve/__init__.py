"""Drives vLLM's engine for the role `serve`.

- `settings` turns the model and the flags into vLLM's config.
- `mirror` lets one rank meet the rest of its tensor-parallel group, which is not there.
- `layers` describes the model, from which the program prices each step.
- `scheduling` runs vLLM's scheduler through a benchmark.
"""
