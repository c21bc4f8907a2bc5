"""Cutting a function in two at the first statement that may draw random numbers.

The *head* is what comes before. It returns the local variables that the rest needs, and those are cached. The *tail*
takes them up and runs on every read:

    def __getitem__(self, index):
        image = Image.open(self.paths[index]).convert("RGB")     head: returns {"image": image}
        if self.transform:                                       tail
            image = self.transform(image)
        return image, self.labels[index]

The cut may lie inside an expression, an `if`, a `with`, a `try`, a method that is called, or a dataset that is
indexed. A head never handles a failure to read: it raises, and the user's own function is run instead.
"""

import ast
import copy
import inspect
import itertools
import types
from collections.abc import Iterator
from typing import Any, TypeGuard

from epochless._code import syntax
from epochless._code.authors import is_users
from epochless._code.syntax import RUNTIME, last_name
from epochless._plan import draws, failures, fast_calls, pipelines
from epochless._plan.liveness import Liveness, Planner, is_super
from epochless._plan.pipelines import FixedSteps
from epochless._plan.runtime import RESULT, STATE, Split
from epochless._watch import kinds
from epochless._watch.kinds import MISSING

_DEEPEST_CALL = 4
_CHEAP = {"len", "int", "float", "str", "min", "max", "abs", "round", "range", "size"}
_CONDITIONAL = (
    ast.IfExp,
    ast.BoolOp,
    ast.Lambda,
    ast.ListComp,
    ast.SetComp,
    ast.DictComp,
    ast.GeneratorExp,
    ast.NamedExpr,
)
_SIMPLE = ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Return, ast.Expr
_DECLARATIONS = ast.Import, ast.ImportFrom, ast.Global, ast.Nonlocal, ast.FunctionDef
_FILE_CONTEXTS = {
    "open",
    "File",
    "ZipFile",
    "SoundFile",
    "closing",
    "urlopen",
    "load",
    "open_dataset",
    "BytesIO",
    "begin",
}

Block = list[ast.stmt]


class Splitter(Liveness):
    """Cuts one function. It changes its tree as it goes, so it serves for one split."""

    def __init__(self, function: Any, known: dict[str, Any], planner: Planner, depth: int = 0) -> None:
        super().__init__(function, known, planner)
        self._depth, self._with_steps, self._notes_paths = depth, True, True
        self._split = Split(function)
        self._numbers = itertools.count()
        self._touched: set[str] | None = None  # by the live calls of the statement that is being cut
        self._consumed: set[str] = set()  # variables whose smaller form is cached instead

    def as_a_head(self, notes_paths: bool) -> Split | None:
        """The whole function, if it or a helper hides failures, or with `notes_paths` if it reads files."""
        if self._tree is None:
            return None
        body, self._notes_paths = self._tree.body, notes_paths
        wanted = failures.are_hidden_in(body, self._arguments) or (notes_paths and any(_reads_in(body)))
        return self._assemble(body, []) if self._make_helpers_strict(body) or wanted else None

    def split(self) -> Split | None:
        """None if there is nothing worth caching before the cut."""
        if self._tree is None:
            return None
        self._pipelines_too = True
        head, tail = self._block(self._tree.body)
        if self._consumed & syntax.needed_by(tail):  # the original would be held beside its smaller form
            again = Splitter(self._function, self._known, self._planner, self._depth)
            again._with_steps = False
            return again.split()
        calls = syntax.called_in(*head)
        does_work = calls or any(isinstance(node, ast.Subscript) for node in syntax.own_nodes(head))
        splits = list(self._split.within())
        reads = any(not isinstance(part, Split) for each in splits for part in each.parts) or any(
            map(
                syntax.is_a_read, calls.union(*(syntax.called_in(*each.head_code) for each in splits)) - {"load_images"}
            )
        )
        if not does_work or (not reads and any(map(syntax.is_a_read, syntax.called_in(*tail)))):
            return None
        self._make_helpers_strict(head)
        return self._assemble(head, tail)

    # Where the cut lies

    def _block(self, statements: Block) -> tuple[Block, Block]:
        at = next((at for at, statement in enumerate(statements) if self._is_live(statement)), len(statements))
        if at == len(statements):
            return statements, []
        first, rest = statements[at], statements[at + 1 :]
        if isinstance(first, ast.If) and (branch := self._branch_with_steps(first)) is not None:
            return self._block([*statements[:at], *branch, *rest])
        head, tail = self._statement(first)
        for statement in rest:
            (head if self._can_move(statement, tail) else tail).append(statement)
        return statements[:at] + head, tail

    def _statement(self, statement: ast.stmt) -> tuple[Block, Block]:
        if isinstance(statement, ast.If) and not self._is_live(statement.test):
            flag, heads, tails = self._new_name(), copy.copy(statement), copy.copy(statement)
            (heads.body, tails.body), (heads.orelse, tails.orelse) = map(
                self._block, (statement.body, statement.orelse)
            )
            if not (heads.body or heads.orelse or any(map(syntax.is_a_read, syntax.called_in(statement.test)))):
                return [], [tails]
            for half in heads, tails:
                half.test, half.body = (
                    syntax.parse(flag, statement).value,
                    half.body or [syntax.parse("pass", statement)],
                )
            return [syntax.parse(f"{flag} = True if test else False", statement, test=statement.test), heads], [tails]
        if isinstance(statement, ast.With) and all(map(self._opens_a_file, statement.items)):
            opened = copy.copy(statement)
            opened.body, tail = self._block(statement.body)
            opened.body.append(syntax.parse(f"{RUNTIME}.load_images(locals())", statement))
            return [opened], tail
        if isinstance(statement, ast.Try) and not statement.finalbody:
            guarded = copy.copy(statement)
            head, tail = self._block(statement.body)
            guarded.body = tail or [syntax.parse("pass", statement)]
            return head, [guarded]
        head = []
        if isinstance(statement, _SIMPLE) and statement.value is not None:
            self._touched = None
            statement.value = self._cut(statement.value, head, False)
        return head, [statement]

    def _opens_a_file(self, item: ast.withitem) -> bool:
        """So that the tail need not be inside it, as it must be inside `torch.no_grad()`."""
        context = item.context_expr
        return (
            isinstance(context, ast.Call) and last_name(context.func) in _FILE_CONTEXTS and not self._is_live(context)
        )

    def _can_move(self, statement: ast.stmt, tail: Block) -> bool:
        """Whether it reads a second file, such as a mask, and has nothing to do with what the tail has so far."""
        if not (
            isinstance(statement, ast.Assign) and all(isinstance(target, ast.Name) for target in statement.targets)
        ):
            return False
        leaves = any(isinstance(node, ast.Return | ast.Raise | ast.Try) for node in syntax.own_nodes(tail))
        stored = {node.attr for node in syntax.own_nodes(tail) if _is_stored_attribute(node)}
        for node in ast.walk(statement) if stored else ():
            if last_name(node) in stored or isinstance(self._resolve(node), types.MethodType):
                return False
        shared = syntax.names_in(statement) & syntax.names_in(*tail) & self._locals
        is_free = not (shared - self._arguments or shared & syntax.assigned_in(statement, *tail))
        return (
            is_free
            and not leaves
            and any(map(syntax.is_a_read, syntax.called_in(statement)))
            and not self._is_live(statement)
        )

    def _cut(self, node: Any, head: Block, is_argument: bool) -> Any:
        """The expression as the tail evaluates it, once its costly parts have gone into the head."""
        if not self._is_live(node):
            costly = syntax.called_in(node) - _CHEAP or any(map(_is_a_lookup, ast.walk(node)))
            wanted = (is_argument and self._touched is None and costly) or any(
                map(syntax.is_a_read, syntax.called_in(node))
            )
            is_free = not syntax.names_in(node) & (self._touched or set())
            is_value = not isinstance(
                node, ast.Starred | ast.Slice | ast.FormattedValue | ast.Lambda | ast.GeneratorExp
            )
            return self._keep(node, head) if wanted and is_free and is_value else node
        if (
            isinstance(node, ast.IfExp)
            and self._touched is None
            and (branch := self._branch_with_steps(node)) is not None
        ):
            return self._cut(branch, head, is_argument)
        touched = (syntax.names_in(node) & self._locals) - self._arguments
        if self._touched is None and (inner := self._cut_inside(node, head)) is not None:
            node = inner
        elif not isinstance(node, _CONDITIONAL):
            for name, value in ast.iter_fields(node):
                if isinstance(node, ast.Call) and name == "func" and not self._is_live(value):
                    continue
                inside = is_argument or isinstance(node, ast.Call)
                if isinstance(value, list):
                    value[:] = [self._cut_child(item, head, inside) for item in value]
                else:
                    setattr(node, name, self._cut_child(value, head, inside))
            if not isinstance(node, ast.Call | ast.Subscript):
                return node
        self._touched = (self._touched or set()) | touched
        return node

    def _cut_child(self, node: Any, head: Block, is_argument: bool) -> Any:
        if isinstance(node, ast.keyword):
            node.value = self._cut(node.value, head, is_argument)
        is_reference = isinstance(node, ast.expr) and self._resolve(node) is not MISSING
        return self._cut(node, head, is_argument) if isinstance(node, ast.expr) and not is_reference else node

    def _cut_inside(self, node: ast.AST, head: Block) -> Any:
        """In a dataset, a pipeline or a function that the expression calls. None if it is not such a call."""
        if (indexed := self._indexed(node)) is not None:
            dataset, index = indexed
            if self._is_live(index) or any(self._resolve(dataset) is value for value in self._known.values()):
                return None
            if (reader := self._reader(dataset)) is None:
                return None
            part, key = self._add(reader), self._keep(index, head)
            state = self._keep(syntax.parse(f"{part}.load(d, i)", node, d=dataset, i=key).value, head)
            return syntax.parse(f"{part}.finish(d, i, s)", node, d=dataset, i=key, s=state).value
        if not isinstance(node, ast.Call):
            return None
        values = [*node.args, *(keyword.value for keyword in node.keywords)]
        if not any(map(self._is_live, values)) and (steps := self._steps_of(node.func)) is not None:
            part, run = self._add(steps), copy.copy(node)
            run.func = syntax.parse(f"{part}.run", node).value
            self._consumed |= {value.id for value in values if isinstance(value, ast.Name)}
            return syntax.parse(f"{part}.resume(t, s)", node, t=node.func, s=self._keep(run, head)).value
        if any(self._is_live(value) and self._resolve(value) is MISSING for value in values):
            return None
        return self._cut_callee(node, head)

    def _cut_callee(self, call: ast.Call, head: Block) -> Any:
        callee, args = self._resolve(call.func), list(call.args)
        if isinstance(callee, types.MethodType):
            owner = getattr(call.func, "value", None)
            if owner is not None and is_super(owner):
                owner = syntax.parse(self._function.__code__.co_varnames[0], call).value
            if owner is None or self._resolve(owner) is not callee.__self__:
                return None
            callee, args = callee.__func__, [owner, *args]
        keywords = {keyword.arg: keyword.value for keyword in call.keywords}
        if self._depth >= _DEEPEST_CALL or None in keywords or any(isinstance(arg, ast.Starred) for arg in args):
            return None
        try:
            bound = inspect.signature(callee).bind(*args, **keywords).arguments  # type: ignore[arg-type]
        except (TypeError, ValueError):
            return None
        references = {
            name: node for name, node in bound.items() if isinstance(node, ast.expr) and self._is_reference(node, args)
        }
        known = {name: self._resolve(node) for name, node in references.items()}
        if (inner := Splitter(callee, known, self._planner, self._depth + 1).split()) is None:
            return None
        part, nothing = self._add(inner), syntax.parse("None", call).value
        passed = {id(node) for node in references.values()}

        def called(name: str, first: list[ast.expr], value_of: Any) -> ast.expr:
            named = [ast.keyword(key, value_of(node)) for key, node in keywords.items()]
            function = syntax.parse(f"{part}.{name}", call).value
            return ast.copy_location(ast.Call(function, [*first, *map(value_of, args)], named), call)

        def for_the_head(node: ast.expr) -> ast.expr:
            """It needs no transform, and mentioning one would make that part of the identity."""
            return nothing if id(node) in passed and self._is_live(node) else node

        state = self._keep(called("head", [], for_the_head), head)
        return called("finish", [state], lambda node: node if id(node) in passed else nothing)

    def _is_reference(self, node: ast.expr, args: list[ast.expr]) -> bool:
        """Whether an argument is a transform or an object of the dataset's, which the tail is given again."""
        value = self._resolve(node)
        return value is not MISSING and (self._is_live(node) or kinds.kind_of(type(value)) is kinds.Kind.OBJECT)

    def _steps_of(self, node: ast.AST) -> FixedSteps | None:
        pipeline = self._resolve(node)
        if not (self._with_steps and pipelines.fixed_start(pipeline)):
            return None
        steps = self._planner.fixed_steps(pipeline, ast.unparse(node))
        return steps if steps.steps else None

    def _branch_with_steps(self, node: ast.If | ast.IfExp) -> Any:
        """The branch that `if self.transform:` takes, where that has fixed steps and so cannot be None unnoticed."""
        test, present = node.test, True
        if isinstance(test, ast.Compare) and len(test.ops) == 1 and self._resolve(test.comparators[0]) is None:
            present, test = isinstance(test.ops[0], ast.IsNot | ast.NotEq), test.left
        if self._steps_of(test) is None:
            return None
        branch = node.body if present else node.orelse
        first: Any = branch[0] if isinstance(branch, list) and branch else branch
        calls = (each for each in syntax.own_nodes([first] if first else []) if isinstance(each, ast.Call))
        is_simple = not isinstance(first, ast.stmt) or isinstance(first, _SIMPLE)
        return branch if is_simple and any(ast.dump(call.func) == ast.dump(test) for call in calls) else None

    def _keep(self, node: ast.expr, head: Block) -> Any:
        name = self._new_name()
        head.append(syntax.parse(f"{name} = value", node, value=node))
        return syntax.parse(name, node).value

    def _new_name(self) -> str:
        return f"{RUNTIME}{next(self._numbers)}"

    def _add(self, part: Any) -> str:
        self._split.parts.append(part)
        return f"{RUNTIME}.parts[{len(self._split.parts) - 1}]"

    # The two functions

    def _make_helpers_strict(self, head: Block) -> bool:
        """Whether there are any that need it."""
        calls = [node for node in syntax.own_nodes(head) if isinstance(node, ast.Call)]
        for call in calls if self._depth < _DEEPEST_CALL else ():
            callee: Any = self._resolve(call.func)
            function = callee.__func__ if isinstance(callee, types.MethodType) else callee
            if isinstance(function, types.FunctionType) and is_users(function):
                known = {} if function is callee else dict.fromkeys(function.__code__.co_varnames[:1], callee.__self__)
                helper = Splitter(function, known, self._planner, self._depth + 1).as_a_head(self._notes_paths)
                if helper is not None:
                    self._split.helpers[function] = helper
                    call.func = syntax.parse(f"{RUNTIME}.strictly(callee)", call, callee=call.func).value
        return bool(self._split.helpers)

    def _assemble(self, head: Block, tail: Block) -> Split:
        assert self._tree is not None
        split, tree = self._split, self._tree
        for call in list(_reads_in(head)) if self._notes_paths else ():
            call.args[0] = syntax.parse(f"{RUNTIME}.path(value)", call, value=call.args[0]).value
        failures.expose(head, self._arguments)
        for node in list(syntax.own_nodes(head)) if tail and not is_users(self._function) else ():
            if isinstance(node, ast.If):  # MONAI and PyG return a part of the dataset for a slice or a list
                for branch in node.body, node.orelse:
                    if branch and isinstance(branch[-1], ast.Return):
                        branch[:] = [syntax.parse("raise LookupError", branch[-1])]
        for node in list(syntax.own_nodes(head)):
            if isinstance(node, ast.Return):
                value = node.value or syntax.parse("None", node).value
                node.value = syntax.parse(f"{{{RESULT!r}: value}}", node, value=value).value
        declarations = [statement for statement in head if isinstance(statement, _DECLARATIONS)]
        given = (
            self._arguments - self._known.keys() if self._depth else set()
        )  # the tail of a callee is not given these
        mine = {name for name in syntax.assigned_in(*head) if name in self._locals or name.startswith(RUNTIME)}
        split.kept = tuple(sorted((mine | given) & syntax.needed_by([*declarations, *tail])))
        split.head_code, split.tail_code = head, tail
        split.receivers = frozenset(name for name, value in self._known.items() if draws.is_a_dataset(value))
        split.loads_images = not syntax.called_in(*tail) & {"draft", "seek", "thumbnail"}
        end = syntax.parse(f"return {RUNTIME}.keep(locals())", tree)
        split.head = syntax.make_function(self._function, tree.args, [*head, end], split)
        state, arguments = STATE, copy.copy(tree.args)
        arguments.kwonlyargs, arguments.kw_defaults = (
            [*arguments.kwonlyargs, ast.arg(state)],
            [*arguments.kw_defaults, None],
        )
        restore = [syntax.parse(f"if {name!r} in {state}: {name} = {state}[{name!r}]", tree) for name in split.kept]
        fast = fast_calls.rewrite([*declarations, *tail], self._resolve)
        split.images, split.pipelines = fast.images, fast.pipelines
        body = [*fast.code[: len(declarations)], *restore, *fast.code[len(declarations) :]] or [
            syntax.parse("pass", tree)
        ]
        split.tail = syntax.make_function(self._function, arguments, body, split)
        return split


def _reads_in(statements: Block) -> Iterator[ast.Call]:
    """The calls whose first argument may be the path of a file that they read."""
    for node in syntax.own_nodes(statements):
        if isinstance(node, ast.Call) and node.args and not isinstance(node.args[0], ast.Starred):
            name = last_name(node.func)
            if (syntax.is_a_read(name) or name.endswith(("File", "Capture"))) and RUNTIME not in syntax.names_in(
                node.func
            ):
                yield node


def _is_stored_attribute(node: Any) -> TypeGuard[ast.Attribute]:
    return isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load)


def _is_a_lookup(node: ast.AST) -> bool:
    return isinstance(node, ast.Subscript) and last_name(node.value) not in ("shape", "size")
