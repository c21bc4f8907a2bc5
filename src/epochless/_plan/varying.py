"""Which parts of one function *vary*: they may differ from call to call, and so must run on every read."""

import ast
import builtins
import logging
from collections.abc import Iterator
from typing import Any, Protocol

from epochless._calls.chance import Chance, chance_of
from epochless._code import source, syntax
from epochless._code.syntax import last_name
from epochless._plan import draws
from epochless._plan.pipelines import FixedSteps
from epochless._watch import kinds
from epochless._watch.kinds import MISSING

# Python's own functions that cost nothing, and do nothing to their arguments.
_LIGHT = len, int, float, bool, str, min, max, abs, round, divmod, range, isinstance, print


class Planner(Protocol):
    """What a cut needs of the plan that it is made for."""

    sources: source.Sources
    opens_first: bool  # first statements that do not depend on the index are to run on every read
    changing: frozenset[str]  # attributes and variables through which one read reaches the next

    def runs_every_time(self, value: Any, name: str, pipelines_too: bool) -> bool: ...
    def reader_for(self, dataset: Any, name: str) -> Any: ...
    def fixed_steps(self, pipeline: Any, name: str) -> FixedSteps: ...


class Varying:
    """Reads one function, with the values that some of its arguments are known to have."""

    def __init__(self, function: Any, known: dict[str, Any], planner: Planner) -> None:
        self._function, self._planner = function, planner
        self._tree = source.definition_of(function, planner.sources)
        self._pipelines_too = False  # whether one with fixed steps varies, so that the cut can lie inside it
        self._drawn: set[str] = set()  # variables that the lead has assigned
        self._known = known
        if self._tree is not None:
            parts, rebound = function.__code__, syntax.assigned_in(*self._tree.body)
            self._known = {name: value for name, value in known.items() if name not in rebound or callable(value)}
            self._arguments = {node.arg for node in ast.walk(self._tree.args) if isinstance(node, ast.arg)}
            self._locals = {*parts.co_varnames, *parts.co_cellvars}
            self._cells = dict(zip(parts.co_freevars, map(kinds.cell_value, function.__closure__ or ()), strict=True))
            self._chances = {chance_of(self._resolve(call.func)) for call in self._calls()}

    def first_draw(self) -> ast.AST | None:
        """The first statement that varies, leaving out the branches that the dataset's settings switch off."""
        return None if self._tree is None else next(self._varying_statements(self._tree.body), None)

    def uses_entropy(self) -> bool:
        """Whether it may read a clock, or make a generator without a seed."""
        if self._tree is None:
            return draws.names_entropy(self._function)
        makers = (call for call in self._calls() if chance_of(self._resolve(call.func)) is Chance.MAKES)
        return Chance.HIDDEN in self._chances or not all(map(self._is_seeded, makers))

    def _calls(self) -> Iterator[ast.Call]:
        assert self._tree is not None
        return (node for node in ast.walk(self._tree) if isinstance(node, ast.Call))

    def _resolve(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Name):
            if node.id in self._locals:
                return self._known.get(node.id, MISSING)
            return self._cells.get(node.id, self._function.__globals__.get(node.id, MISSING))
        if not isinstance(node, ast.Attribute):
            return node.value if isinstance(node, ast.Constant) else MISSING
        if is_super(node.value) and "__class__" in self._cells:
            receiver = self._known.get(self._function.__code__.co_varnames[0], MISSING)
            return kinds.attribute_of(receiver, node.attr, self._cells["__class__"])
        owner = self._resolve(node.value)
        if owner is MISSING or (found := kinds.attribute_of(owner, node.attr)) is MISSING:
            return owner if draws.is_a_source(owner) else MISSING
        return owner if draws.is_a_source(owner) and chance_of(found) is not Chance.MAKES else found

    def _is_known(self, node: ast.AST) -> bool:
        return any(self._resolve(node) is value for value in self._known.values())

    def _is_a_builtin(self, name: str) -> bool:
        return name not in self._locals and name not in self._cells and name not in self._function.__globals__

    def _is_light(self, call: ast.Call) -> bool:
        name = call.func.id if isinstance(call.func, ast.Name) else ""
        return bool(name) and self._is_a_builtin(name) and getattr(builtins, name, None) in _LIGHT

    def _calls_something(self, node: ast.AST) -> bool:
        return any(isinstance(each, ast.Call) and not self._is_light(each) for each in ast.walk(node))

    def _is_seeded(self, maker: ast.Call) -> bool:
        seeds = [*maker.args, *(keyword.value for keyword in maker.keywords)]
        if not seeds or Chance.ASKS in self._chances:
            return False
        return not any(self._resolve(node) is None for node in ast.walk(seeds[0]))

    def _varies(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Call) and (chance := chance_of(self._resolve(node.func))) is not None:
            if chance is Chance.MAKES and self._is_seeded(node):  # one that the index seeds gives the same every time
                return any(map(self._varies, (*node.args, *node.keywords)))
            if chance is Chance.ASKS:
                return not self._chances.isdisjoint((Chance.MAKES, Chance.SEEDS))
        if isinstance(node, ast.Name | ast.Attribute):
            is_shared = isinstance(node, ast.Attribute) or node.id not in self._locals
            if last_name(node) in (self._planner.changing if is_shared else self._drawn):
                return True
            if (value := self._resolve(node)) is not MISSING:
                return self._planner.runs_every_time(value, ast.unparse(node), self._pipelines_too)
        if isinstance(node, ast.Call) and last_name(node.func) in draws.METHODS and self._resolve(node.func) is MISSING:
            return True
        if (indexed := self._indexed(node)) is not None:
            dataset = self._resolve(indexed[0])
            reader = None if self._is_known(indexed[0]) else self._reader(indexed[0])
            is_random = reader is None or (reader.is_split and (self._pipelines_too or reader.may_draw(dataset)))
            return is_random or self._varies(indexed[1])
        # A load that runs a handler is judged by what it does there.
        children = (child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.ExceptHandler))
        return any(map(self._varies, children))

    def _lead(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        """First statements that only count, draw, print or read the clock. They run on every read, in front of the
        head, and whatever uses their results varies too."""
        end, drawn = 0, set[str]()
        for at, statement in enumerate(statements):
            opens = self._planner.opens_first and self._is_the_same_for_all(statement)
            if not (opens or all(map(self._may_lead, ast.walk(statement)))):
                break
            if opens or self._varies(statement):
                self._drawn |= syntax.assigned_in(statement)
                end, drawn = at + 1, set(self._drawn)
        self._drawn = drawn
        return statements[:end]

    def _is_the_same_for_all(self, statement: ast.stmt) -> bool:
        """As the opening of a handle on first use is."""
        is_simple = isinstance(statement, ast.If | ast.Expr) and not self._varies(statement)
        leaves = any(isinstance(node, ast.Return) for node in ast.walk(statement))
        return is_simple and not leaves and syntax.names_in(statement) & self._locals <= self._known.keys()

    def _may_lead(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Call):
            callee = self._resolve(node.func)
            return self._is_light(node) or self._reports(node) or draws.is_a_source(callee) or bool(chance_of(callee))
        if isinstance(node, ast.Expr):  # any other call is there for its effect
            return isinstance(node.value, ast.Constant) or self._reports(node.value)
        if isinstance(node, ast.AugAssign):
            return isinstance(node.target, ast.Attribute) and self._resolve(node.target.value) is not MISSING
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            return isinstance(node, ast.Attribute) and self._resolve(node.value) is not MISSING
        if self._indexed(node) is not None:
            return False
        return not isinstance(node, ast.stmt) or isinstance(node, ast.Assign | ast.AnnAssign | ast.If | ast.Pass)

    def _reports(self, node: ast.expr) -> bool:
        if not isinstance(node, ast.Call):
            return False
        owner = self._resolve(node.func.value) if isinstance(node.func, ast.Attribute) else None
        return self._is_light(node) or owner is logging or isinstance(owner, logging.Logger)

    def _varying_statements(self, statements: list[ast.stmt]) -> Iterator[ast.AST]:
        for statement in filter(self._varies, statements):
            if isinstance(statement, ast.If) and (truth := self._truth(statement.test)) is not None:
                yield from self._varying_statements(statement.body if truth else statement.orelse)
            elif isinstance(statement, ast.With | ast.Try) and (inside := [*self._varying_statements(statement.body)]):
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
        if not all(type(value) in kinds.BASIC for value in values) or self._varies(test):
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
