"""Finding the attributes that loads replace, and that carry nothing from one sample to the next.

Code may use one as a variable, or keep its latest shard or handle there:

    if number != self.number:
        self.number, self.shard = number, np.load(...)

Whichever way such a test goes, the same follows. So replacing those attributes is no state that a sample depends on.
"""

import ast
import types
from collections.abc import Collection, Iterator

from epochless._code import source, syntax
from epochless._code.bytecode import accesses_of


def names_in(function: types.FunctionType, sources: source.Sources) -> Iterator[str]:
    tree = source.definition_of(function, sources)
    for node in syntax.own_nodes(tree.body if tree else ()):
        if tree is not None and isinstance(node, ast.If) and not node.orelse and _only_keeps(node, tree):
            assigned = dict(_assignments(node))
            if _is_settled_by(node.test, assigned):
                yield from (target.rpartition(".")[2] for target in assigned)


def scratch_in(functions: Collection[types.FunctionType], sources: source.Sources) -> Iterator[str]:
    """The attributes that only one function names, and that it always assigns first, as if they were variables."""
    for function in functions:
        if (tree := source.definition_of(function, sources)) is None:
            continue
        elsewhere = {name for other in functions if other is not function for name in accesses_of(other.__code__).names}
        seen: set[str] = set()
        for statement in tree.body:
            targets = statement.targets if isinstance(statement, ast.Assign) else []
            stored = [each for target in targets for each in getattr(target, "elts", [target])]
            seen |= {node.attr for node in _attributes_in(statement) if node not in stored}
            for target in (each for each in stored if isinstance(each, ast.Attribute)):
                spellings = {ast.unparse(node) for node in _attributes_in(tree) if node.attr == target.attr}
                if target.attr not in seen | elsewhere and len(spellings) == 1 and isinstance(target.value, ast.Name):
                    yield target.attr


def _attributes_in(tree: ast.AST) -> Iterator[ast.Attribute]:
    return (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))


def _only_keeps(branch: ast.If, function: ast.FunctionDef) -> bool:
    """Whether it leaves nothing but attributes that do not depend on their own past."""
    inside = list(syntax.own_nodes(branch.body))
    elsewhere = {node.id for node in ast.walk(function) if isinstance(node, ast.Name) and node not in inside}
    stores_items = any(isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load) for node in inside)
    if stores_items or any(isinstance(node, ast.Return | ast.AugAssign | ast.Break | ast.Continue) for node in inside):
        return False
    is_recurrent = any(target in value for target, value in _assignments(branch))
    return not is_recurrent and elsewhere.isdisjoint(syntax.assigned_in(*branch.body))


def _assignments(branch: ast.If) -> Iterator[tuple[str, str]]:
    for node in syntax.own_nodes(branch.body):
        for target in node.targets if isinstance(node, ast.Assign) else ():
            targets, value = getattr(target, "elts", [target]), node.value  # type: ignore[attr-defined]
            values = value.elts if isinstance(value, ast.Tuple) and len(targets) > 1 else [value] * len(targets)
            pairs = zip(targets, values, strict=False)
            yield from ((ast.unparse(to), ast.unparse(item)) for to, item in pairs if isinstance(to, ast.Attribute))


def _is_settled_by(test: ast.expr, assigned: dict[str, str]) -> bool:
    """Whether the branch makes its own test false."""
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.Or):
        return all(_is_settled_by(value, assigned) for value in test.values)
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return ast.unparse(test.operand) in assigned
    if not isinstance(test, ast.Compare) or len(test.ops) > 1:
        return False
    left, right = ast.unparse(test.left), ast.unparse(test.comparators[0])
    if isinstance(test.ops[0], ast.NotEq | ast.IsNot):
        return assigned.get(left) == right or assigned.get(right) == left
    return isinstance(test.ops[0], ast.Eq | ast.Is) and left in assigned
