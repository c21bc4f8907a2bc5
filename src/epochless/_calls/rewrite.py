"""The rewrites of loading code. `calls` is the function's `hook.Sites`, and each number stands for a place.

    f(x, y=z)         calls.done(0, calls.call(0, f, x, y=z)())      the call is still made from the user's frame
    table[key]        calls.at(1, table)[key]
    table[key] = x    calls.into(table)[key] = x
    owner.name = x    calls.onto(owner).name = x
    for x in items    for x in calls.over(items)
    image.im          calls.loaded(image).im                         Pillow's own pixels, for which an image may wait
    except E: ...     except E: calls.caught(); ...                   also before a `with` can swallow an error

Everything is evaluated once and in its order, and whatever is not named here stays as it is.
"""

import ast
import builtins
import itertools
import types
from collections.abc import Collection
from typing import Any

from epochless._code import syntax

CALLS = "_epochless_calls_"
OURS = "_epochless_"  # starts the names in code that we have made

_PASS_CALLS_ON = "next", "map", "filter", "iter", "list", "tuple", "enumerate", "zip"  # or move an iterator
_LOOPS = ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp


def hooked(function: types.FunctionType, body: list[ast.stmt], quiet: Collection[int]) -> tuple[list[Any], set[int]]:
    """Changes the statements. The places in `quiet` are left alone. Also gives the places that lie in loops."""
    rewrite = _Rewrite(_harmless_in(function, body), quiet)
    first = [syntax.parse(f"{CALLS}.tolerates()", body[0])] * _tests_a_result(body)
    return [*first, *map(rewrite.visit, body)], rewrite.in_loops


def served(function: types.FunctionType, body: list[ast.stmt]) -> list[Any]:
    """Changes the statements, for `serving.Hook`. That needs only calls, subscripts and loops."""
    return list(map(_Served(_harmless_in(function, body) - {"open"}).visit, body))


def _harmless_in(function: types.FunctionType, body: list[ast.stmt]) -> set[str]:
    code = function.__code__
    shadowed = {*code.co_varnames, *code.co_cellvars, *code.co_freevars, *syntax.assigned_in(*body)}
    return vars(builtins).keys() - shadowed - function.__globals__.keys() - set(_PASS_CALLS_ON)


def _tests_a_result(body: list[ast.stmt]) -> bool:
    """Whether it asks if a call has given None, as OpenCV does for a missing file."""
    nodes = list(syntax.own_nodes(body))
    calls = [node for node in nodes if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call)]
    tested = [
        node.left for node in nodes if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Is | ast.IsNot)
    ]
    return not syntax.assigned_in(*calls).isdisjoint(node.id for node in tested if isinstance(node, ast.Name))


class _Rewrite(ast.NodeTransformer):
    def __init__(self, harmless: set[str], quiet: Collection[int]) -> None:
        self._harmless, self._quiet = harmless, quiet
        self._numbers, self._loops = itertools.count(), 0
        self.in_loops: set[int] = set()

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.ClassDef | ast.arg):  # an argument's annotation is no code to run
            return node
        self._loops += isinstance(node, _LOOPS)
        result = super().visit(node)
        self._loops -= isinstance(node, _LOOPS)
        if isinstance(node, ast.For | ast.comprehension):
            node.iter = syntax.expression(f"{CALLS}.over(items)", node.iter, items=node.iter)
        return result

    def visit_Call(self, node: ast.Call) -> ast.expr:
        is_left_alone = isinstance(node.func, ast.Name) and node.func.id in self._harmless
        is_left_alone |= _is_ours(node.func) and syntax.last_name(node.func) != "call"  # that of the fast forms
        self.generic_visit(node)
        if is_left_alone or (site := self._site()) in self._quiet:
            return node
        call = syntax.expression(f"{CALLS}.call({site}, callee)", node, callee=node.func)
        call.args, call.keywords = call.args + node.args, node.keywords
        return syntax.expression(f"{CALLS}.done({site}, call())", node, call=call)  # type: ignore[no-any-return]

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        self.generic_visit(node)
        if not isinstance(node.ctx, ast.Load):
            node.value = syntax.expression(f"{CALLS}.onto(owner)", node.value, owner=node.value)
        return _with_pixels(node)

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        is_ours = _is_ours(node)
        self.generic_visit(node)
        if not is_ours and (site := self._site()) not in self._quiet:
            hook = "at" if isinstance(node.ctx, ast.Load) else "into"
            node.value = syntax.expression(f"{CALLS}.{hook}({site}, table)", node.value, table=node.value)
        return node

    def visit_Try(self, node: ast.Try) -> ast.stmt:
        self.generic_visit(node)
        if not all(isinstance(handler.body[-1], ast.Raise) for handler in node.handlers):
            node.body.insert(0, syntax.parse(f"{CALLS}.tolerates()", node))
        for handler in node.handlers:
            handler.body.insert(0, syntax.parse(f"{CALLS}.caught()", handler))
        return node

    def visit_With(self, node: ast.With) -> ast.stmt:
        self.generic_visit(node)
        attempt = syntax.parse(f"try: pass\nexcept: {CALLS}.caught(); raise", node)
        attempt.body, node.body = node.body, [attempt]
        return node

    def _site(self) -> int:
        site = next(self._numbers)
        if self._loops:
            self.in_loops.add(site)
        return site


class _Served(ast.NodeTransformer):
    def __init__(self, harmless: set[str]) -> None:
        self._harmless = harmless

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.ClassDef | ast.arg):
            return node
        self.generic_visit(node)
        if isinstance(node, ast.For | ast.comprehension) and not getattr(node, "is_async", False):
            node.iter = syntax.expression(f"{CALLS}.over(items)", node.iter, items=node.iter)
        elif isinstance(node, ast.Attribute):
            return _with_pixels(node)
        elif isinstance(node, ast.YieldFrom):
            node.value = syntax.expression(f"{CALLS}.over(items)", node.value, items=node.value)
        elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load) and not _is_ours(node):
            node.value = syntax.expression(f"{CALLS}.at(table)", node.value, table=node.value)
        elif isinstance(node, ast.Call) and not (isinstance(node.func, ast.Name) and node.func.id in self._harmless):
            call = syntax.expression(f"{CALLS}.call(callee)", node, callee=node.func)
            call.args, call.keywords = call.args + node.args, node.keywords
            return syntax.expression("call()", node, call=call)
        return node


def _with_pixels(node: ast.Attribute) -> ast.Attribute:
    if node.attr in ("im", "_im"):
        node.value = syntax.expression(f"{CALLS}.loaded(image)", node.value, image=node.value)
    return node


def _is_ours(node: ast.expr) -> bool:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return isinstance(node, ast.Name) and node.id.startswith(OURS)
