"""Proposing a cut through a function, in front of the first statement that may differ from call to call.

    def __getitem__(self, index):
        image = Image.open(self.paths[index]).convert("RGB")     head: the entry is {"image": image}
        if self.transform:                                       tail
            image = self.transform(image)
        return image, self.labels[index]

The cut may lie inside an expression, an `if`, a `with`, a `try`, a function that is called, or a dataset that is
indexed. Nothing is moved: all that the head holds is evaluated before all that the tail holds.
"""

import ast
import functools
import inspect
import itertools
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from epochless._code import syntax
from epochless._code.authors import is_users, package_of
from epochless._code.syntax import changed, expression, parse
from epochless._plan import draws, fast_calls, pipelines
from epochless._plan.cut import CUT, RESULT, STATE, TURN, Block, Cut
from epochless._plan.pipelines import FixedSteps
from epochless._plan.varying import Planner, Varying, is_super
from epochless._watch import kinds
from epochless._watch.kinds import MISSING

_DEEPEST_CALL = 4
_SIMPLE = ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Return, ast.Expr
_SEE_ALL_VARIABLES = {"locals", "vars", "eval", "exec", "dir"}
_NO_VALUES = ast.Starred, ast.Slice, ast.GeneratorExp, ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await
_BEFORE_DECODING = {"draft", "seek", "thumbnail", "verify"}  # Pillow's methods that need an image as it was opened


class Halves(NamedTuple):
    """Some statements three times: what a hit skips, what it runs, and what a miss runs."""

    head: Block
    tail: Block
    whole: Block

    def within(self, skipped: "Halves", rest: Block) -> "Halves":
        return Halves([*skipped.head, *self.head], [*self.tail, *rest], [*skipped.whole, *self.whole, *rest])


class Cutter(Varying):
    """Cuts one function, once."""

    def __init__(self, function: Any, known: dict[str, Any], planner: Planner, depth: int = 0) -> None:
        super().__init__(function, known, planner)
        self._depth, self._with_steps = depth, True
        self._numbers = itertools.count()
        self._consumed: set[str] = set()  # variables whose smaller form is cached instead
        self._declarations: Block = []  # of the head, which the tail makes again

    def cut(self, may_lead: bool = False) -> Cut | None:
        """None if there is nothing worth caching in front of it."""
        tree, function = self._tree, self._function
        if tree is None or inspect.isgeneratorfunction(function) or "__wrapped__" in vars(function):
            return None
        if any(self._is_a_builtin(name) for name in syntax.names_in(tree) & _SEE_ALL_VARIABLES):
            return None
        self._pipelines_too, self._cut = True, Cut(function, tree.args, known=self._known)
        lead = self._lead(tree.body) if may_lead else []
        halves = self._block(tree.body[len(lead) :])
        if self._consumed & syntax.needed_by(halves.tail):  # the original would be held beside its smaller form
            again = Cutter(function, self._known, self._planner, self._depth)
            again._with_steps = False
            return again.cut(may_lead)
        nodes = list(syntax.own_nodes(self._cut.skipped))
        does_work = any(isinstance(node, ast.Subscript) or self._calls_something(node) for node in nodes)
        return self._assemble(lead, halves) if does_work or self._cut.parts else None

    # Statements

    def _block(self, statements: Block) -> Halves:
        at = next((at for at, statement in enumerate(statements) if self._varies(statement)), len(statements))
        skipped = self._skip(statements[:at])
        if at == len(statements):
            return Halves([], [], [self._mark(statements[-1] if statements else self._tree)]).within(skipped, [])
        return self._statement(statements[at]).within(skipped, statements[at + 1 :])

    def _skip(self, statements: Block) -> Halves:
        """The head leaves a handler that varies, such as one that picks another sample, to the whole function."""
        self._cut.skipped += statements
        self._declarations += filter(self._can_be_made_again, statements)
        head, whole = syntax.copied(statements), syntax.copied(statements)
        pairs = list(zip(syntax.own_nodes(head), syntax.own_nodes(whole), strict=True))
        branches = [
            (getattr(ours, name), getattr(theirs, name))
            for ours, theirs in pairs
            if isinstance(ours, ast.If)
            for name in ("body", "orelse")
        ]
        for mine, original in () if is_users(self._function) else [(head, whole), *branches]:
            if mine and isinstance(mine[-1], ast.Return):  # MONAI and PyG give a part of the dataset for a slice
                mine[:] = [parse("raise LookupError", mine[-1])]
                original.insert(0, parse(f"{TURN}.strays()", original[0]))
        for ours, theirs in pairs:
            if isinstance(ours, ast.ExceptHandler) and isinstance(theirs, ast.ExceptHandler) and self._varies(theirs):
                ours.body, theirs.body = [parse("raise", ours)], [parse(f"{TURN}.strays()", ours), *theirs.body]
            elif isinstance(ours, ast.Return) and isinstance(theirs, ast.Return):
                ours.value = expression(f"{{{RESULT!r}: it}}", ours, it=ours.value or ast.Constant(None))
                theirs.value = expression(f"{TURN}.early(it)", ours, it=theirs.value or ast.Constant(None))
        return Halves(head, [], whole)

    def _can_be_made_again(self, statement: ast.stmt) -> bool:
        assert self._tree is not None
        if isinstance(statement, ast.FunctionDef):
            if statement.decorator_list or statement.args.defaults or any(statement.args.kw_defaults):
                return False
        elif not isinstance(statement, ast.Import | ast.ImportFrom):
            return False
        names = {statement.name} if isinstance(statement, ast.FunctionDef) else syntax.assigned_in(statement)
        return names.isdisjoint(syntax.assigned_in(*(each for each in self._tree.body if each is not statement)))

    def _statement(self, statement: ast.stmt) -> Halves:
        if isinstance(statement, ast.If) and (taken := self._branch_with_steps(statement)) is not None:
            inner = self._block(getattr(statement, taken))
            return Halves(inner.head, inner.tail, [changed(statement, **{taken: inner.whole})])
        if isinstance(statement, ast.If) and not self._varies(statement.test):
            return self._branches(statement)
        if isinstance(statement, ast.With) and not any(self._varies(item.context_expr) for item in statement.items):
            return self._with(statement)
        if isinstance(statement, ast.Try) and not statement.finalbody and any(map(self._varies, statement.body)):
            inner = self._block(statement.body)
            tail, whole = (changed(statement, body=body or [ast.Pass()]) for body in (inner.tail, inner.whole))
            return Halves(inner.head, [tail], [whole])
        is_in_order = not isinstance(statement, ast.AugAssign) or isinstance(statement.target, ast.Name)
        if isinstance(statement, _SIMPLE) and statement.value is not None and is_in_order:
            return self._expression(statement, statement.value)
        return Halves([], [statement], [self._mark(statement), statement])

    def _branches(self, statement: ast.If) -> Halves:
        flag, at = self._new_name(), len(self._cut.skipped)
        body, other = self._block(statement.body), self._block(statement.orelse)
        if not (body.head or other.head or self._calls_something(statement.test)):
            return Halves([], [statement], [self._mark(statement), statement])
        self._cut.skipped.insert(at, statement.test)
        name, test = expression(flag, statement), expression("True if it else False", statement, it=statement.test)
        head, tail = (
            changed(statement, test=name, body=body[half] or [parse("pass", statement)], orelse=other[half])
            for half in (0, 1)
        )
        whole = changed(statement, test=expression(f"({flag} := it)", statement, it=test), body=body.whole)
        whole.orelse = other.whole
        return Halves([parse(f"{flag} = it", statement, it=test), head], [tail], [whole])

    def _with(self, statement: ast.With) -> Halves:
        """One that gives the head a value, such as a file, is skipped. Any other is entered on every read."""
        is_skipped = [item.optional_vars is not None for item in statement.items]
        if any(is_skipped) != all(is_skipped) or not any(map(self._varies, statement.body)):
            return Halves([], [statement], [self._mark(statement), statement])
        self._cut.skipped += [item.context_expr for item in statement.items] * all(is_skipped)
        inner = self._block(statement.body)
        if not any(is_skipped):
            head, tail, whole = ([changed(statement, body=body)] if body else [] for body in inner)
            return Halves(head, tail, whole)
        items = [
            changed(item, context_expr=expression(f"{CUT}.skips(it)", statement, it=item.context_expr))
            for item in statement.items
        ]
        head = changed(statement, items=items, body=[*inner.head, parse(f"{CUT}.load_images(locals())", statement)])
        return Halves([head], inner.tail, [changed(statement, items=items, body=inner.whole)])

    def _mark(self, at: Any) -> ast.stmt:
        return parse(f"{TURN}.after({CUT}, None, locals())", at)  # type: ignore[no-any-return]

    # Expressions

    def _expression(self, statement: ast.stmt, value: ast.expr) -> Halves:
        head: Block = []
        tail: dict[int, Any] = {}  # what takes the place of the user's nodes, by their addresses
        whole: dict[int, Any] = {}
        earlier: list[tuple[ast.expr, bool]] = []
        choices: list[tuple[ast.IfExp, ast.expr]] = []
        inner = self._first(value, earlier, choices, False) if self._varies(value) else None
        costly = [at for at, (node, is_used) in enumerate(earlier) if self._is_costly(node, is_used)]
        end = len(earlier) if inner is not None else max(costly, default=-1) + 1
        kept = [node for at, (node, _) in enumerate(earlier[:end]) if at in costly or self._may_change(node)]
        for node in kept:
            tail[id(node)], whole[id(node)] = self._keep(node, head)
        if inner is not None:
            node, cut_inside = inner
            tail[id(node)], whole[id(node)] = cut_inside(head)
        elif kept:
            whole[id(kept[-1])] = expression(f"{TURN}.after({CUT}, it, locals())", value, it=whole[id(kept[-1])])
        else:
            return Halves([], [statement], [self._mark(statement), statement])
        for choice, branch in reversed(choices):
            tail[id(choice)] = syntax.copied(branch, tail)
        return Halves(head, [syntax.copied(statement, tail)], [syntax.copied(statement, whole)])

    def _first(self, node: ast.expr, earlier: list[Any], choices: list[Any], is_used: bool) -> Any:
        """Collect what is evaluated before the first part that varies. Returns that part if the cut can lie inside
        it, with the function that cuts it."""
        if isinstance(node, ast.IfExp) and (taken := self._branch_with_steps(node)) is not None:
            choices.append((node, getattr(node, taken)))
            return self._first(getattr(node, taken), earlier, choices, is_used)
        if (cut_inside := self._inside(node)) is not None:
            return node, cut_inside
        is_used |= isinstance(node, ast.Call | ast.BinOp)
        for operand in _operands(node):
            if self._resolve(operand) is not MISSING:
                continue
            if self._varies(operand):
                return self._first(operand, earlier, choices, is_used)
            if any(isinstance(each, _NO_VALUES) for each in (operand, *getattr(operand, "elts", ()))):
                return None
            is_a_method = isinstance(operand, ast.Attribute) and operand is getattr(node, "func", None)
            earlier.append((operand.value if is_a_method else operand, is_used))  # type: ignore[attr-defined]
        return None

    def _is_costly(self, node: ast.expr, is_used: bool) -> bool:
        """A lookup that goes straight into the sample, as a label does, stays in the tail and out of the identity."""
        lookups = (each for each in ast.walk(node) if isinstance(each, ast.Subscript))
        looks_up = any(syntax.last_name(each.value) not in ("shape", "size") for each in lookups)
        return not isinstance(node, ast.Lambda) and (self._calls_something(node) or (is_used and looks_up))

    def _may_change(self, node: ast.expr) -> bool:
        """Whether evaluating it at the cut, after what follows it, may give another value."""
        is_a_name = isinstance(node, ast.Name | ast.Lambda)
        return not is_a_name and bool((syntax.names_in(node) & self._locals) - self._arguments)

    def _keep(self, node: ast.expr, head: Block) -> tuple[ast.expr, ast.expr]:
        """The expression in the tail, and in the whole."""
        name = self._new_name()
        self._cut.skipped.append(node)
        head.append(parse(f"{name} = it", node, it=node))
        return expression(name, node), expression(f"({name} := it)", node, it=node)

    # Calls

    def _inside(self, node: ast.expr) -> Any:
        """None unless it calls a dataset, a pipeline or a function that can be cut."""
        if (indexed := self._indexed(node)) is not None:
            dataset, index = indexed
            if self._varies(index) or isinstance(index, _NO_VALUES) or self._is_known(dataset):
                return None
            reader = self._reader(dataset)
            return reader and (lambda head: self._in_a_dataset(node, reader, dataset, index, head))
        if not isinstance(node, ast.Call):
            return None
        varying = [value for value in (*node.args, *(each.value for each in node.keywords)) if self._varies(value)]
        if not varying and (steps := self._steps_of(node.func)) is not None:
            return lambda head: self._in_a_pipeline(node, steps, head)
        return None if any(self._resolve(value) is MISSING for value in varying) else self._callee(node)

    def _in_a_dataset(self, node: ast.expr, reader: Any, dataset: ast.expr, index: ast.expr, head: Block) -> Any:
        part, (key, first_key), name = self._add(reader), self._keep(index, head), self._new_name()
        head.append(parse(f"{name} = {part}.load(d, i)", node, d=dataset, i=key))
        whole = self._entering(node, name, part, [dataset, first_key], [])
        return expression(f"{part}.finish(d, i, {name})", node, d=dataset, i=key), whole

    def _in_a_pipeline(self, call: ast.Call, steps: FixedSteps, head: Block) -> Any:
        part, name = self._add(steps), self._new_name()
        values = [*call.args, *(keyword.value for keyword in call.keywords)]
        self._consumed |= {value.id for value in values if isinstance(value, ast.Name)}
        self._cut.skipped += values
        head.append(parse(f"{name} = it", call, it=changed(call, func=expression(f"{part}.head", call))))
        whole = self._entering(call, name, part, [call.func, *call.args], call.keywords)
        return expression(f"{part}.resume(it, {name})", call, it=call.func), whole

    def _callee(self, call: ast.Call) -> Any:
        callee, args = self._resolve(call.func), list(call.args)
        if isinstance(callee, types.MethodType):
            owner = getattr(call.func, "value", None)
            if owner is not None and is_super(owner):
                owner = expression(self._function.__code__.co_varnames[0], call)
            if owner is None or self._resolve(owner) is not callee.__self__:
                return None
            callee, args = callee.__func__, [owner, *args]
        elif isinstance(call.func, ast.Attribute) and self._has_worked(call):
            return None  # a transform, which may be replaced without the loss of what comes before it
        keywords: dict[Any, ast.expr] = {keyword.arg: keyword.value for keyword in call.keywords}
        if self._depth >= _DEEPEST_CALL or None in keywords or any(isinstance(arg, ast.Starred) for arg in args):
            return None
        try:
            bound = inspect.signature(callee).bind(*args, **keywords).arguments
        except (TypeError, ValueError):
            return None
        references = {name: node for name, node in bound.items() if self._is_a_reference(node)}
        known = {name: self._resolve(node) for name, node in references.items()}
        inner = Cutter(callee, known, self._planner, self._depth + 1).cut()
        if inner is None or not inner.tail_code:
            return None
        return lambda head: self._in_a_function(call, inner, args, list(references.values()), head)

    def _has_worked(self, call: ast.Call) -> bool:
        """Whether anything outside Python's own library has been called before it, and it is held by an object."""
        if isinstance(self._resolve(getattr(call.func, "value", call.func)), types.ModuleType | type):
            return False
        nodes = syntax.own_nodes([*self._cut.skipped, *call.args, *call.keywords])
        callees = (self._resolve(node.func) for node in nodes if isinstance(node, ast.Call))
        return any(each is not MISSING and package_of(each) not in sys.stdlib_module_names for each in callees)

    def _is_a_reference(self, node: Any) -> bool:
        """Whether an argument is a transform or an object of the dataset's, which the tail is given again."""
        value = self._resolve(node) if isinstance(node, ast.expr) else MISSING
        return value is not MISSING and (self._varies(node) or kinds.kind_of(type(value)) is kinds.Kind.OBJECT)

    def _in_a_function(self, call: ast.Call, inner: Cut, args: list[Any], references: list[Any], head: Block) -> Any:
        part, name, nothing = self._add(inner), self._new_name(), expression("None", call)
        self._cut.callees.append((functools.partial(self._resolve, call.func), self._resolve(call.func)))

        def called(method: str, first: list[ast.expr], is_given: Any) -> ast.expr:
            given = [each if is_given(each) else nothing for each in args]
            named = [each if is_given(each.value) else changed(each, value=nothing) for each in call.keywords]
            return changed(call, func=expression(f"{part}.{method}", call), args=first + given, keywords=named)  # type: ignore[no-any-return]

        # The head needs no transform, and naming one would make that part of the identity.
        head.append(parse(f"{name} = it", call, it=called("head", [], lambda node: not self._varies(node))))
        self._cut.skipped += [
            node for node in (*args, *(each.value for each in call.keywords)) if node not in references
        ]
        tail = called("finish", [expression(name, call)], references.__contains__)
        return tail, self._entering(call, name, part, args, call.keywords)

    def _entering(self, at: ast.AST, name: str, part: str, args: list[Any], keywords: list[Any]) -> ast.expr:
        call = expression(f"{TURN}.enter({CUT}, {name!r}, {part}, {STATE}=locals())", at)
        return changed(call, args=call.args + args, keywords=keywords + call.keywords)  # type: ignore[no-any-return]

    def _steps_of(self, node: ast.AST) -> FixedSteps | None:
        pipeline = self._resolve(node)
        if not (self._with_steps and pipelines.fixed_start(pipeline)):
            return None
        steps = self._planner.fixed_steps(pipeline, ast.unparse(node))
        return steps if steps.steps else None

    def _branch_with_steps(self, node: ast.If | ast.IfExp) -> str | None:
        """The branch that `if self.transform:` takes, where that has fixed steps and so cannot be None unnoticed."""
        test, present = node.test, True
        if isinstance(test, ast.Compare) and len(test.ops) == 1 and self._resolve(test.comparators[0]) is None:
            present, test = isinstance(test.ops[0], ast.IsNot | ast.NotEq), test.left
        if self._steps_of(test) is None:
            return None
        branch = node.body if present else node.orelse
        first: Any = branch[0] if isinstance(branch, list) and branch else branch
        if isinstance(first, ast.stmt):
            first = first.value if isinstance(first, _SIMPLE) else None
        inner = self._first(first, [], [], False) if first and self._varies(first) else None
        is_cut_there = inner is not None and ast.dump(getattr(inner[0], "func", inner[0])) == ast.dump(test)
        return ("body" if present else "orelse") if is_cut_there else None

    def _new_name(self) -> str:
        return f"{CUT}{next(self._numbers)}"

    def _add(self, part: Any) -> str:
        self._cut.parts.append(part)
        return f"{CUT}.parts[{len(self._cut.parts) - 1}]"

    # The three functions

    def _assemble(self, lead: Block, halves: Halves) -> Cut:
        cut, tree = self._cut, self._tree
        assert tree is not None
        scopes = [node for node in syntax.own_nodes(tree.body) if isinstance(node, ast.Global | ast.Nonlocal)]
        steady = [statement for statement in lead if not self._varies(statement)]
        cut.skipped[:0], cut.lead_code = steady, lead
        cut.head_code, cut.tail_code = [*steady, *halves.head], [*lead, *halves.tail]
        if not any(isinstance(node, ast.Global | ast.Nonlocal) for node in cut.head_code):
            cut.head_code[:0] = scopes
        cut.tail_code = [*scopes, *_without_scopes(cut.tail_code)]
        cut.whole_code = [*lead, *[parse(f"{TURN}.begin()", tree)] * bool(lead), *halves.whole]
        tail = [*self._declarations, *_without_scopes(halves.tail)]
        given = self._arguments - self._known.keys() if self._depth else set()  # a callee's tail is not given these
        mine = {name for name in syntax.assigned_in(*halves.head) if name in self._locals or name.startswith(CUT)}
        made_again = {getattr(each, "name", None) for each in self._declarations}
        cut.kept = tuple(sorted((mine | given) & syntax.needed_by(tail) - made_again))
        cut.compared = frozenset(_compared_by_identity(tail)).intersection(cut.kept)
        cut.loads_images = _BEFORE_DECODING.isdisjoint(draws.reach_of(cut.tail_as_read, self._known).names)
        fast = fast_calls.rewrite(tail, self._resolve)
        cut.images, cut.pipelines = fast.images, fast.pipelines
        cut.whole_code = fast_calls.on_a_miss(cut.whole_code, fast.pipelines)
        early = parse(f"if {RESULT!r} in {STATE}: return {STATE}[{RESULT!r}]", tree)
        restore = [parse(f"if {name!r} in {STATE}: {name} = {STATE}[{name!r}]", tree) for name in cut.kept]
        cut.resume_code = [*scopes, *_without_scopes(lead), early, *restore, *fast.code]
        return cut


def _operands(node: ast.expr) -> list[ast.expr]:
    """In the order of their evaluation. Nothing where that depends on their values."""
    if isinstance(node, ast.Dict):
        return [each for pair in zip(node.keys, node.values, strict=True) for each in pair] * all(node.keys)  # type: ignore[return-value]
    if isinstance(node, ast.Call):
        named = list(itertools.takewhile(lambda keyword: keyword.arg, node.keywords))
        return [node.func, *node.args, *(keyword.value for keyword in named)]
    in_order = ast.Attribute, ast.Subscript, ast.BinOp, ast.UnaryOp, ast.Tuple, ast.List
    if isinstance(node, in_order) or (isinstance(node, ast.Compare) and len(node.ops) == 1):
        return [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
    return []


def _without_scopes(statements: Block) -> Block:
    """`global` and `nonlocal` must come before the first use of their names."""
    copied = syntax.copied(statements)
    for node in syntax.own_nodes(copied):
        if isinstance(node, ast.Global | ast.Nonlocal):
            node.__class__ = ast.Pass  # type: ignore[assignment]
    return copied


def _compared_by_identity(statements: Block) -> Iterator[str]:
    for node in (node for statement in statements for node in ast.walk(statement)):
        if isinstance(node, ast.Compare) and any(isinstance(op, ast.Is | ast.IsNot) for op in node.ops):
            sides = [node.left, *node.comparators]
            if not any(isinstance(side, ast.Constant) for side in sides):
                yield from (side.id for side in sides if isinstance(side, ast.Name))
