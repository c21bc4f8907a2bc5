"""A plan in words, with the user's own lines and names."""

import ast
import copy
import os
import re
import types
from collections.abc import Iterator
from typing import Any

from epochless._code.syntax import RUNTIME, source_key
from epochless._plan import pipelines
from epochless._plan.pipelines import FixedSteps
from epochless._plan.plan import Plan
from epochless._plan.readers import KnownReader, Reader, SplitReader
from epochless._plan.runtime import Split

_MOST_DATASETS = 4
_WIDEST = 100


def stages(plan: Plan, source: Any, after: Any) -> list[str]:
    described: dict[tuple[str, ...], None] = {}
    for reader, dataset in plan.reader.leaves(source):
        cached, uncached, why = _stages_of(plan, reader, dataset)
        uncached += [] if after is None else [f"after={_name_of(after)}"]
        once = "  loaded once:" if reader.is_split or plan.first_draw is None else "  loaded once, unless it draws:"
        lines = [type(dataset).__name__, once, *(f"    {line}" for line in cached), f"  [cache] {why}"]
        described[(*lines, *(["  on every read:", *(f"    {line}" for line in uncached)] if uncached else []))] = None
    return [line for lines in list(described)[:_MOST_DATASETS] for line in lines]


def place_of(function: types.FunctionType, node: ast.AST | None = None) -> str:
    parts = function.__code__
    return f"{os.path.basename(parts.co_filename)}:{getattr(node, 'lineno', parts.co_firstlineno)}"


def first_line(node: ast.AST) -> str:
    return ast.unparse(node).partition("\n")[0][:_WIDEST]


def _stages_of(plan: Plan, reader: Reader, dataset: Any) -> tuple[list[str], list[str], str]:
    if isinstance(reader, SplitReader):
        cached, uncached = (list(_lines(reader.split, half, plan.sources)) for half in (True, False))
        steps = [part for split in reader.split.within() for part in split.parts if isinstance(part, FixedSteps)]
        return cached, uncached, _why(steps[0] if steps else None)
    if isinstance(reader, KnownReader):
        cached = ["the file's bytes" if reader.encoded else "the sample, without its transforms"]
        count = 0 if reader.steps is None else reader.steps.latest_count
        cached += map(_name_of, reader.steps.steps[:count] if reader.steps else ())
        uncached = ["decoding"] * reader.encoded
        for at, name in enumerate(reader.rule.used):
            if (value := getattr(dataset, name)) is not None:
                rest = (pipelines.steps_inside(value) or [value])[0 if at else count :]
                shown = (
                    "set_transform's function" if type(value) is dict else f"{name}: {', '.join(map(_name_of, rest))}"
                )
                uncached += [shown] * bool(rest)
        return (
            cached,
            uncached,
            _why(reader.steps) if reader.steps else "in front of the transforms",
        )
    if plan.first_draw is not None:
        function, node = plan.first_draw
        place = f"{place_of(function, node)}, {first_line(node)}"
        why = f"only for loads that draw no random numbers: no split was found before {place}"
        return ["all of __getitem__"], [], why
    return ["all of __getitem__"], [], "at the end: nothing in it is known to be random, and each load is checked"


def _why(steps: FixedSteps | None) -> str:
    if steps is None:
        return "in front of the first statement that may draw random numbers"
    count, inside = steps.latest_count, pipelines.steps_inside(steps.pipeline) or []
    if count == len(inside):
        return "after the last step, since all are fixed"
    if count < len(steps.steps):
        return f"in front of {_name_of(inside[count])}, which would make the sample larger"
    reason = "has been edited" if pipelines.is_fixed(inside[count]) else "may be random"
    return f"in front of {_name_of(inside[count])}, which {reason}"


def _lines(split: Split, head: bool, sources: Any) -> Iterator[str]:
    """Each line of the user's that one half runs, with what runs inside the calls that are cut."""
    parts = split.function.__code__
    text = (sources.get(source_key(split.function)) or "").splitlines()
    block = split.head_code if head else split.tail_code
    inner = dict.fromkeys(line for part in split.parts for line in _part_lines(part, head, sources))
    yield from () if head else inner
    shown = set()
    for node in (node for statement in block for node in ast.walk(statement) if isinstance(node, ast.stmt)):
        if not isinstance(node, ast.Pass | ast.Raise) and not (
            isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        ):
            shown.add((node.lineno, _hoisted(node) if head else None))
    for number, hoisted in sorted(shown, key=lambda each: (each[0], each[1] or "")):
        if hoisted != "" and 0 <= number - parts.co_firstlineno < len(text):
            line = hoisted or text[number - parts.co_firstlineno].strip()
            yield f"{os.path.basename(parts.co_filename)}:{number}  {line[:_WIDEST]}"
    yield from inner if head else ()


class _Unwrap(ast.NodeTransformer):
    """Takes off the calls that a head has put around the user's expressions."""

    def visit_Call(self, node: ast.Call) -> Any:
        self.generic_visit(node)
        is_ours = ast.unparse(node.func) in (
            f"{RUNTIME}.{name}" for name in ("required", "answered", "path", "strictly")
        )
        return node.args[0] if is_ours else node


def _hoisted(node: ast.stmt) -> str | None:
    """The user's expression in a statement that the split has made. None for a statement of the user's."""
    node = _Unwrap().visit(copy.deepcopy(node))
    line = ast.unparse(node).partition("\n")[0]
    if RUNTIME not in line:
        return None
    value = getattr(node, "value", None)
    if isinstance(value, ast.Call) and ast.unparse(value.func).endswith(".run"):
        values = [*value.args, *(keyword.value for keyword in value.keywords)]
        return ", ".join(ast.unparse(each) for each in values if not isinstance(each, ast.Name))
    text = "" if value is None or isinstance(value, ast.IfExp | ast.Name) else ast.unparse(value)
    return "" if RUNTIME in text else text


def _part_lines(part: Any, head: bool, sources: Any) -> Iterator[str]:
    if isinstance(part, Split | SplitReader):
        yield from _lines(part if isinstance(part, Split) else part.split, head, sources)
    elif isinstance(part, FixedSteps):
        count, inside = part.latest_count, pipelines.steps_inside(part.pipeline) or []
        if steps := inside[:count] if head else inside[count:]:
            yield f"{part.name}: {', '.join(map(_name_of, steps))}"
    else:
        yield "the inner dataset's " + ("loading" if head else "transforms")


def _name_of(step: Any) -> str:
    return re.sub(r".*<locals>\.", "", getattr(step, "__qualname__", None) or type(step).__name__)
