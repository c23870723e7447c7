"""Drives vLLM's engine for the role `serve`.

- `settings` turns the model and the flags into vLLM's config.
- `requests` gives the engine requests.
- `stopwatch` times its steps in each rank, and `layers` describes the work that the clock cannot see.
"""
