"""What an operator reads and writes, and how to call it again from Python."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C

#: In-place operators that never look at what they overwrite.
_OVERWRITING = {
    *("copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_", "_cummax_helper", "_cummin_helper"),
    *("bernoulli_", "cauchy_", "exponential_", "geometric_", "log_normal_", "normal_", "random_", "uniform_"),
}

#: Arguments that batch norm and RReLU write in training, though their schemas do not say so.
_UNDECLARED = {"running_mean", "running_var", "noise"}

#: The widest dtype for each type of Python number.
_WIDEST = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}

#: `list | tuple` would build a new union at each use, which shows in the cost of every operator.
_SEQUENCES = (list, tuple)

#: Runs an operator's kernel, and returns its result.
Run = Callable[[], Any]
#: An operator's arguments, each at its position or, if it is keyword-only, under its name.
Arguments = dict[int | str, Any]


def tensors(value: object) -> Iterator[Tensor]:
    """The tensors in an argument or a result."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, _SEQUENCES):
        for each in value:
            yield from tensors(each)


class Signature:
    """One overload of an operator, such as `aten::add.Tensor`."""

    def __init__(self, qualified_name: str) -> None:
        self.namespace, _, rest = qualified_name.partition("::")
        self.name, _, overload = rest.partition(".")
        self.op = getattr(getattr(getattr(torch.ops, self.namespace), self.name), overload or "default")
        self._redispatch = self.op._handle.redispatch_boxed
        #: For each set of dispatch keys: the key whose kernel can be called with a number, if there is one.
        self._takes_numbers_at: dict[int, Any] = {}
        self.random = torch.Tag.nondeterministic_seeded in self.op.tags

        #: Where each argument is in `Arguments`, by its name.
        self.keys: dict[str, int | str] = {}
        self.defaults: dict[str, Any] = {}
        #: The keys of the tensor arguments whose values it reads, and of those that it writes.
        self.read: list[int | str] = []
        self.written: list[int | str] = []
        #: The positions of the arguments that are single tensors. The caller may have given a number there.
        self.operands: list[int] = []
        for position, argument in enumerate(self.op._schema.arguments):
            key = self.keys[argument.name] = argument.name if argument.kwarg_only else position
            self.defaults[argument.name] = argument.default_value
            if "Tensor" not in str(argument.type):
                continue
            is_written = argument.alias_info is not None and argument.alias_info.is_write
            if is_written or (argument.name in _UNDECLARED and "backward" not in self.name):
                self.written.append(key)
            if not (is_written and (argument.is_out or self.name in _OVERWRITING)):
                self.read.append(key)
            if isinstance(key, int) and "List" not in str(argument.type):
                self.operands.append(key)

    def get(self, arguments: Arguments, name: str) -> Any:
        """An argument by name; None if the operator has no such argument."""
        return arguments.get(self.keys.get(name, name), self.defaults.get(name))

    def outputs(self, arguments: Arguments, result: object) -> list[Tensor]:
        """What a call returned, and then what else it wrote to."""
        found = list(tensors(result))
        for key in self.written:
            # An operator that returns what it wrote returns it first. Looking no further keeps `_foreach`
            # operators, which write long lists, from taking quadratic time.
            first = found[:2]
            found += [each for each in tensors(arguments.get(key)) if not any(each is it for it in first)]
        return found

    def bind(self, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Run:
        """A call of the kernel for the highest of the dispatch keys `keys`."""
        for position in self.operands:
            if position < len(args) and type(args[position]) in _WIDEST:
                return self._bind_with_numbers(keys, args, kwargs)
        return functools.partial(self._redispatch, keys, *args, **kwargs)

    def _bind_with_numbers(self, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Run:
        """The dispatcher hands Python the 2 of `x * 2` as a number, and wants it back as a tensor."""
        if (route := keys.raw_repr()) not in self._takes_numbers_at:
            key = keys.highestPriorityTypeId()
            takes_them = _C._should_allow_numbers_as_tensors(
                self.name
            ) and self.op.has_kernel_for_dispatch_key(key)
            self._takes_numbers_at[route] = key if takes_them else None
        if (key := self._takes_numbers_at[route]) is not None:
            return functools.partial(self.op._op_dk, key, *args, **kwargs)
        operands = [args[position] for position in self.operands if position < len(args)]
        partner = next((each for each in reversed(operands) if isinstance(each, Tensor)), None)
        wrapped = list(args)
        for position in self.operands:
            if position < len(args) and type(args[position]) in _WIDEST:
                wrapped[position] = as_tensor(args[position], partner)
        return functools.partial(self._redispatch, keys, *wrapped, **kwargs)


def as_tensor(value: complex, partner: Tensor | None) -> Tensor:
    """A number as a tensor, to be combined with `partner`.

    It keeps its full precision, unless that would give the result another dtype than the number would.
    """
    if partner is None:
        return torch.scalar_tensor(value, dtype=torch.result_type(value, value))
    exact = torch.scalar_tensor(value, dtype=_WIDEST[type(value)])
    wanted = torch.result_type(partner, value)
    return exact if torch.result_type(partner, exact) == wanted else exact.to(wanted)
