"""A function's source as a tree, and new functions made from such trees.

Source is used only if it compiles to the code that is running: a file may have been edited since it was imported.
"""

import __future__

import ast
import bisect
import copy
import dis
import functools
import inspect
import itertools
import linecache
import types
from collections.abc import Mapping
from typing import Any

from epochless._code.code import own_digest, spelled
from epochless._system.signals import ignoring_failure

Sources = dict[tuple[str, int, Any], str | None]  # by `source_key`; they travel to workers, which may lack them

# A call on a name that its module has imported is compiled in another way than one on any other name.
_PADDING = frozenset({"PUSH_NULL", "EXTENDED_ARG", "NOP", "CACHE"})
_SAME_AS = {"LOAD_METHOD": "LOAD_ATTR"}
_JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))


def definition_of(function: Any, sources: Sources) -> ast.FunctionDef | None:
    """A new tree, with the lines and columns of its file. A lambda comes as a `def`."""
    if not isinstance(function, types.FunctionType):
        return None
    code, owner = function.__code__, _class_name(function)
    if code.co_name == "<lambda>":
        return copy.deepcopy(_lambda(code, code.co_filename, owner))
    if (key := source_key(function)) not in sources:
        linecache.lazycache(code.co_filename, function.__globals__)  # for a module in a zip file
        sources[key] = _text_of(code, code.co_filename)
    text = sources[key]
    return _parse(text, code) if text is not None and _is_the_source(text, code, owner) else None


def source_key(function: types.FunctionType) -> tuple[str, int, Any]:
    """Without the file's name, which a function loses when it is pickled by value."""
    return function.__code__.co_name, function.__code__.co_firstlineno, own_digest(function)


def compiled(
    like: types.FunctionType, arguments: ast.arguments, body: list[ast.stmt], constants: Mapping[str, Any]
) -> types.CodeType:
    """Code with the original's name, file and lines, so that a traceback points at the user's. It changes the trees.

    The names in `constants` stand for those objects. As constants they show in no `locals()` and no module.
    """

    class Mark(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return ast.copy_location(ast.Constant(f"<{node.id}>"), node) if node.id in constants else node

    def filled(code: types.CodeType) -> types.CodeType:
        return code.replace(co_consts=tuple(map(replaced, code.co_consts)))

    def replaced(value: Any) -> Any:
        return (
            filled(value) if type(value) is types.CodeType else marks.get(value, value) if type(value) is str else value
        )

    marks = {f"<{name}>": value for name, value in constants.items()}
    return filled(_compile(arguments, list(map(Mark().visit, body)), like.__code__, _class_name(like)))


def bound(code: types.CodeType, like: types.FunctionType) -> types.FunctionType:
    """With the original's globals, closure and defaults, as they are now."""
    cells = like.__closure__
    if code.co_freevars != like.__code__.co_freevars:
        by_name = dict(zip(like.__code__.co_freevars, cells or (), strict=True))
        cells = tuple(by_name[name] for name in code.co_freevars)
    made = types.FunctionType(code, like.__globals__, like.__name__, like.__defaults__, cells)
    made.__kwdefaults__, made.__qualname__ = like.__kwdefaults__, like.__qualname__
    return made


@functools.lru_cache(1024)
def _text_of(code: types.CodeType, file: str) -> str | None:
    """`inspect.getsource` would first go through all modules, for a tenth of a second."""
    with ignoring_failure():
        linecache.checkcache(file)
        return "".join(inspect.getblock(linecache.getlines(file)[code.co_firstlineno - 1 :])) or None
    return None


def _parse(text: str, code: types.CodeType) -> Any:
    indented = text[0] in " \t"
    tree: Any = ast.parse("\n" * (code.co_firstlineno - 1 - indented) + "if 1:\n" * indented + text).body[0]
    return tree.body[0] if indented else tree


@functools.lru_cache(1024)
def _is_the_source(text: str, code: types.CodeType, owner: str) -> bool:
    with ignoring_failure():
        return _matches(_parse(text, code), code, owner)
    return False


@functools.lru_cache(1024)
def _lambda(code: types.CodeType, file: str, owner: str) -> ast.FunctionDef | None:
    with ignoring_failure():
        for node in ast.walk(_module("".join(linecache.getlines(file)))):
            if isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno:
                tree: Any = ast.copy_location(ast.parse("def _(): pass").body[0], node)
                tree.args, tree.body = node.args, [ast.copy_location(ast.Return(node.body), node.body)]
                if _matches(tree, code, owner):
                    return tree  # type: ignore[no-any-return]
    return None


_module = functools.lru_cache(8)(ast.parse)


def _matches(tree: Any, code: types.CodeType, owner: str) -> bool:
    return type(tree) is ast.FunctionDef and _outline(_compile(tree.args, tree.body, code, owner)) == _outline(code)


def _outline(code: types.CodeType) -> list[Any]:
    """All that it does, and none of how the compiler's context has laid that out."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in _PADDING]
    place = functools.partial(bisect.bisect_left, [step.offset for step in steps])

    def argument(step: dis.Instruction) -> Any:
        value = step.argval
        if step.opcode in _JUMPS or isinstance(value, types.CodeType):
            return place(value) if step.opcode in _JUMPS else _outline(value)
        is_a_nested_name = isinstance(value, str) and ".<locals>." in value  # a constant in Python 3.10
        return None if is_a_nested_name else spelled(value)

    handlers = getattr(dis.Bytecode(code), "exception_entries", ())
    return [
        code.co_varnames,
        {spelled(value) for value in code.co_consts if type(value) is tuple},  # the names of keyword arguments
        [(_SAME_AS.get(step.opname, step.opname), argument(step)) for step in steps],
        {(at, place(each.target)) for each in handlers for at in range(place(each.start), place(each.end))},
    ]


def _compile(arguments: ast.arguments, body: list[ast.stmt], like: types.CodeType, owner: str) -> types.CodeType:
    """Inside a class, for its private names, and a function that has the original's closure variables."""
    module: Any = ast.parse(f"class {owner}:\n def outer({', '.join(like.co_freevars)}):\n  def _made_(): pass")
    tree = module.body[0].body[0].body[0]
    tree.args, tree.body, tree.lineno, tree.end_lineno = arguments, body, like.co_firstlineno, like.co_firstlineno
    flags = like.co_flags & __future__.annotations.compiler_flag
    found: types.CodeType = compile(
        ast.fix_missing_locations(module), like.co_filename, "exec", flags, dont_inherit=True
    )
    for name in owner, "outer", "_made_":
        found = next(part for part in found.co_consts if isinstance(part, types.CodeType) and part.co_name == name)
    names: Any = {name: getattr(like, name) for name in ("co_name", "co_qualname") if hasattr(like, name)}
    return found.replace(**names)


def _class_name(function: types.FunctionType) -> str:
    """Of the nearest class around it."""
    parts = getattr(function.__code__, "co_qualname", function.__qualname__).split(".")
    classes = [name for name, inner in itertools.pairwise(parts) if name.isidentifier() and inner != "<locals>"]
    return classes[-1] if classes else "_"
