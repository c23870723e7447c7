"""Runs any pipeline of diffusers from its `model_index.json` and its components' configs.

A `plan` reads the `index` and settles the job. The `components` are built with no weights, and `prompts`
supplies the tokenizers. The `call` comes from the signature of the pipeline's own `__call__`, and from a
`rehearsal` of it. After `placement`, the `pipeline` does its `generation` or trains a `lora`.
"""

from ..._agent import environment
from . import postponed

environment.require("diffusers")
# diffusers imports it whenever it is installed, and it starts CUDA, which would not survive a fork.
postponed.postpone("bitsandbytes")

from .pipeline import Pipeline  # noqa: E402

__all__ = ["Pipeline"]
