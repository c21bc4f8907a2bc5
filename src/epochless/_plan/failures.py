"""The ways in which loading code hides that a file could not be read, and making a head raise instead."""

import ast
import copy
from collections.abc import Iterator
from typing import Any

from epochless._code import syntax
from epochless._code.syntax import RUNTIME, is_a_read, last_name

Block = list[ast.stmt]

_STATUS = "status_code", "status", "ok", "is_success", "is_error"  # of a response of requests, urllib3 or httpx
_ORDINARY_ERRORS = {"KeyError", "IndexError", "AttributeError", "TypeError", "StopIteration", "ImportError"}


def handlers_in(statements: Block, arguments: set[str]) -> Iterator[ast.ExceptHandler]:
    for node in syntax.own_nodes(statements):
        if isinstance(node, ast.Try):
            yield from (each for each in node.handlers if _hides_a_failure(each, node, arguments))


def are_hidden_in(statements: Block, arguments: set[str]) -> bool:
    nodes = list(syntax.own_nodes(statements))
    tests_a_read = any(map(_gives_none, nodes)) and any(isinstance(node, ast.Is | ast.IsNot) for node in nodes)
    tests_a_read = tests_a_read or any(map(_asks_for_a_status, nodes))
    return tests_a_read or any(handlers_in(statements, arguments)) or any(_branches_without_the_file(statements))


def expose(head: Block, arguments: set[str]) -> None:
    for handler in list(handlers_in(head, arguments)):
        handler.body = [syntax.parse("raise", handler)]
    for test, branch in list(_branches_without_the_file(head)):
        branch[:] = [syntax.parse("raise FileNotFoundError", branch[0] if branch else test)]
    for asking in [
        node for node in syntax.own_nodes(head) if isinstance(node, ast.Attribute) and _asks_for_a_status(node)
    ]:
        asking.value = syntax.parse(f"{RUNTIME}.answered(response)", asking, response=asking.value).value
    for node in list(filter(_gives_none, syntax.own_nodes(head))):
        vars(node).update(vars(syntax.parse(f"{RUNTIME}.required(call)", node, call=copy.copy(node)).value))


def _gives_none(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and last_name(node.func) in ("imread", "imdecode")


def _asks_for_a_status(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load) and node.attr in _STATUS


def _hides_a_failure(handler: ast.ExceptHandler, attempt: ast.Try, arguments: set[str]) -> bool:
    """Whether it goes on with something in place of a sample that could not be read. A second try is not that."""
    caught = set() if handler.type is None else syntax.names_in(handler.type)
    if (caught and caught <= _ORDINARY_ERRORS) or isinstance(handler.body[-1], ast.Raise):
        return False
    calls = syntax.called_in(*handler.body)
    shifts = any(
        isinstance(node, ast.BinOp)
        and isinstance(node.op, ast.Add | ast.Sub)
        and last_name(node.left) in arguments
        and isinstance(getattr(node.right, "value", None), int)
        for node in syntax.own_nodes(handler.body)
    )
    recurs = (
        shifts
        or any("rand" in name for name in calls)
        or "__getitem__" in calls
        or any(
            isinstance(node, ast.Subscript) and last_name(node.value) == "self"
            for node in syntax.own_nodes(handler.body)
        )
    )
    reads_again = any(map(is_a_read, calls & syntax.called_in(*attempt.body)))
    return recurs or bool(syntax.assigned_in(*handler.body) & arguments) or not reads_again


def _branches_without_the_file(statements: Block) -> Iterator[tuple[ast.If, Block]]:
    """Of `if os.path.exists(path)`, for the sample's main file. A mask beside it may well be missing for good."""
    for at, statement in enumerate(statements):
        if isinstance(statement, ast.If):
            test: Any = statement.test
            negated = isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not)
            if last_name(getattr(test.operand if negated else test, "func", test)) in ("exists", "isfile", "is_file"):
                branch = statement.body if negated else statement.orelse
                leaves = any(isinstance(each, ast.Return) for each in branch)
                stands_in = bool(branch) or _reads(statement.body)  # else: what came before, or what follows
                if stands_in and not _reads(branch) and (leaves or not _reads(statements[:at] + statements[at + 1 :])):
                    yield statement, branch


def _reads(statements: Block) -> bool:
    return any(map(is_a_read, syntax.called_in(*statements)))
