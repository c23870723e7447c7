"""torchvision: lets non-maximum suppression keep every box, which is the case that needs the most memory."""

import os
from typing import Any

from ..._protocol import variables
from ..hooks import FIGURE, Prepare


def _keep_every_box(_boxes: object) -> None:
    import torch

    from .. import operators
    from ..values import reads
    from ..values.computing import memory

    def observer(_signature: object, _arguments: object, run: operators.Run) -> Any:
        # Its kernel fills in a mask that began as zeros, and no hook sees that.
        with reads.of_unknown_masks():
            kept = run()
        if kept.numel() and memory.is_small(kept):
            memory.write(kept, torch.arange(len(kept), device="cpu"), memory.GUESSED)
        return kept

    operators.observe_operator("torchvision::nms", observer)


_HAS_VALUES = variables.is_dry_run() and os.environ.get(variables.VALUES) != "off"
PATCHES = [Prepare("torchvision.ops.boxes:nms", _keep_every_box, FIGURE, when=_HAS_VALUES, after_cuda=True)]
