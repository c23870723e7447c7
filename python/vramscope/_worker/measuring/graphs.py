"""Captures a forward pass as a CUDA graph."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..subject import Inputs
from . import attention

#: Lazy set-up, such as a library's handles and plans, must not be captured.
WARM_UP_PASSES = 3


@dataclass
class Graph:
    graph: torch.cuda.CUDAGraph
    #: A replay writes to these, so they must stay allocated.
    outputs: Any
    #: How its attention differs from that of the eager pass, if it does.
    other_attention: str | None = None


def capture(forward: Callable[[], Any], inputs: Inputs, is_compiled: bool) -> Graph:
    """Capture `forward`, which reads `inputs`."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.no_grad(), torch.cuda.stream(stream):
        if is_compiled:
            # The same compiled code runs in both rows. Watching it would have it compiled again.
            for _ in range(WARM_UP_PASSES):
                forward()
            return _record(forward, stream)

        with attention.watching() as eager:
            forward()
        # Nothing is padded, and transformers would read the mask back to see that, which a graph cannot.
        inputs.pop("attention_mask", None)
        for _ in range(WARM_UP_PASSES - 2):
            forward()
        with attention.watching() as last:
            forward()
        with attention.watching(like=last) as captured:
            graph = _record(forward, stream)
    graph.other_attention = attention.difference(eager.calls, captured.calls)
    return graph


def _record(forward: Callable[[], Any], stream: torch.cuda.Stream) -> Graph:
    # The memory figures are the graph's own, so the warm-up's cache and peaks go.
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        return Graph(graph, forward())
