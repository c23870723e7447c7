"""diffusers: `--no-weights` for a folder that has only configs."""

import os

from ..._protocol import variables
from ..hooks import SAFETY, Replace

_LOAD = "diffusers.models.modeling_utils:ModelMixin.from_pretrained"
PATCHES = [
    Replace(_LOAD, "checkpoints.missing.supply_to_diffusers", SAFETY, when=variables.NO_WEIGHTS in os.environ)
]
