"""Importing this on the virtual GPU collects the work of each kernel in `launched`."""

import json
from typing import Any

from _vramscope._agent import operators
from _vramscope._agent.timing import clock, observer
from _vramscope._protocol import codec

launched: list[Any] = []
_described, _describe = {}, clock.describe


def _remember(name: str, work: Any, *rest: Any, **named: Any) -> int:
    number = _describe(name, work, *rest, **named)
    _described[number] = json.loads(codec.encode(work))
    return number


clock.describe = _remember
observer._time = lambda number, *_: launched.append(_described[number])
# With an observer that has to see every call, none is routine.
operators.observe(lambda _signature, _arguments, run: run())
