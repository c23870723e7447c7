"""Follows a value through the syntax tree of a file, and notes each place where it decides something."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from enum import Enum, auto

from ...files import Owner, owner_of
from . import calls
from .source import Line, Source, file_defining, last_name

#: The most files that a value is followed through, from one call to the next.
MAX_FILES = 3


class Kind(Enum):
    """Which part of an expression's value comes from a placeholder."""

    FLOAT = auto()
    INTEGER = auto()
    #: The outcome of a test, or what was assigned because of one.
    TRUTH = auto()
    #: The shape of a tensor, as after `nonzero`.
    SHAPE = auto()


class Use(Enum):
    """What a value becomes. The most serious is last."""

    BRANCH = "branch"
    INTEGER = "integer"
    BOUND = "bound"
    SIZE = "size"


class Flow:
    """Where the value of the expressions `starts` goes. When in doubt, it finds too much.

    Each node that the value reaches is put on a work list. `_visit_parent` takes it from there, and applies
    the rule for the node that contains it, which may reach further nodes or record a use.
    """

    def __init__(
        self,
        source: Source,
        starts: Iterable[ast.expr],
        kinds: Iterable[Kind],
        callers: tuple[Source, ...] = (),
    ) -> None:
        self.source, self.starts = source, list(starts)
        #: The files that the value has come through.
        self._files = (*callers, source)
        #: The lines on which the value decides something.
        self.uses: set[tuple[Use, Line]] = set()
        #: The kinds of value that the starting function returns because of it.
        self.returned: set[Kind] = set()
        #: A library has too many uses of each name for a value to be followed by that alone.
        self._follows_names = owner_of(source.file) is Owner.USER
        self._functions = {source.function_of(start) for start in self.starts}
        self._reached: set[tuple[ast.AST, Kind]] = set()
        self._assigned: set[tuple[ast.AST, Kind]] = set()
        self._pending: list[tuple[ast.AST, Kind]] = []
        for kind in kinds:
            for start in self.starts:
                self._start(start, kind)
        while self._pending:
            self._visit_parent(*self._pending.pop())

    @property
    def nodes(self) -> set[ast.AST]:
        """The expressions that depend on the value."""
        return {node for node, _ in self._reached}

    def _reach(self, nodes: Iterable[ast.AST], kind: Kind) -> None:
        new = {(node, kind) for node in nodes} - self._reached
        self._reached |= new
        self._pending += new

    def _use(self, use: Use, node: ast.AST) -> None:
        self.uses.add((use, Line(self.source.file, getattr(node, "lineno", 0))))

    def _start(self, node: ast.expr, kind: Kind) -> None:
        """The program was evaluating `node` when it read the value."""
        if isinstance(node, ast.Call):
            self._known_call(node, None, kind)
        elif not isinstance(node, ast.JoinedStr | ast.FormattedValue):
            self._reach([node], kind)
        if _is_slicing(node):
            self._use_as_bound(node, kind)
        elif kind is Kind.FLOAT and self._is_tested(node) and not calls.tests_finiteness(node):
            self._use(Use.BRANCH, node)

    def _is_tested(self, node: ast.AST) -> bool:
        parent = self.source.parents[node]
        is_negated = isinstance(parent, ast.UnaryOp) and isinstance(parent.op, ast.Not)
        return is_negated or isinstance(parent, ast.BoolOp) or getattr(parent, "test", None) is node

    def _use_as_bound(self, node: ast.AST, kind: Kind) -> None:
        if kind is Kind.INTEGER:
            self._use(Use.BOUND, node)

    def _visit_parent(self, node: ast.AST, kind: Kind) -> None:
        """Hand the value of a node to the node that contains it."""
        match parent := self.source.parents[node]:
            case ast.Assign(targets=targets):
                self._assign(targets, kind)
            case ast.AugAssign(target=target) | ast.AnnAssign(target=target) | ast.For(target=target):
                self._assign([target], kind)
            case ast.NamedExpr(target=target):
                self._assign([target], kind)
                self._reach([parent], kind)
            case ast.comprehension(target=target):
                self._assign([target], kind)
            case ast.Return() | ast.Yield():
                self._return(parent, kind)
            case ast.Lambda():
                self.returned.add(kind)
            case ast.If():
                self._branch(parent)
            case ast.IfExp(test=test) if node is test:
                self._reach([parent], Kind.TRUTH)
            case ast.Compare():
                self._compare(parent, kind)
            case ast.Call():
                self._call(parent, node, kind)
            case ast.keyword():
                self._reach([parent], kind)
            case ast.Slice():
                self._use_as_bound(parent, kind)
            case ast.Subscript(slice=index) if node is index and kind is not Kind.SHAPE:
                # An index chooses an element, whose own value is no placeholder.
                pass
            case ast.Attribute(attr=name):
                self._attribute(parent, name, kind)
            case ast.FormattedValue() | ast.BinOp(op=ast.Mod(), left=ast.Constant(value=str())):
                # It becomes text.
                pass
            case ast.BinOp(op=ast.Div(), left=count) if node is count and kind is Kind.INTEGER:
                self._reach([parent], Kind.FLOAT)
            case ast.expr() if not isinstance(getattr(parent, "ctx", None), ast.Store):
                self._reach([parent], kind)

    def _assign(self, targets: Iterable[ast.AST], kind: Kind) -> None:
        for target in targets:
            match target:
                case ast.Name() | ast.arg() if (target, kind) not in self._assigned:
                    self._assigned.add((target, kind))
                    self._reach(self.source.loads(target), kind)
                case ast.Attribute(attr=name) if self._follows_names:
                    self._reach(self.source.attributes(name), kind)
                case ast.Subscript(value=whole, slice=ast.Constant(value=str(key))) if self._follows_names:
                    self._reach(self.source.attributes(key), kind)
                    self._assign([whole], kind)
                case ast.Subscript(slice=index) if kind is Kind.SHAPE and not isinstance(index, ast.Constant):
                    # To write into a part of a tensor leaves its shape as it was.
                    pass
                case ast.Subscript(value=whole) | ast.Starred(value=whole):
                    self._assign([whole], kind)
                case ast.Tuple(elts=parts) | ast.List(elts=parts):
                    self._assign(parts, kind)

    def _return(self, node: ast.AST, kind: Kind) -> None:
        """A returned value reaches every mention of the function's name in this file."""
        function = self.source.function_of(node)
        if function in self._functions:
            self.returned.add(kind)
        if function is not None and self._follows_names:
            self._reach(self.source.mentions(function.name), kind)

    def _branch(self, branch: ast.If) -> None:
        """What a branch assigns or returns depends on its test, and so does what a `continue` skips."""
        if calls.tests_finiteness(branch.test):
            return
        statements = branch.body + branch.orelse
        if isinstance(branch.body[-1], ast.Continue):
            siblings = getattr(self.source.parents[branch], "body", [])
            statements += [each for each in siblings if each.lineno > branch.lineno]
        for node in (each for statement in statements for each in ast.walk(statement)):
            match node:
                case ast.Assign() | ast.AugAssign() | ast.Return() if node.value is not None:
                    self._reach([node.value], Kind.TRUTH)
                case ast.Call(func=ast.Attribute(value=container, attr=name)) if name in calls.STORING:
                    self._assign([container], Kind.TRUTH)

    def _compare(self, comparison: ast.Compare, kind: Kind) -> None:
        operator = comparison.ops[0]
        if isinstance(operator, ast.Is | ast.IsNot):
            return
        if kind is Kind.FLOAT and not isinstance(operator, ast.In | ast.NotIn):
            self._use(Use.BRANCH, comparison)
        self._reach([comparison], Kind.SHAPE if kind is Kind.SHAPE else Kind.TRUTH)

    def _attribute(self, node: ast.AST, name: str, kind: Kind) -> None:
        """An attribute of the value, or a function of it such as `len`."""
        if name in calls.OF_SHAPE:
            if kind is Kind.SHAPE:
                self._reach([node], Kind.INTEGER)
            elif kind is Kind.TRUTH:
                # The length of a container that is filled under a branch depends on the branch's test.
                self._reach([node], kind)
        elif name not in calls.DISCARDING:
            self._reach([node], kind)

    def _call(self, call: ast.Call, part: ast.AST, kind: Kind) -> None:
        """`part` has the value: an argument of the call, or the method that is called."""
        if part is call.func and last_name(call) in calls.OF_SHAPE:
            self._reach([call], kind)
        elif part is call.func or calls.is_numeric(call.func) or calls.is_size(call, part):
            self._known_call(call, part, kind)
        elif isinstance(call.func, ast.Attribute) and call.func.attr in calls.STORING:
            self._assign([call.func.value], kind)
            self._follow_into(call, part, kind)
        else:
            self._follow_into(call, part, kind)
            if kind is Kind.SHAPE:
                self._reach([call], kind)

    def _follow_into(self, call: ast.Call, argument: ast.AST, kind: Kind) -> None:
        """Follow an argument into the functions of the call's name: this file's, or else the user's."""
        name, own = last_name(call), self.source.functions
        # An unknown name may be a callable object of one of this file's classes, other than the caller.
        objects = [each for each in own.get("__call__", []) if each is not self.source.function_of(call)]
        self._assign(calls.parameters(own.get(name) or objects, call, argument), kind)
        if name in own or kind not in (Kind.FLOAT, Kind.INTEGER) or len(self._files) == MAX_FILES:
            return
        other = file_defining(name)
        if other is not None and other not in self._files:
            parameters = calls.parameters(other.functions.get(name, []), call, argument)
            inner = Flow(
                other, [load for each in parameters for load in other.loads(each)], [kind], self._files
            )
            self.uses |= inner.uses
            for returned in inner.returned:
                self._reach([call], returned)

    def _known_call(self, call: ast.Call, part: ast.AST | None, kind: Kind) -> None:
        """What a known function, or a method of the value, makes of it."""
        name = last_name(call)
        may_be_size = kind is Kind.INTEGER or (kind is Kind.FLOAT and name in calls.SIZED_BY_FLOATS)
        if may_be_size and calls.is_size(call, part):
            self._use(Use.SIZE, call)
        elif name == "range":
            self._use_as_bound(call, kind)
        elif name in calls.FINITENESS_TESTS:
            self._reach([call], Kind.TRUTH)
        elif kind is Kind.FLOAT and name == "bool":
            self._use(Use.BRANCH, call)
            self._reach([call], Kind.TRUTH)
        elif kind is Kind.FLOAT and calls.makes_integer(call):
            self._use(Use.INTEGER, call)
            self._reach([call], Kind.INTEGER)
        else:
            self._attribute(call, name, kind)


def _is_slicing(node: ast.expr) -> bool:
    return isinstance(node, ast.Subscript) and any(
        isinstance(part, ast.Slice) for part in ast.walk(node.slice)
    )
