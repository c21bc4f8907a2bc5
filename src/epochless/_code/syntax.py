"""A function's syntax tree, what its statements read and assign, and new functions made from parts of it."""

import ast
import functools
import inspect
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from epochless._code.bytecode import codes_within
from epochless._code.code import own_digest
from epochless._system.signals import ignoring_failure

RUNTIME = "_epochless_"  # the name under which a made function finds its helpers

Sources = dict[tuple[str, int, Any], str | None]  # by `source_key`; they travel to workers, which may lack them

_SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef


def definition_of(function: Any, sources: Sources) -> ast.FunctionDef | None:
    """A new tree. None for a generator, a lambda or a decorated function, and without its source."""
    if (
        not isinstance(function, types.FunctionType)
        or inspect.isgeneratorfunction(function)
        or vars(function).get("__wrapped__")
    ):
        return None
    parts = function.__code__
    key = source_key(function)
    if key not in sources:
        sources[key] = _source_of(parts)
    text = sources[key]
    return None if text is None or not _matches(text, parts, _class_name(function)) else _parse(text, parts)


def source_key(function: types.FunctionType) -> tuple[str, int, Any]:
    """Without the file's name, which a function loses when it is pickled by value."""
    return function.__code__.co_name, function.__code__.co_firstlineno, own_digest(function)


@functools.lru_cache(1024)
def _source_of(parts: types.CodeType) -> str | None:
    with ignoring_failure():
        return "".join(inspect.getsourcelines(parts)[0])
    return None


def _parse(text: str, parts: types.CodeType) -> Any:
    """With the lines and columns that it has in its file."""
    indented = text[0] in " \t"
    tree: Any = ast.parse("\n" * (parts.co_firstlineno - 1 - indented) + "if 1:\n" * indented + text).body[0]
    return tree.body[0] if indented else tree


@functools.lru_cache(1024)
def _matches(text: str, parts: types.CodeType, owner: str) -> bool:
    """A file may have been edited since it was imported."""

    def outline(compiled: types.CodeType) -> list[Any]:
        found: list[Any] = []
        for part in codes_within(compiled):
            constants = [repr(value) for value in part.co_consts if not isinstance(value, types.CodeType | str)]
            found += sorted(part.co_names), sorted(part.co_varnames), constants
        return found

    with ignoring_failure():
        tree = _parse(text, parts)
        return type(tree) is ast.FunctionDef and outline(_compile(tree, parts, owner)) == outline(parts)
    return False


def make_function(
    like: types.FunctionType, arguments: ast.arguments, body: list[ast.stmt], runtime: Any
) -> types.FunctionType:
    """It has the name, file, globals and closure of the original, so a traceback points at the user's lines."""
    parts = like.__code__
    tree: Any = ast.parse(f"def {parts.co_name}(): pass").body[0]
    tree.args, tree.body, tree.lineno, tree.end_lineno = arguments, body, parts.co_firstlineno, parts.co_firstlineno
    compiled = _compile(tree, parts, _class_name(like))
    cells = dict(zip(parts.co_freevars, like.__closure__ or (), strict=True)) | {RUNTIME: types.CellType(runtime)}
    closure = tuple(cells[name] for name in compiled.co_freevars)
    made = types.FunctionType(compiled, like.__globals__, like.__name__, like.__defaults__, closure)
    made.__kwdefaults__ = like.__kwdefaults__
    return made


def _compile(tree: Any, like: types.CodeType, owner: str) -> types.CodeType:
    """Inside a class, for its private names, and a function that has the original's closure variables."""
    module: Any = ast.parse(f"class {owner}:\n def outer({', '.join((*like.co_freevars, RUNTIME))}): pass")
    tree.decorator_list = []
    module.body[0].body[0].body = [tree]
    found = compile(ast.fix_missing_locations(module), like.co_filename, "exec", dont_inherit=True)
    for name in owner, "outer", tree.name:
        found = next(part for part in found.co_consts if isinstance(part, types.CodeType) and part.co_name == name)
    return found


def _class_name(function: types.FunctionType) -> str:
    owner = function.__qualname__.split(".")[-2:-1]
    return owner[0] if owner and owner[0].isidentifier() else "_"


def parse(template: str, at: ast.AST, **holes: Any) -> Any:
    """A statement, placed where `at` is. Each name in `holes` stands for that expression."""

    class Fill(ast.NodeTransformer):
        """Replaces those names."""

        def visit_Name(self, node: ast.Name) -> Any:
            return holes.get(node.id, node)

    tree = ast.parse(template).body[0]
    for node in ast.walk(tree):
        ast.copy_location(node, at)
    return Fill().visit(tree)


def own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Without the insides of functions and classes that they define."""
    for node in nodes:
        yield node
        if not isinstance(node, _SCOPES):
            yield from own_nodes(ast.iter_child_nodes(node))


def names_in(*nodes: ast.AST) -> set[str]:
    return {node.id for tree in nodes for node in ast.walk(tree) if isinstance(node, ast.Name)}


def assigned_in(*nodes: ast.AST) -> set[str]:
    found = (node for tree in nodes for node in ast.walk(tree) if isinstance(node, ast.Name))
    return {node.id for node in found if not isinstance(node.ctx, ast.Load)}


def called_in(*nodes: ast.AST) -> set[str]:
    """The last name of each thing that is called."""
    calls = (node.func for tree in nodes for node in ast.walk(tree) if isinstance(node, ast.Call))
    return set(map(last_name, calls))


def needed_by(statements: Sequence[ast.stmt], assigned: set[str] | None = None) -> set[str]:
    """The names that they may read before they assign them. `assigned` is brought up to date."""
    assigned, needed = set() if assigned is None else assigned, set[str]()
    for statement in statements:
        if isinstance(statement, ast.If):
            branches = set(assigned), set(assigned)
            needed |= names_in(statement.test) - assigned
            needed |= needed_by(statement.body, branches[0]) | needed_by(statement.orelse, branches[1])
            assigned |= branches[0] & branches[1]
        elif isinstance(statement, ast.Try) and not statement.finalbody:
            inside = set(assigned)
            needed |= (names_in(*statement.handlers) - assigned) | needed_by(statement.body + statement.orelse, inside)
            if all(isinstance(handler.body[-1], ast.Return | ast.Raise) for handler in statement.handlers):
                assigned |= inside
        elif isinstance(statement, ast.Assign):
            reads = (
                node for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)
            )
            needed |= {node.id for node in reads} - assigned
            assigned |= assigned_in(*statement.targets)
        else:
            needed |= names_in(statement) - assigned
    return needed


def last_name(node: ast.AST) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")


def counters_in(statements: Sequence[ast.stmt], receiver: str) -> set[str]:
    """The attributes that `self.count += 1` changes from call to call, and that do more than get printed."""

    def attribute(node: ast.AST) -> str:
        return node.attr if isinstance(node, ast.Attribute) and last_name(node.value) == receiver else ""

    def read_in(node: ast.AST) -> set[str]:
        return {attribute(each) for each in ast.walk(node) if isinstance(getattr(each, "ctx", None), ast.Load)}

    def only_reports(node: ast.AST) -> bool:
        if isinstance(node, ast.If):
            return all(map(only_reports, node.body + node.orelse))
        return isinstance(node, ast.Expr) and bool(called_in(node) & {"print", "info", "debug", "warning", "write"})

    counted, used, pending = set[str](), set[str](), list[ast.AST](statements)
    while pending:
        node = pending.pop()
        if isinstance(node, ast.AugAssign):
            counted.add(attribute(node.target))
        if (
            isinstance(node, ast.Assign)
            and isinstance(node.value, ast.BinOp)
            and attribute(node.targets[0]) in read_in(node.value) - {""}
        ):
            counted.add(attribute(node.targets[0]))
        elif not only_reports(node):
            used.add(attribute(node) if isinstance(getattr(node, "ctx", None), ast.Load) else "")
            pending += ast.iter_child_nodes(node)
    return (counted & used) - {""}


def is_a_read(name: str) -> bool:
    """Whether a function of this name is likely to read or decode a file."""
    return any(word in name.lower() for word in ("open", "read", "load", "decode", "fetch"))
