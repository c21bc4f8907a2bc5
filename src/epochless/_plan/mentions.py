"""Which of a dataset's attributes each half of a cut names, directly or through what it calls."""

import ast
import functools
import types
from collections.abc import Iterator
from typing import Any

from epochless._code import code, syntax
from epochless._code.authors import is_users
from epochless._code.bytecode import Access, Scope, accesses_of
from epochless._plan import draws
from epochless._plan.cut import CUT, Cut
from epochless._watch import kinds


class Mentions:
    """What the heads and the tails of one cut name."""

    def __init__(self, dataset: Any, cut: Cut) -> None:
        self._held = kinds.attributes(dataset)
        self.head = _Mentions(dataset, [(each, each.head_code) for each in cut.within()])
        self.tail = _Mentions(dataset, [(each, each.tail_code) for each in cut.within()])

    def only_in_the_tail(self) -> set[str]:
        unused = {
            name
            for name, value in self._held.items()
            if name in self.tail.names or name == "transforms" or draws.may_draw(value)
        }
        return set() if self.head.hands_on_self else (unused | self.tail.stored) - self.head.names


def named_by_loading(dataset: Any, cut: Cut | None) -> frozenset[str] | None:
    """The attributes that the cached part may read. None if that may be any."""
    read = getattr(type(dataset), "__getitem__", None)
    is_read = cut is not None or (isinstance(read, types.FunctionType) and is_users(read))
    if not is_read or kinds.computes_attributes(type(dataset)):
        return None
    found = _Mentions(dataset, [], "__getitem__", "__getitems__") if cut is None else Mentions(dataset, cut).head
    return None if found.hands_on_self else frozenset(found.names)


class _Mentions:
    """The attributes that some statements name, with those of the methods and functions that they may call."""

    def __init__(self, dataset: Any, blocks: list[tuple[Cut, list[ast.stmt]]], *methods: str) -> None:
        self.names = set(methods)
        self.stored: set[str] = set()
        self.hands_on_self = False
        self._dataset, self._functions = dataset, set[types.FunctionType]()
        for cut, block in blocks:
            self._read(block, frozenset(name for name, value in cut.known.items() if draws.is_a_dataset(value)))
            for name in syntax.names_in(*block):
                self._read_function(cut.function.__globals__.get(name))
        done, held = set[str](), kinds.attributes(dataset)
        while new := self.names - done:
            done |= new
            for name in new:
                self._read_function(held.get(name))
                for base in type(dataset).__mro__:
                    if name.startswith("__") and not name.endswith("__"):
                        self.names.add(f"_{base.__name__.lstrip('_')}{name}")
                    for function in code.functions_in(vars(base).get(name)):
                        self._read_method(function)

    def _read(self, block: list[ast.stmt], receivers: frozenset[str]) -> None:
        nodes = [node for statement in block for node in ast.walk(statement)]
        harmless = {id(node.value) for node in nodes if isinstance(node, ast.Attribute)}
        for node in nodes:
            if isinstance(node, ast.Call) and ast.unparse(node.func).startswith(f"{CUT}.parts"):
                harmless |= set(map(id, node.args))  # the callee's own head is read too
            elif isinstance(node, ast.Call) and getattr(node.func, "id", "") == "len":
                harmless |= set(map(id, node.args))
                self.names.add("__len__")
            elif isinstance(node, ast.Attribute) and not ast.unparse(node).startswith(f"{CUT}.parts"):
                self.names.add(node.attr)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                self.names.add(node.value)
            if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
                self.stored.update(_attribute_of_self(node, receivers))
            elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") in _FILLING:
                self.stored.update(_attribute_of_self(node.func.value, receivers))  # type: ignore[attr-defined]
        names = (node for node in nodes if isinstance(node, ast.Name) and node.id in receivers)
        self.hands_on_self |= "__dict__" in self.names or any(id(node) not in harmless for node in names)

    def _read_method(self, function: types.FunctionType) -> None:
        accesses, receiver = accesses_of(function.__code__), function.__code__.co_varnames[:1]
        self.names |= accesses.names
        self._read_function(function)
        for chain in accesses.chains:
            if chain.scope is Scope.LOCAL and (chain.name,) == receiver:
                self.hands_on_self |= not chain.steps or accesses.reflects
                if chain.access is not Access.READS:
                    self.stored.update(chain.steps[:1])

    def _read_function(self, value: Any) -> None:
        """It may have the dataset from a closure, a `partial` or a global."""
        if isinstance(value, types.MethodType) and value.__self__ is self._dataset:
            for function in code.functions_in(value.__func__):
                self._read_method(function)
        elif isinstance(value, functools.partial | types.MethodType):
            self._read_function(value.func if isinstance(value, functools.partial) else value.__func__)
        elif isinstance(value, types.FunctionType) and is_users(value) and value not in self._functions:
            self._functions.add(value)
            accesses = accesses_of(value.__code__)
            self.names |= accesses.names
            for chain in accesses.chains:
                self._read_function(value.__globals__.get(chain.name) if chain.scope is Scope.GLOBAL else None)


_FILLING = "append", "update", "setdefault", "add"


def _attribute_of_self(node: Any, receivers: frozenset[str]) -> Iterator[str]:
    while isinstance(node, ast.Attribute | ast.Subscript):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in receivers:
            yield node.attr
        node = node.value
