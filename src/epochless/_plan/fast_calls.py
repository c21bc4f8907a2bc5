"""Sending a tail's calls of pipelines through their fast forms.

    image = self.transform(image)        image = call(self.transform, image, defer)
    width = image.width                  width = real(image).width
    out = self.transform(image=image)    out = call_by_name(self.transform, defer, image=image)

A cached image that such a call takes stays a plain array until other code asks for it. A result that is only
returned may be made later, in its place in the batch.
"""

import ast
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from epochless._code import syntax
from epochless._fast import pipeline as fast
from epochless._fast.by_name import IMAGE, ending_of
from epochless._plan.cut import CUT, DEFER, FAST, STATE

_OUT_OF_ORDER = ast.For, ast.While, ast.Lambda, ast.FunctionDef, ast.ClassDef, ast.GeneratorExp


@dataclass
class FastTail:
    """A tail's code as it is run."""

    code: list[ast.stmt]
    images: frozenset[str]  # the variables that pipelines are called on
    pipelines: dict[str, Any]  # by the user's names


def rewrite(tail: list[ast.stmt], resolve: Callable[[ast.AST], Any]) -> FastTail:
    code = syntax.copied(tail)
    calls = [node for node in _nodes(code) if isinstance(node, ast.Call)]
    pipelines = {call: _pipeline_at(call.func, resolve) for call in calls if _takes_one_value(call)}
    sites = [call for call, value in pipelines.items() if fast.may_be_fast(value)]
    resumed = [
        call for call in calls if ast.unparse(call.func).startswith(CUT) and syntax.last_name(call.func) == "resume"
    ]
    named = {ast.unparse(call.func): pipelines[call] for call in sites}
    taken = {call.args[0] for call in sites if isinstance(call.args[0], ast.Name)}
    images = frozenset(syntax.names_in(*taken))
    returned = _returned(code)
    by_name = [call for call in calls if _takes_names(call) and ending_of(_pipeline_at(call.func, resolve))]
    named |= {ast.unparse(call.func): _pipeline_at(call.func, resolve) for call in by_name}
    final = {call for call in sites + resumed if _is_only_returned(call, code, returned)}
    found = {call: _image_item_of(call, code) for call in by_name + resumed}
    items = {call: item for call, item in found.items() if item and _is_only_returned(item, code, returned)}
    kept_as_they_are = taken | {node for each in (*final, *items.values()) for node in _reads_after(each, code) or ()}
    for call in sites + resumed + by_name:
        what = IMAGE if call in items and call in resumed else call in final or call in items
        defer = syntax.parse(f"{DEFER!r} in {STATE} and {what!r}", call).value
        if call not in resumed:
            function = "call" if call in sites else "call_by_name"
            call.func, call.args = syntax.parse(f"{FAST}.{function}", call).value, [call.func, *call.args]
        call.args.append(defer)

    class Realise(ast.NodeTransformer):
        """Wraps every other use of those variables."""

        def visit_Name(self, node: ast.Name) -> Any:
            if node.id not in images or node in taken or not isinstance(node.ctx, ast.Load):
                return node
            function = "image_of" if node in kept_as_they_are else "real"
            return syntax.parse(f"{FAST}.{function}(value)", node, value=node).value

    return FastTail([Realise().visit(statement) for statement in code], images, named)


def on_a_miss(whole: list[ast.stmt], pipelines: dict[str, Any]) -> list[ast.stmt]:
    """The same calls, on real images and with real results."""
    code = syntax.copied(whole)
    for node in _nodes(code):
        if isinstance(node, ast.Call) and _takes_one_value(node) and ast.unparse(node.func) in pipelines:
            node.func, node.args = syntax.expression(f"{FAST}.call", node), [node.func, *node.args]
    return code


def _pipeline_at(node: ast.AST, resolve: Callable[[ast.AST], Any]) -> Any:
    """For `self.transforms[phase]`, one of those that it may be."""
    choices = resolve(node.value) if isinstance(node, ast.Subscript) else None
    if type(choices) not in (dict, list, tuple):
        return resolve(node)
    return next(filter(fast.may_be_fast, choices.values() if type(choices) is dict else choices or ()), None)


def _takes_one_value(call: ast.Call) -> bool:
    return len(call.args) == 1 and not call.keywords and not isinstance(call.args[0], ast.Starred)


def _takes_names(call: ast.Call) -> bool:
    return not call.args and any(keyword.arg == IMAGE for keyword in call.keywords)


def _image_item_of(call: ast.Call, code: list[ast.stmt]) -> ast.AST | None:
    """The one `result["image"]`, if nothing is done with the result but to take items by their names."""
    uses = _reads_after(call, code)
    uses = [call] if uses is None else uses
    taken = [node for node in _nodes(code) if isinstance(node, ast.Subscript) and node.value in uses]
    names = [node.slice.value for node in taken if isinstance(node.slice, ast.Constant) and type(node.ctx) is ast.Load]
    return taken[names.index(IMAGE)] if len(names) == len(uses) and names.count(IMAGE) == 1 else None


def _nodes(code: list[ast.stmt]) -> list[ast.AST]:
    return [node for statement in code for node in ast.walk(statement)]


def _returned(code: list[ast.stmt]) -> set[ast.AST]:
    """The expressions that are a sample, or one of its fields."""
    found: set[Any] = set()
    for node in syntax.own_nodes(code):
        if isinstance(node, ast.Return):
            value = node.value
            found.update(
                value.values
                if isinstance(value, ast.Dict)
                else value.elts
                if isinstance(value, ast.Tuple | ast.List)
                else [value]
            )
    return found


def _is_only_returned(value: ast.AST, code: list[ast.stmt], returned: set[ast.AST]) -> bool:
    reads = _reads_after(value, code)
    return value in returned or (reads is not None and returned.issuperset(reads))


def _reads_after(call: ast.AST, code: list[ast.stmt]) -> list[ast.AST] | None:
    """The later uses of the variable that takes the call's result. None if there is none, or "later" is unclear."""
    nodes = list(syntax.own_nodes(code))
    statement = next((node for node in nodes if isinstance(node, ast.Assign) and node.value is call), None)
    if statement is None or any(isinstance(node, _OUT_OF_ORDER) for node in nodes):
        return None
    if len(statement.targets) > 1 or not isinstance(target := statement.targets[0], ast.Name):
        return None
    if any(isinstance(node, ast.Global | ast.Nonlocal) and target.id in node.names for node in nodes):
        return None
    later = nodes[nodes.index(statement) + len(list(syntax.own_nodes([statement]))) :]
    changed = {node.target for node in later if isinstance(node, ast.AugAssign)}
    return [
        node
        for node in later
        if isinstance(node, ast.Name) and node.id == target.id and (isinstance(node.ctx, ast.Load) or node in changed)
    ]
