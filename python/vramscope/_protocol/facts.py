"""A function that makes each fact of `crates/protocol/src/fact.rs`.

`facts.pyi` has their signatures, which mypy checks. The probe rejects a fact that does not match.
"""

from collections.abc import Callable

Fact = dict[str, object]


def __getattr__(name: str) -> Callable[..., Fact]:
    if not name.islower() or name.startswith("_"):
        raise AttributeError(name)
    return lambda **fields: {"type": name, **fields}
