"""Prints the kernels of `validation/readings`' operators on the virtual GPU, one line of JSON for each."""

import json
import sys
from pathlib import Path

from tracing import launched

VALIDATION = Path(__file__).parents[4] / "validation"
sys.path.insert(0, str(VALIDATION / "workloads"))
from operators import GROUPS  # noqa: E402

readings = json.loads((VALIDATION / "readings/operators.json").read_text())
for group, calls in GROUPS.items():
    for name, call in calls():
        call()
        launched.clear()
        call()
        seconds = readings[f"{group}: {name}"]["seconds"]
        print(
            json.dumps({"group": group, "name": name, "card": "h100", "seconds": seconds, "works": launched})
        )
