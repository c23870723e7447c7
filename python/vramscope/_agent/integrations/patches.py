"""Wraps a library's functions."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from ..tracebacks import call_original, wrapper_of

#: Some of these functions are called for every layer of every step.
_signature = functools.cache(inspect.signature)


class Call:
    """A call that is about to be made. Its arguments go by name, however they were passed."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._function, self._args, self._kwargs = function, list(args), kwargs
        self._parameters = _signature(function).parameters
        in_order = [
            name for name, each in self._parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD
        ]
        self._positions = dict(zip(in_order, range(len(args)), strict=False))

    def __getitem__(self, name: str) -> Any:
        """The argument, or None if it was not given."""
        return self._args[self._positions[name]] if name in self._positions else self._kwargs.get(name)

    @property
    def first(self) -> Any:
        """For a function whose names a decorator has hidden."""
        return self.values[0]

    @property
    def values(self) -> list[Any]:
        return [*self._args, *self._kwargs.values()]

    def __call__(self, **changes: Any) -> Any:
        """Make the call, with other values for those of these arguments that the function has."""
        args, kwargs = list(self._args), dict(self._kwargs)
        for name, value in changes.items():
            if name in self._positions:
                args[self._positions[name]] = value
            elif name in self._parameters or name in kwargs:
                kwargs[name] = value
        return call_original(self._function, *args, **kwargs)


def wrap(owner: Any, path: str, hook: Callable[[Call], Any]) -> None:
    """Have `hook` answer the calls of a function, such as "init" or "Run.__init__".

    If there is no such function, as in another version of the library, there is nothing to do.
    """
    *parents, name = path.split(".")
    for parent in parents:
        owner = getattr(owner, parent, None)
    function = getattr(owner, name, None)
    if function is None or not inspect.isfunction(inspect.unwrap(function)):
        return

    @wrapper_of(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(Call(function, args, kwargs))

    setattr(owner, name, wrapper)
