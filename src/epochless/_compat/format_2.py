"""Reading the entries of a cut that format 2 stored.

Their identity held a dump of the head's code, with what that release wove into it to notice failures and files. This
module weaves the same into today's head. Where the two releases cut a function at the same place, that gives the old
identity, and the entries hold the same variables. Where they do not, it gives one under which nothing is stored.
The names that it goes by are part of that format. They decide nothing but where to look.
"""

import ast
import copy
import functools
import types
from collections.abc import Iterator, Sequence
from typing import Any

from epochless._cache.far_tiers import FarTiers, Found
from epochless._cache.identity import Identity
from epochless._cache.options import Storage
from epochless._cache.origin import Origin
from epochless._code import source
from epochless._code.authors import is_users
from epochless._code.syntax import assigned_in, expression, last_name, names_in, own_nodes, parse
from epochless._plan.cut import CUT, Block, Cut
from epochless._plan.pipelines import FixedSteps
from epochless._plan.plan import Plan
from epochless._store.backoff import WarnOnce
from epochless._store.shm.cache_store import Key
from epochless._watch import kinds
from epochless._watch.digest import digest

_MOST_TRIES = 64  # reads that find nothing, after which a process takes it that there are no such entries
_DEEPEST_HELPER = 4
_STATUS = "status_code", "status", "ok", "is_success", "is_error"
_ORDINARY_ERRORS = {"KeyError", "IndexError", "AttributeError", "TypeError", "StopIteration", "ImportError"}


class EntriesOfFormat2:
    """One process's access to them, and to the records of their files."""

    def __init__(self, storage: Storage, name: bytes, label: str) -> None:
        self._arguments = storage, name, label
        self._tries_left: float = _MOST_TRIES
        self._warn_once: WarnOnce = lambda cause, message: None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments

    @functools.cached_property
    def _far(self) -> FarTiers:
        return FarTiers(*self._arguments, self._warn_once)

    def fetch(self, keys: list[Key], origin: Origin, warn_once: WarnOnce) -> Found:
        if self._tries_left <= 0 or not keys:
            return {}
        self._warn_once = warn_once
        self._far.begin_epoch()
        found, _, names = self._far.fetch(keys, origin)
        self._far.abandon(names.values())
        self._tries_left = float("inf") if found else self._tries_left - 1
        return found

    def forget(self, keys: Sequence[Key] | None) -> None:
        self._far.forget(keys, None)


def identity_of(found: Identity, plan: Plan) -> bytes:
    salt = [
        (place, shape.digests) if isinstance(shape, FixedSteps) else (place, shape.kept, _head(shape))
        for place, shape in plan.shapes
    ]
    return digest((found.of_samples, digest(salt)))


def _head(cut: Cut) -> list[str]:
    head, function = copy.deepcopy(cut.head_code), cut.function
    steps = {f"{CUT}.parts[{at}].head" for at, part in enumerate(cut.parts) if isinstance(part, FixedSteps)}
    for call in _calls(head):
        if (callee := ast.unparse(call.func)) in steps:
            call.func.attr = "run"  # type: ignore[attr-defined]
        elif callee == f"{CUT}.skips":
            _replace(call, call.args[0])
    for call in _calls(head):
        if _was_rewritten(_resolve(call.func, function, cut.known), 1):
            call.func = expression(f"{CUT}.strictly(it)", call, it=call.func)
    for call in _reads_in(head):
        call.args[0] = expression(f"{CUT}.path(it)", call, it=call.args[0])
    for handler in list(_hiding_handlers(head, function)):
        handler.body = [parse("raise", handler)]
    for test, branch in list(_branches_without_the_file(head)):
        branch[:] = [parse("raise FileNotFoundError", test)]
    for node in list(filter(_asks_for_a_status, own_nodes(head))):
        node.value = expression(f"{CUT}.answered(it)", node, it=node.value)  # type: ignore[attr-defined]
    for node in list(filter(_gives_none, own_nodes(head))):
        _replace(node, expression(f"{CUT}.required(it)", node, it=copy.copy(node)))
    return list(map(ast.dump, head))


def _was_rewritten(callee: Any, depth: int) -> bool:
    """A helper of the user's that hides a failure, reads a file, or calls such a helper."""
    function = callee.__func__ if isinstance(callee, types.MethodType) else callee
    if depth > _DEEPEST_HELPER or not (isinstance(function, types.FunctionType) and is_users(function)):
        return False
    if (tree := source.definition_of(function, {})) is None:
        return False
    known = {} if function is callee else dict.fromkeys(function.__code__.co_varnames[:1], callee.__self__)
    nodes = list(own_nodes(tree.body))
    return bool(
        (any(map(_gives_none, nodes)) and any(isinstance(node, ast.Is | ast.IsNot) for node in nodes))
        or any(map(_asks_for_a_status, nodes))
        or any(_hiding_handlers(tree.body, function))
        or any(_branches_without_the_file(tree.body))
        or _reads_in(tree.body)
        or any(_was_rewritten(_resolve(each.func, function, known), depth + 1) for each in _calls(tree.body))
    )


def _resolve(node: ast.AST, function: types.FunctionType, known: dict[str, Any]) -> Any:
    if isinstance(node, ast.Attribute):
        owner = _resolve(node.value, function, known)
        return owner if owner is kinds.MISSING else kinds.attribute_of(owner, node.attr)
    name = node.id if isinstance(node, ast.Name) else ""
    is_local = name in function.__code__.co_varnames
    return known.get(name, kinds.MISSING) if is_local else function.__globals__.get(name, kinds.MISSING)


def _hiding_handlers(statements: Block, function: types.FunctionType) -> Iterator[ast.ExceptHandler]:
    arguments = set(function.__code__.co_varnames[: function.__code__.co_argcount])
    for attempt in (node for node in own_nodes(statements) if isinstance(node, ast.Try)):
        for handler in attempt.handlers:
            caught = set() if handler.type is None else names_in(handler.type)
            if not ((caught and caught <= _ORDINARY_ERRORS) or isinstance(handler.body[-1], ast.Raise)):
                reads_again = any(map(_is_a_read, _called(handler.body) & _called(attempt.body)))
                yield from [handler] * (bool(assigned_in(*handler.body) & arguments) or not reads_again)


def _branches_without_the_file(statements: Block) -> Iterator[tuple[ast.If, Block]]:
    for at, statement in enumerate(statements):
        test: Any = getattr(statement, "test", None)
        negated = isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not)
        asked = last_name(getattr(test.operand if negated else test, "func", test))
        if isinstance(statement, ast.If) and asked in ("exists", "isfile", "is_file"):
            branch, others = statement.body if negated else statement.orelse, statements[:at] + statements[at + 1 :]
            leaves = any(isinstance(each, ast.Return) for each in branch)
            if (branch or _reads(statement.body)) and not _reads(branch) and (leaves or not _reads(others)):
                yield statement, branch


def _reads_in(statements: Block) -> list[ast.Call]:
    named = ((call, last_name(call.func)) for call in _calls(statements) if CUT not in names_in(call.func))
    reads = (call for call, name in named if _is_a_read(name) or name.endswith(("File", "Capture")))
    return [call for call in reads if call.args and not isinstance(call.args[0], ast.Starred)]


def _calls(statements: Block) -> list[ast.Call]:
    return [node for node in own_nodes(statements) if isinstance(node, ast.Call)]


def _called(statements: Block) -> set[str]:
    return {last_name(call.func) for call in _calls(statements)}


def _reads(statements: Block) -> bool:
    return any(map(_is_a_read, _called(statements)))


def _is_a_read(name: str) -> bool:
    return any(word in name.lower() for word in ("open", "read", "load", "decode", "fetch"))


def _gives_none(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and last_name(node.func) in ("imread", "imdecode")


def _asks_for_a_status(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load) and node.attr in _STATUS


def _replace(node: ast.AST, other: ast.AST) -> None:
    node.__class__ = type(other)
    vars(node).update(vars(other))
