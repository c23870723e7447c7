"""Parses the program's files, and indexes their syntax trees."""

from __future__ import annotations

import ast
import functools
import linecache
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple

from ...files import Owner, owner_of

Function = ast.FunctionDef | ast.AsyncFunctionDef
_Scope = Function | ast.Lambda | ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp | ast.Module


class Line(NamedTuple):
    file: str
    number: int


def last_name(node: ast.AST | None) -> str:
    """The `c` of `a.b.c` and of `a.b.c()`."""
    match node:
        case ast.Call(func=function):
            return last_name(function)
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name
    return ""


def operands(test: ast.expr) -> Iterator[ast.expr]:
    """What a condition joins with `and`, `or` and `not`."""
    match test:
        case ast.BoolOp(values=values):
            for value in values:
                yield from operands(value)
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            yield from operands(operand)
        case _:
            yield test


class Source:
    """One file's tree, indexed for walking upwards and for finding names."""

    def __init__(self, file: str, tree: ast.Module) -> None:
        self.file = file
        self.parents: dict[ast.AST, ast.AST] = {}
        #: The functions of each name. A constructor goes by the name of its class.
        self.functions: dict[str, list[Function]] = defaultdict(list)
        #: The expressions that end on each line.
        self.ending_on: dict[int | None, list[ast.expr]] = defaultdict(list)
        self._attributes: dict[str, list[ast.expr]] = defaultdict(list)
        self._names: dict[str, list[ast.Name | ast.arg]] = defaultdict(list)
        self._scopes = functools.cache(self._find_scopes)
        self._owners = functools.cache(self._find_owners)
        nodes: list[ast.AST] = [tree]
        # The list grows as it is walked, so every parent comes before its children.
        for node in nodes:
            for child in ast.iter_child_nodes(node):
                self.parents[child] = node
                nodes.append(child)
            self._index(node)

    def _index(self, node: ast.AST) -> None:
        if isinstance(node, ast.expr):
            self.ending_on[node.end_lineno].append(node)
        match node:
            case ast.Name(id=name) | ast.arg(arg=name):
                self._names[name].append(node)
            case ast.Attribute(attr=name, ctx=ast.Load()):
                self._attributes[name].append(node)
            case ast.Subscript(slice=ast.Constant(value=str(key)), ctx=ast.Load()):
                self._attributes[key].append(node)
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                owner = self.parents[node]
                if name == "__init__" and isinstance(owner, ast.ClassDef):
                    name = owner.name
                self.functions[name].append(node)

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def function_of(self, node: ast.AST) -> Function | None:
        return next((each for each in self._scopes(node) if isinstance(each, Function)), None)

    def loops_around(self, node: ast.AST) -> Iterator[ast.While | ast.For]:
        """The loops of its own function that a node is in, innermost first."""
        for each in self.ancestors(node):
            if isinstance(each, Function):
                return
            if isinstance(each, ast.While | ast.For):
                yield each

    def mentions(self, name: str) -> list[ast.expr]:
        """Wherever a name is read, bare or as an attribute of anything."""
        bare = [each for each in self._names.get(name, ()) if isinstance(each, ast.Name)]
        return [*bare, *self.attributes(name)]

    def attributes(self, name: str) -> list[ast.expr]:
        """Wherever `anything.name` or `anything["name"]` is read."""
        return self._attributes.get(name, [])

    def loads(self, variable: ast.Name | ast.arg) -> Iterator[ast.Name]:
        """The places that may read what is assigned to a variable here."""
        owners = self._owners(variable.id if isinstance(variable, ast.Name) else variable.arg)
        for each, owner in owners.items():
            if not (isinstance(each, ast.Name) and isinstance(each.ctx, ast.Load)):
                continue
            if owner is owners[variable] and self._may_run_after(each, variable):
                yield each

    def _find_owners(self, name: str) -> dict[ast.Name | ast.arg, ast.AST | None]:
        """For each use of a name, the scope whose variable it means."""
        binding = {self._scopes(each)[0] for each in self._names[name] if self._binds(each)}
        return {
            each: next((scope for scope in self._scopes(each) if scope in binding), None)
            for each in self._names[name]
        }

    def _find_scopes(self, node: ast.AST) -> list[ast.AST]:
        """The scopes that a node is in, innermost first."""
        return [each for each in self.ancestors(node) if isinstance(each, _Scope)]

    def _binds(self, node: ast.Name | ast.arg) -> bool:
        """Whether this use of a name makes it a variable of the innermost scope."""
        if isinstance(node, ast.arg):
            return True
        statements = getattr(self.function_of(node), "body", ())
        shared = [each for each in statements if isinstance(each, ast.Global | ast.Nonlocal)]
        return isinstance(node.ctx, ast.Store) and not any(node.id in each.names for each in shared)

    def _may_run_after(self, later: ast.Name | ast.arg, earlier: ast.Name | ast.arg) -> bool:
        return (
            later.lineno >= earlier.lineno
            or isinstance(self.parents[earlier], ast.comprehension)
            or self.function_of(later) is not self.function_of(earlier)
            or not {*self.loops_around(later)}.isdisjoint(self.loops_around(earlier))
        )


def file_defining(name: str) -> Source | None:
    """The user's imported file that has a function or a class of this name, if there is only one."""
    heads = (f"def {name}(", f"class {name}(", f"class {name}:")
    texts = _users_modules(len(sys.modules))
    files = [file for file, text in texts.items() if any(head in text for head in heads)]
    found = [source for source in map(parse, files) if source and name in source.functions]
    return found[0] if len(found) == 1 else None


@functools.lru_cache(maxsize=1)
def _users_modules(_module_count: int) -> dict[str, str]:
    """The text of each of the user's modules, by its file. The argument renews the cache after an import."""
    # Lazy modules have other types. Looking at the attributes of one could import it.
    modules = [each for each in list(sys.modules.values()) if type(each) is ModuleType]
    files = [str(vars(each).get("__file__")) for each in modules]
    own = [file for file in files if file.endswith(".py") and owner_of(file) is Owner.USER]
    return {file: "".join(lines_of(file)) for file in own}


def lines_of(file: str) -> list[str]:
    """The lines of a file, a notebook's cell or the argument of `python -c`."""
    if file == "<string>" and "-c" in sys.orig_argv[:-1]:
        return sys.orig_argv[sys.orig_argv.index("-c") + 1].splitlines(keepends=True)
    return linecache.getlines(file)


@functools.cache
def parse(file: str) -> Source | None:
    """None if the file's source cannot be found or parsed."""
    try:
        # Python gave any warnings about the file when it compiled it.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse("".join(lines_of(file)))
    except (SyntaxError, ValueError, RecursionError):
        return None
    return Source(file, tree) if tree.body else None
