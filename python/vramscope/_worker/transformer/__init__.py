"""Runs a model of transformers from its config.

A `draft` reads the config, and a `plan` adds one of the `families` and the precision. The `model` is built
with no weights, and `placement` puts it on its devices. The `subject` then gives it `inputs` and runs it.

This file imports nothing, so that `families` can check `--task` before torch is imported.
"""
