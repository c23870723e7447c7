"""Intercepts every CUDA operator at the dispatcher, and hands each call to the observers.

    def count(signature, arguments, run):
        calls[signature.name] += 1
        return run()

    operators.observe(count)

- `hook` registers the kernels that intercept. Nothing is hooked until there is an observer.
- `lessons` lets the virtual GPU run the calls that no observer needs to see again.
- `signature` says what an operator reads and writes, and calls it again from Python.
"""

from . import lessons
from .hook import Observer, hide_from_dynamo, observe, observe_on_host, observe_operator
from .signature import Arguments, Run, Signature, tensors

__all__ = [
    "Arguments",
    "Observer",
    "Run",
    "Signature",
    "hide_from_dynamo",
    "lessons",
    "observe",
    "observe_on_host",
    "observe_operator",
    "tensors",
]
