"""The one way to change another library. Each change is a `Patch`, a row of a table in `adapters`.

Libraries move their internals often. So a row says what it means if its function, an argument or its module
is missing, and vramscope is told of every such miss.
"""

from __future__ import annotations

import atexit
import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from importlib.machinery import ModuleSpec, all_suffixes
from types import ModuleType
from typing import TYPE_CHECKING, Any, Final

from .._protocol import facts, variables
from .imports import when_found, when_imported
from .tracebacks import call_original, hide_own_frames, wrapper_of

if TYPE_CHECKING:
    from .._protocol.facts import OnMiss

#: Without the patch a dry run could do harm, so it is refused.
SAFETY: Final = "safety"
#: The figures could be wrong, so the verdict comes with a caveat.
FIGURE: Final = "figure"
#: The totals are right, but memory may be put down to the wrong purpose or line.
LABEL: Final = "label"
#: The run is only slower, or fails in plain sight. `--verbose` logs the miss.
SPEED: Final = "speed"


@functools.cache
def _parameters(function: Callable[..., Any]) -> Mapping[str, Any]:
    import inspect

    return inspect.signature(function).parameters


class Call:
    """A call that is about to be made. Its arguments go by name, however they were passed."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function, self._args, self._kwargs = function, args, kwargs

    def __getitem__(self, name: str) -> Any:
        """The argument, or None if it was not given."""
        return self._positional().get(name, self._kwargs.get(name))

    @property
    def first(self) -> Any:
        """The first argument: a method's object, or one whose name a decorator has hidden."""
        return self.values[0]

    @property
    def values(self) -> list[Any]:
        return [*self._args, *self._kwargs.values()]

    @property
    def keywords(self) -> dict[str, Any]:
        """The arguments that were passed by name."""
        return dict(self._kwargs)

    def __call__(self, **changes: Any) -> Any:
        """Make the call, with other values for those of these arguments that the function has."""
        args, kwargs = list(self._args), dict(self._kwargs)
        for name, value in changes.items():
            if name in (given := list(self._positional())):
                args[given.index(name)] = value
            elif name in _parameters(self.function) or name in kwargs:
                kwargs[name] = value
        return call_original(self.function, *args, **kwargs)

    def _positional(self) -> dict[str, Any]:
        parameters = _parameters(self.function).values()
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        return dict(zip(names, self._args, strict=False))


def answered_by(hook: Callable[[Call], Any], function: Callable[..., Any]) -> Callable[..., Any]:
    return wrapper_of(function)(lambda *args, **kwargs: hook(Call(function, args, kwargs)))


def answered_eagerly_by(hook: Callable[[Call], Any], function: Callable[..., Any]) -> Callable[..., Any]:
    """The same, except that `torch.compile` traces the function with no hook."""
    is_compiling = sys.modules["torch"].compiler.is_compiling

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return function(*args, **kwargs)
        try:
            return hook(Call(function, args, kwargs))
        except BaseException as error:
            hide_own_frames(error)
            raise

    return wrapper


def precede(target: str, before: Callable[..., None]) -> None:
    """Pass the arguments of each call to `before` first. It is for the standard library, whose names stay."""

    def apply(place: str, module: ModuleType) -> None:
        *parents, name = _path(place)
        owner = _look_up(module, parents)
        original = getattr(owner, name)

        @wrapper_of(original)
        def preceded(*args: Any, **kwargs: Any) -> Any:
            before(*args, **kwargs)
            return call_original(original, *args, **kwargs)

        if owner is module:
            # Pickle looks a function up by these.
            preceded.__module__, preceded.__qualname__ = module.__name__, name
        setattr(owner, name, preceded)

    for place in target.split(" | "):
        when_imported(place.partition(":")[0], functools.partial(apply, place))


class Patch:
    """Has `hook` answer each `Call` of a function, once the program imports its module.

    - `target` is "package.module:Class.method". Several, with " | " between them, are its names in different
      versions. All that exist are patched, and it is a miss if none does.
    - `hook` may be the name of a function under `_agent`, whose file is then imported only if it is needed.
    - `uses` names the arguments that the hook relies on, as in "key gm|mod".
    - Outside the releases from `since` to `until`, the target need not exist.
    - `when` says whether this run needs the patch. By default, any dry run does.
    - `after_cuda` puts it off until the process uses CUDA.
    """

    def __init__(
        self,
        target: str,
        hook: Callable[[Any], Any] | str,
        on_miss: OnMiss,
        *,
        uses: str = "",
        since: tuple[int, int] = (0, 0),
        until: tuple[int, int] = (sys.maxsize, 0),
        when: bool = variables.is_dry_run(),
        after_cuda: bool = False,
    ) -> None:
        self.places = target.split(" | ")
        self.library = target.partition(":")[0].partition(".")[0]
        self.hook, self.on_miss, self.uses, self.since, self.until = hook, on_miss, uses, since, until
        self.is_wanted, self.after_cuda = when, after_cuda
        self._is_installed = False
        #: What is wrong with each place that has been ruled out.
        self._problems: dict[str, str] = {}

    def function(self) -> Callable[[Any], Any]:
        if not isinstance(self.hook, str):
            return self.hook
        file, name = self.hook.rsplit(".", 1)
        found: Callable[[Any], Any] = getattr(importlib.import_module(f".{file}", __package__), name)
        return found

    def replacement(self, original: Any) -> Any:
        return answered_by(self.function(), original)

    def problem(self, place: str, module: ModuleType) -> str | None:
        """Why the patch cannot be applied in this place. `module` is the place's, or the nearest above it."""
        target = _look_up(module, _path(place)) if module.__name__ == place.partition(":")[0] else None
        dotted = place.replace(":", ".")
        if target is None:
            return f"{dotted} is missing"
        if not self.uses:
            return None
        names = _parameters(target)
        if [each.kind.name for each in names.values()] == ["VAR_POSITIONAL", "VAR_KEYWORD"]:
            # A decorator has hidden them.
            return None
        absent = [each for each in self.uses.split() if names.keys().isdisjoint(each.split("|"))]
        return f"{dotted} has no argument {absent[0].replace('|', ' or ')}" if absent else None

    def apply(self, place: str, module: ModuleType) -> None:
        *parents, name = _path(place)
        owner = _look_up(module, parents)
        stored = next(
            (vars(each)[name] for each in getattr(owner, "__mro__", ()) if name in vars(each)), None
        )
        if isinstance(stored, staticmethod | classmethod):
            setattr(owner, name, type(stored)(self.replacement(stored.__func__)))
        else:
            setattr(owner, name, self.replacement(getattr(owner, name)))

    def install(self) -> None:
        if not self._is_installed:
            self._is_installed = True
            when_found(self.library, self._watch)

    def _watch(self, library: ModuleSpec) -> None:
        """Wait for each of its modules. One that is gone is missed when the package above it is imported."""
        for place in self.places:
            when_imported(nearest_module(library, place), functools.partial(self._try, place))

    def _try(self, place: str, module: ModuleType) -> None:
        problem = self.problem(place, module)
        if problem is None:
            self.apply(place, module)
            return
        self._problems[place] = problem
        if len(self._problems) == len(self.places):
            # The library has a version only once all of it is imported.
            when_imported(self.library, lambda _: misses.add(self, self._problems[self.places[0]]))

    def version_that_should_have_it(self) -> str | None:
        """The library's version, if the target should be in it. A module of the user's own has none."""
        from .environment import release

        names = self.places[0].partition(":")[0].split(".")
        packages = (sys.modules.get(".".join(names[:depth])) for depth in (1, 2))
        version = next(filter(None, (getattr(each, "__version__", None) for each in packages)), None)
        return str(version) if version and self.since <= release(str(version)) <= self.until else None


class EagerPatch(Patch):
    """Its `hook` is left out of what `torch.compile` traces."""

    def replacement(self, original: Any) -> Any:
        return answered_eagerly_by(self.function(), original)


class Replace(Patch):
    """Its `hook` is given the target, which may be any object, and returns what takes its place."""

    def replacement(self, original: Any) -> Any:
        return self.function()(original)


class Prepare(Patch):
    """Its `hook` is called once with the target, which may be a whole module."""

    def apply(self, place: str, module: ModuleType) -> None:
        self.function()(_look_up(module, _path(place)))


def _path(place: str) -> list[str]:
    path = place.partition(":")[2]
    return path.split(".") if path else []


def _look_up(owner: Any, path: list[str]) -> Any:
    for name in path:
        owner = owner.get(name) if isinstance(owner, dict) else getattr(owner, name, None)
    return owner


def nearest_module(library: ModuleSpec, place: str) -> str:
    """The place's module if it has a file, or else the nearest package above it. Nothing is imported."""
    names = place.partition(":")[0].split(".")
    for depth in range(len(names), 1, -1):
        stems = [os.path.join(folder, *names[1:depth]) for folder in library.submodule_search_locations or ()]
        if any(os.path.exists(stem + ending) for stem in stems for ending in (os.sep, *all_suffixes())):
            return ".".join(names[:depth])
    return names[0]


class _Misses:
    """Holds each miss until CUDA starts. If the probe began sooner, forked children could not record."""

    def __init__(self) -> None:
        self.is_recording = False
        #: `doctor` lists the misses itself.
        self.are_ignored = False
        self._untold: list[facts.Fact] = []

    def add(self, patch: Patch, problem: str) -> None:
        if self.are_ignored or not (version := patch.version_that_should_have_it()):
            return
        self._untold.append(
            facts.hook_missing(library=patch.library, version=version, problem=problem, on_miss=patch.on_miss)
        )
        if self.is_recording or patch.on_miss == SAFETY:
            self.tell()
        if patch.on_miss == SAFETY:
            os._exit(1)

    def tell(self) -> None:
        while self._untold:
            from . import probe

            probe.report(self._untold.pop(0))


misses = _Misses()
atexit.register(misses.tell)
_until_cuda: list[Patch] = []


def install(patches: Iterable[Patch]) -> None:
    for patch in patches:
        if patch.is_wanted and patch.after_cuda and not misses.is_recording:
            _until_cuda.append(patch)
        elif patch.is_wanted:
            patch.install()


def on_cuda() -> None:
    misses.is_recording = True
    install(_until_cuda)
    misses.tell()
