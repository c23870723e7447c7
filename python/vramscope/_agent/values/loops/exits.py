"""Decides from its source whether a loop can end only through placeholder values.

The loop's ways out are joined into one expression, which is true when it ends. For `while loss > 0.1`, with
a `break` if `step == 300`, that is `not loss > 0.1 or step == 300`. The loop is *blocked* if that cannot come
true while the placeholders in it keep their values.
"""

from __future__ import annotations

import ast
from collections.abc import Container, Iterable, Iterator

from ..tracing.calls import tests_finiteness
from ..tracing.source import Line, Source, last_name, operands
from .progress import Term, path_of, terms_in

#: A loop inside a `try` that catches one of these is expected to end by raising it.
_END_OF_INPUT = ("StopIteration", "EOFError", "Empty")
#: Stands for a condition that the source does not show, and that may therefore be met at any time.
_UNSEEN = ast.Constant(True)


class Loop:
    """One loop in the source, over all the times that it runs."""

    def __init__(self, source: Source, node: ast.While | ast.For) -> None:
        self._source, self._node = source, node
        self.line = Line(source.file, node.lineno)
        head = node.test if isinstance(node, ast.While) else node.iter
        self.header_lines = range(node.lineno, (head.end_lineno or node.lineno) + 1)
        self.lines = range(node.lineno, (node.body[-1].end_lineno or node.lineno) + 1)
        self._inside = [each for each in ast.walk(node) if node in source.loops_around(each)]
        #: Whether it is a generator's, whose consumer may stop at any time.
        self.yields = any(isinstance(each, ast.Yield | ast.YieldFrom) for each in self._inside)
        #: Whether it is a `for` whose items run out.
        self.is_finite = isinstance(node, ast.For) and not _is_endless(node.iter)
        self._end = ast.BoolOp(ast.Or(), list(self._exits()))
        self.has_exit = self.is_finite or bool(self._end.values)
        self.condition_nodes = set(ast.walk(self._end))
        self._from_placeholders: set[ast.AST] = set()
        #: The variables that it tests while it is blocked. None if it has another way out.
        self.terms: set[Term] | None = None
        #: Whether an earlier run of it had to be ended.
        self.was_ended = False
        #: The turns of its latest run that made a read.
        self.turns = 0

    def note_placeholders(self, nodes: set[ast.AST]) -> None:
        """Record that these expressions depend on a placeholder, and work out `terms` again."""
        self._from_placeholders |= nodes
        tests = self._blockers(self._end, True, frozenset())
        self.terms = set(terms_in(self._with_definitions(tests))) if tests else None
        if not self._end.values:
            self.terms = set()

    def _exits(self) -> Iterator[ast.expr]:
        """The condition of each way out. Ctrl-C does not count, nor does the last item of a `for`."""
        if isinstance(self._node, ast.While) and not isinstance(self._node.test, ast.Constant):
            yield _having(self._node.test, False)
        for outer in self._source.ancestors(self._node):
            if _catches(getattr(outer, "handlers", ()), _END_OF_INPUT):
                yield _UNSEEN
        for node in self._inside:
            breaks = isinstance(node, ast.Break) and next(self._source.loops_around(node)) is self._node
            leaves = breaks or isinstance(node, ast.Return) or quits(node)
            if leaves and not _catches(self._source.ancestors(node), ["KeyboardInterrupt"]):
                yield self._condition_for(node)

    def _condition_for(self, node: ast.AST) -> ast.expr:
        """The nearest condition on which a statement of the loop runs."""
        while node is not self._node and not isinstance(node, ast.ExceptHandler):
            parent = self._source.parents[node]
            if isinstance(parent, ast.If) and node is not parent.test:
                return _having(parent.test, node in parent.body)
            if isinstance(node, ast.stmt) and node in self._node.body:
                for before in reversed(self._node.body[: self._node.body.index(node)]):
                    if isinstance(before, ast.If) and isinstance(before.body[-1], ast.Continue):
                        return _having(before.test, False)
            node = parent
        return _UNSEEN

    def _blockers(self, test: ast.expr, outcome: bool, seen: frozenset[str]) -> list[ast.expr] | None:
        """The tests of placeholders that keep `test` from this outcome. None if it can do without them.

        A flag such as `done` is followed to where the loop sets it. `seen` has the flags being followed.
        """
        match test:
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return self._blockers(operand, not outcome, seen)
            case ast.BoolOp(op=operator, values=values) if isinstance(operator, ast.Or) == outcome:
                # Any one operand is enough, so all must be blocked.
                found = [self._blockers(value, outcome, seen) for value in values]
                return None if None in found else [each for tests in found for each in tests or ()]
            case ast.BoolOp(values=values):
                # Every operand is needed, so one that is blocked blocks the whole.
                needed = [value for value in values if not tests_finiteness(value)] or values
                found = [self._blockers(value, outcome, seen) for value in needed]
                return [each for tests in found for each in tests or ()] or None
            case ast.Name() | ast.Attribute() if last_name(test) in seen:
                return []
            case ast.Name() | ast.Attribute() if any(map(self._is_from_placeholder, self._assigned_to(test))):
                ways = ast.BoolOp(ast.Or(), list(self._ways_to_set(test, outcome)))
                return self._blockers(ways, True, seen | {last_name(test)})
        return [test] if self._is_from_placeholder(test) else None

    def _is_from_placeholder(self, test: ast.expr) -> bool:
        # `Flow` stops at an index, but the outcome of `finished[token]` does depend on the token.
        return test in self._from_placeholders or getattr(test, "slice", None) in self._from_placeholders

    def _assigned_to(self, variable: ast.AST) -> Iterator[ast.expr]:
        """What the loop assigns to a variable, or to an element of it."""
        for node in self._inside:
            if isinstance(node, ast.Assign | ast.AugAssign | ast.NamedExpr):
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                unpacked = [part for target in targets for part in getattr(target, "elts", [target])]
                wholes = [part.value if isinstance(part, ast.Subscript) else part for part in unpacked]
                if path_of(variable) in map(path_of, wholes):
                    yield node.value

    def _ways_to_set(self, flag: ast.expr, outcome: bool) -> Iterator[ast.expr]:
        for value in self._assigned_to(flag):
            if not isinstance(value, ast.Constant):
                yield _having(value, outcome)
            elif bool(value.value) == outcome:
                yield self._condition_for(value)

    def _with_definitions(self, tests: list[ast.expr]) -> list[ast.expr]:
        """The tests, and the expressions that define the flags and masks in them."""
        # The list grows as it is walked, so that definitions are followed in turn.
        for test in tests:
            for variable in filter(path_of, ast.walk(test)):
                for value in self._assigned_to(variable):
                    if isinstance(value, ast.Constant):
                        tests += [each for each in operands(self._condition_for(value)) if each not in tests]
                    elif value not in tests and (variable is test or self._is_boolean(value)):
                        tests.append(value)
        return tests

    def _is_boolean(self, value: ast.expr) -> bool:
        # The parent has the operator in `done |= value`.
        operators = [getattr(node, "op", None) for node in (value, self._source.parents[value])]
        logical = ast.BitAnd | ast.BitOr | ast.Invert | ast.boolop | ast.Not
        return (
            any(isinstance(each, logical) for each in operators)
            or any(isinstance(each, ast.Compare) for each in ast.walk(value))
            or last_name(value).startswith("logical_")
        )


def quits(node: ast.AST) -> bool:
    """Whether a statement leaves every loop on purpose. Raising an error does not: it may never happen."""
    if isinstance(node, ast.Raise) and node.exc:
        return not last_name(node.exc).endswith(("Error", "Exception"))
    return isinstance(node, ast.Call) and last_name(node) in ("exit", "_exit", "quit")


def _having(test: ast.expr, outcome: bool) -> ast.expr:
    """An expression that is true when `test` has this outcome."""
    return test if outcome else ast.UnaryOp(ast.Not(), test)


def _catches(nodes: Iterable[ast.AST], errors: Container[str]) -> bool:
    return any(isinstance(each, ast.ExceptHandler) and last_name(each.type) in errors for each in nodes)


def _is_endless(items: ast.expr) -> bool:
    if not isinstance(items, ast.Call):
        return False
    name = last_name(items)
    if name in ("enumerate", "tqdm") and items.args:
        return _is_endless(items.args[0])
    return name in ("count", "cycle") or (name == "repeat" and len(items.args) == 1)
