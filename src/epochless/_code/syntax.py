"""What the statements of a syntax tree read and assign, and making new ones."""

import ast
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

_T = TypeVar("_T")

_SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef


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
    """Also by `import`, `def`, `except` and `match`."""
    found: set[Any] = set()
    for node in (node for tree in nodes for node in ast.walk(tree)):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            found.add(node.id)
        elif isinstance(node, ast.alias):
            found.add(node.asname or node.name.partition(".")[0])
        else:
            found |= {getattr(node, "name", None), getattr(node, "rest", None)}
    return found - {None}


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
        elif isinstance(statement, ast.Import | ast.ImportFrom):
            assigned |= assigned_in(statement)
        else:
            needed |= names_in(statement) - assigned
    return needed


def last_name(node: ast.AST) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")


def expression(template: str, at: ast.AST, **holes: Any) -> Any:
    return parse(template, at, **holes).value


def copied(tree: _T, replacing: Mapping[int, Any] | None = None) -> _T:
    """Of a node or a list of them, with other nodes in place of those at some addresses. `deepcopy` takes five times
    as long, and a plan is made in every epoch."""
    if replacing and id(tree) in replacing:
        return cast(_T, replacing[id(tree)])
    if isinstance(tree, ast.AST):
        made = type(tree).__new__(type(tree))
        vars(made).update({name: copied(value, replacing) for name, value in vars(tree).items()})
        return made
    return cast(_T, [copied(each, replacing) for each in tree]) if isinstance(tree, list) else tree


def changed(node: Any, **fields: Any) -> Any:
    """A shallow copy with other values in those fields."""
    made = type(node)(**{**dict(ast.iter_fields(node)), **fields})
    return ast.copy_location(made, node)


def up_to(tree: ast.AST, line: int) -> Any:
    """A copy without the statements that start after that line."""
    tree = copied(tree)
    for node in ast.walk(tree):
        for name in ("body", "orelse", "finalbody", "handlers"):
            if type(block := getattr(node, name, None)) is list:
                block[:] = [each for each in block if each.lineno <= line]
    return tree
