"""GPU memory for PyTorch: will it fit, why did it run out, how fast will it be, and how many can it serve.

Sizes are bytes. Importing this package does not import torch, and every call works with no GPU.
"""

from ._collector import Collector, Sample
from ._commands import fit, plan, run, serve
from ._core import version as __version__
from ._distributed import Placement, RankTable, RankUsage, gather_usage, init_distributed, print_rank_0
from ._models import ModelSize, format_count, model_size
from ._report import Report
from ._torch import no_dispatch, seed_all
from ._track import Phase, Tracker, track
from ._usage import BlockUsage, Usage, block_usage, log_usage, usage

__all__ = [
    "BlockUsage",
    "Collector",
    "ModelSize",
    "Phase",
    "Placement",
    "RankTable",
    "RankUsage",
    "Report",
    "Sample",
    "Tracker",
    "Usage",
    "__version__",
    "block_usage",
    "fit",
    "format_count",
    "gather_usage",
    "init_distributed",
    "log_usage",
    "model_size",
    "no_dispatch",
    "plan",
    "print_rank_0",
    "run",
    "seed_all",
    "serve",
    "track",
    "usage",
]
