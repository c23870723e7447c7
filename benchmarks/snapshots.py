"""Writes a large snapshot of a training loop, in the form that PyTorch gives its own."""

import pickle
import random
import sys
from pathlib import Path
from typing import Any

LIVE_BLOCKS = 2000


def snapshot(events: int) -> dict[str, Any]:
    draw = random.Random(0)
    files = ["train.py", "model.py", *(f"/env/site-packages/torch/nn/modules/part{n}.py" for n in range(9))]
    frames = [{"name": f"function{n}", "filename": draw.choice(files), "line": n} for n in range(500)]
    calls = [draw.choices(frames, k=11) for _ in range(LIVE_BLOCKS)]
    sizes = [512 << draw.randrange(16) for _ in calls]
    trace: list[dict[str, Any]] = []

    def note(action: str, block: int) -> None:
        # As in a real snapshot, the frames are shared and the list of them is not.
        place = {"addr": (1 << 46) + (block << 24), "size": sizes[block], "stream": 0}
        trace.append({"action": action, **place, "time_us": 10**15 + len(trace), "frames": calls[block][:]})

    while len(trace) < events:
        for block in range(LIVE_BLOCKS):
            note("alloc", block)
        for block in reversed(range(LIVE_BLOCKS)):
            note("free_requested", block)
            note("free_completed", block)
    free = {
        "address": 1 << 46,
        "size": 2 * sum(sizes),
        "requested_size": 0,
        "state": "inactive",
        "frames": [],
    }
    segment = {"device": 0, "address": 1 << 46, "total_size": free["size"], "stream": 0, "blocks": [free]}
    return {"segments": [segment], "device_traces": [trace]}


if __name__ == "__main__":
    with Path(sys.argv[2]).open("wb") as file:
        pickle.dump(snapshot(int(sys.argv[1])), file, protocol=4)
