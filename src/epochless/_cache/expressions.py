"""Working out a part of the user's source a second time, in a frame that runs it, without any effect.

Only what builds a path is run again: text, `os.path`, `pathlib`, and looking into plain containers and tables. Any
other call in it must have just returned in that frame, and its result is used.
"""

import ast
import copy
import functools
import inspect
import os
import pathlib
import types
from typing import Any

import torch

from epochless._code.authors import is_users, package_of
from epochless._system.signals import pass_on_interruption
from epochless._watch import kinds

_PURE_FUNCTIONS = str, int, float, len, abs, min, max, round, format, range, list, tuple, sorted, os.fspath
_PURE_METHODS = frozenset(("get", "item", "tolist", "as_py", "astype", "values", "keys", "items", "decode"))
_PATH_METHODS = frozenset(("joinpath", "with_name", "with_stem", "with_suffix", "as_posix", "resolve", "absolute"))
_PLAIN_PACKAGES = frozenset(("builtins", "collections", "numpy", "pandas", "polars", "pyarrow", "pathlib", "omegaconf"))
_HAS_EFFECTS = ast.NamedExpr, ast.Await, ast.Yield, ast.YieldFrom, ast.Lambda

Results = list[tuple[types.CodeType, Any]]  # of the calls that a frame has made, in their order


class Expression:
    """One argument of a call, or its callee."""

    def __init__(self, node: ast.expr) -> None:
        self._node = node
        self.names = _dotted(node)  # empty unless it is like `a` or `a.b.c`

    def looked_up(self, frame: types.FrameType) -> Any:
        """A short cut for `a` and `self.a`, where no code has to run for it. Otherwise MISSING."""
        if (
            not 1 <= len(self.names) <= 2
            or (value := frame.f_locals.get(self.names[0], kinds.MISSING)) is kinds.MISSING
        ):
            return kinds.MISSING
        if len(self.names) == 1:
            return value
        own, shared = kinds.instance_dict(value), _in_class(type(value), self.names[1])
        if shared is None or type(shared) is types.FunctionType:
            return own.get(self.names[1], shared)
        return kinds.MISSING

    @functools.cached_property
    def _code(self) -> tuple[types.CodeType, set[str]] | None:
        if any(isinstance(node, _HAS_EFFECTS) for node in ast.walk(self._node)):
            return None
        tree = ast.Expression(_Guard().visit(copy.deepcopy(self._node)))
        names = {node.id for node in ast.walk(self._node) if isinstance(node, ast.Name)}
        return compile(ast.fix_missing_locations(tree), "<path>", "eval", dont_inherit=True), names

    def value_in(self, frame: types.FrameType, results: Results) -> Any:
        """MISSING if that fails, or could have an effect. The results that it uses are taken out."""
        try:  # which is much faster than `ignoring_failure`
            if self._code is not None:
                code, names = self._code
                scopes = frame.f_globals, frame.f_locals
                variables = {name: each[name] for each in scopes for name in names if name in each}
                return eval(code, variables | {"<safely>": _Safely(results)})
        except Exception as error:
            pass_on_interruption(error)
        return kinds.MISSING


class _Guard(ast.NodeTransformer):
    """Hands each step that may run other code to `_Safely`."""

    def visit(self, node: ast.AST) -> Any:
        self.generic_visit(node)
        if isinstance(node, ast.Call):
            return self._call("call", node.func, *node.args, keywords=node.keywords)
        if isinstance(node, ast.Attribute):
            return self._call("attribute", node.value, ast.Constant(node.attr))
        if isinstance(node, ast.GeneratorExp):
            return ast.ListComp(node.elt, node.generators)
        if isinstance(node, ast.Subscript):
            node.value = self._call("indexed", node.value)
        elif isinstance(node, ast.Starred):
            node.value = self._call("plain", node.value)
        elif isinstance(node, ast.comprehension):
            node.iter = self._call("plain", node.iter)
        return node

    def _call(self, method: str, *arguments: ast.expr, keywords: Any = ()) -> ast.Call:
        return ast.Call(ast.Attribute(ast.Name("<safely>", ast.Load()), method, ast.Load()), [*arguments], [*keywords])


class _Safely:
    """Each method raises where it would have to run anything that may have an effect."""

    def __init__(self, results: Results) -> None:
        self._results = results

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not _is_pure(function):
            return self._result_of(function)
        if any(callable(each) or hasattr(each, "__next__") for each in (*args, *kwargs.values())):
            raise TypeError
        if function in (list, tuple, sorted, min, max) or function.__name__ == "join":
            for each in args:
                if not isinstance(each, int | float):
                    self.plain(each)
        return function(*args, **kwargs)

    def attribute(self, owner: Any, name: str) -> Any:
        found = _in_class(type(owner), name)
        if isinstance(found, property) and inspect.isfunction(found.fget) and is_users(found.fget):
            return self._result_of(found.fget)
        return getattr(owner, name)

    def indexed(self, value: Any) -> Any:
        return value if _is_plain(type(value)) else _Always(self._result_of(type(value).__getitem__))

    def plain(self, value: Any) -> Any:
        if not _is_plain(type(value)):
            raise TypeError
        return value

    def _result_of(self, function: Any) -> Any:
        code = getattr(function, "__code__", None) or type(function).__call__.__code__
        return self._results.pop([each for each, _ in self._results].index(code))[1]


class _Always:
    def __init__(self, value: Any) -> None:
        self._value = value

    def __getitem__(self, key: Any) -> Any:
        return self._value


def _dotted(node: ast.expr) -> tuple[str, ...]:
    if isinstance(node, ast.Attribute) and (owner := _dotted(node.value)):
        return *owner, node.attr
    return (node.id,) if isinstance(node, ast.Name) else ()


def _in_class(cls: type, name: str) -> Any:
    for base in cls.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return None


def _is_plain(cls: type) -> bool:
    owner = next((base for base in cls.__mro__ if {"__getitem__", "__iter__"} & vars(base).keys()), object)
    is_data = package_of(owner) in _PLAIN_PACKAGES or cls is torch.Tensor
    return is_data and not hasattr(cls, "__next__") and not hasattr(cls, "__missing__")


def _is_pure(function: Any) -> bool:
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    return (
        (isinstance(owner, str | bytes) and inspect.isbuiltin(function))
        or (isinstance(owner, pathlib.PurePath) and name in _PATH_METHODS)
        or (isinstance(function, type) and issubclass(function, pathlib.PurePath))
        or getattr(function, "__module__", "") == os.path.__name__
        or function in _PURE_FUNCTIONS
        or (name in _PURE_METHODS and owner is not None and _is_plain(type(owner)))
    )
