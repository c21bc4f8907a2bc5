"""Which parts of one function are *live*: they may differ from call to call, and so must run on every read."""

import ast
from collections.abc import Iterator
from typing import Any, Protocol

from epochless._code import syntax
from epochless._code.syntax import last_name
from epochless._plan import draws, failures
from epochless._plan.pipelines import FixedSteps
from epochless._watch import kinds
from epochless._watch.kinds import MISSING

_SEEDING = {*draws.GENERATOR_MAKERS, "SystemRandom", "seed", "manual_seed"}
_VOLATILE = {"initial_seed", "get_worker_info", "time", "time_ns", "now", "getpid", "urandom", "uuid4"}


class Planner(Protocol):
    """What a split needs of the plan that it is made for."""

    sources: syntax.Sources

    def runs_every_time(self, value: Any, name: str, pipelines_too: bool) -> bool: ...
    def reader_for(self, dataset: Any, name: str) -> Any: ...
    def fixed_steps(self, pipeline: Any, name: str) -> FixedSteps: ...


class Liveness:
    """Reads one function, with the values that some of its arguments are known to have."""

    def __init__(self, function: Any, known: dict[str, Any], planner: Planner) -> None:
        self._function, self._known, self._planner = function, known, planner
        self._tree = syntax.definition_of(function, planner.sources)
        self._pipelines_too = False  # whether one with fixed steps counts as live, so that the cut can lie inside it
        if self._tree is not None:
            parts = function.__code__
            self._arguments = {node.arg for node in ast.walk(self._tree.args) if isinstance(node, ast.arg)}
            self._counters = syntax.counters_in(self._tree.body, next(iter(parts.co_varnames), ""))
            self._seeds = bool(syntax.called_in(self._tree) & _SEEDING)
            self._locals = {*parts.co_varnames, *parts.co_cellvars}
            self._cells = dict(zip(parts.co_freevars, map(kinds.cell_value, function.__closure__ or ()), strict=True))

    def first_draw(self) -> ast.AST | None:
        """The first statement that may draw, leaving out the branches that the dataset's settings switch off."""
        return None if self._tree is None else next(self._live_statements(self._tree.body), None)

    def draws_unseen(self) -> bool:
        """Whether it differs from call to call in a way that no generator of the program's shows."""
        calls = (node for node in syntax.own_nodes(self._tree.body if self._tree else ()) if isinstance(node, ast.Call))
        for call in calls:
            name, seeds = last_name(call.func), [*call.args, *(keyword.value for keyword in call.keywords)]
            if name in _SEEDING - {"Generator"} and not self._are_fixed(seeds):  # torch's starts from a fixed seed
                return True
        return self._tree is not None and bool(self._counters)

    def _resolve(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Name):
            if node.id in self._locals:
                return self._known.get(node.id, MISSING)
            return self._cells.get(node.id, self._function.__globals__.get(node.id, MISSING))
        if not isinstance(node, ast.Attribute):
            return node.value if isinstance(node, ast.Constant) else MISSING
        if is_super(node.value) and "__class__" in self._cells:
            receiver = self._known.get(self._function.__code__.co_varnames[0], MISSING)
            return draws.attribute_of(receiver, node.attr, self._cells["__class__"])
        owner = self._resolve(node.value)
        return owner if owner is MISSING or draws.is_a_source(owner) else draws.attribute_of(owner, node.attr)

    def _are_fixed(self, seeds: list[ast.expr]) -> bool:
        assert self._tree is not None
        return bool(seeds) and self._resolve(seeds[0]) is not None and not syntax.called_in(self._tree) & _VOLATILE

    def _is_live(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Call) and last_name(node.func) in draws.GENERATOR_MAKERS and self._are_fixed(node.args):
            return any(map(self._is_live, node.args))  # one that is seeded by the index gives the same every time
        if isinstance(node, ast.Call) and last_name(node.func) == "sample" and self._resolve(node.func) is MISSING:
            return True  # of a DataFrame or a distribution
        if isinstance(node, ast.Call) and last_name(node.func) in _VOLATILE and self._seeds:
            return True
        if isinstance(node, ast.Attribute) and node.attr in self._counters:
            return True
        if (indexed := self._indexed(node)) is not None:
            dataset = self._resolve(indexed[0])
            reader = None if any(dataset is value for value in self._known.values()) else self._reader(indexed[0])
            is_random = reader is None or (reader.is_split and (self._pipelines_too or reader.may_draw(dataset)))
            return is_random or self._is_live(indexed[1])
        if isinstance(node, ast.Name | ast.Attribute) and (value := self._resolve(node)) is not MISSING:
            return self._planner.runs_every_time(value, ast.unparse(node), self._pipelines_too)
        if isinstance(node, ast.Attribute) and node.attr in draws.METHODS:
            return True
        children = ast.iter_child_nodes(node)
        if isinstance(node, ast.Try):
            handlers = list(failures.handlers_in([node], self._arguments))
            children = (child for child in children if child not in handlers)
        return any(map(self._is_live, children))

    def _live_statements(self, statements: list[ast.stmt]) -> Iterator[ast.AST]:
        for statement in filter(self._is_live, statements):
            if isinstance(statement, ast.If) and (truth := self._truth(statement.test)) is not None:
                yield from self._live_statements(statement.body if truth else statement.orelse)
            elif isinstance(statement, ast.With | ast.Try) and (inside := list(self._live_statements(statement.body))):
                yield from inside
            else:
                yield statement

    def _truth(self, test: ast.AST) -> bool | None:
        """Of a test such as `self.train` or `self.mode == "train"`. None for any other."""
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            return None if (truth := self._truth(test.operand)) is None else not truth
        if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
            return False if False in map(self._truth, test.values) else None
        is_comparison = (
            isinstance(test, ast.Compare) and len(test.ops) == 1 and isinstance(test.ops[0], ast.Eq | ast.NotEq)
        )
        values = list(map(self._resolve, [test.left, *test.comparators] if is_comparison else [test]))  # type: ignore[attr-defined]
        if not all(type(value) in kinds.BASIC for value in values) or self._is_live(test):
            return None
        return bool(values[0] == values[1]) == isinstance(test.ops[0], ast.Eq) if is_comparison else bool(values[0])  # type: ignore[attr-defined]

    def _indexed(self, node: ast.AST) -> tuple[ast.expr, ast.expr] | None:
        """The dataset and the index of `dataset[index]` or `dataset.__getitem__(index)`."""
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
            found = node.value, node.slice
        elif isinstance(node, ast.Call) and last_name(node.func) == "__getitem__" and len(node.args) == 1:
            found = getattr(node.func, "value", node.func), node.args[0]
        else:
            return None
        return found if draws.is_a_dataset(self._resolve(found[0])) else None

    def _reader(self, dataset: ast.expr) -> Any:
        return self._planner.reader_for(self._resolve(dataset), ast.unparse(dataset))


def is_super(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and last_name(node.func) == "super"
