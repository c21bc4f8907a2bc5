"""A plan in words, with the user's own lines and names."""

import ast
import os
import re
import types
from collections.abc import Iterator
from typing import Any, TypeGuard

from epochless._code.source import source_key
from epochless._fast import presets
from epochless._plan import pipelines
from epochless._plan.cut import Cut
from epochless._plan.pipelines import FixedSteps
from epochless._plan.plan import Plan
from epochless._plan.readers import CutReader, KnownReader, Reader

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
    if isinstance(reader, CutReader):
        cached, uncached = (list(_lines(reader.cut, half, plan.choices.sources)) for half in (True, False))
        steps = [part for cut in reader.cut.within() for part in cut.parts if isinstance(part, FixedSteps)]
        return cached, uncached, _why(steps[0] if steps else None)
    if isinstance(reader, KnownReader):
        cached = ["the file's bytes" if reader.encoded else "the sample, without its transforms"]
        count = 0 if reader.steps is None else reader.steps.latest_count
        cached += map(_name_of, reader.steps.steps[:count] if reader.steps else ())
        uncached = ["decoding"] * reader.encoded
        for at, name in enumerate(reader.rule.used):
            if (value := getattr(dataset, name)) is not None:
                rest = (pipelines.steps_inside(presets.opened(value)) or [value])[0 if at else count :]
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
        why = f"only for loads that draw no random numbers: no cut was found before {place}"
        return ["all of __getitem__"], [], why
    return ["all of __getitem__"], [], "at the end, since nothing in it is known to vary"


def _why(steps: FixedSteps | None) -> str:
    if steps is None:
        return "in front of the first statement that may differ from read to read"
    count, inside = steps.latest_count, pipelines.steps_inside(steps.pipeline) or []
    if count == len(inside):
        return "after the last step, since all are fixed"
    if count < len(steps.steps):
        return f"in front of {_name_of(inside[count])}, which would make the sample larger"
    reason = "has been edited" if pipelines.is_fixed(inside[count]) else "may be random"
    return f"in front of {_name_of(inside[count])}, which {reason}"


def _lines(cut: Cut, head: bool, sources: Any) -> Iterator[str]:
    """Each line of the user's that one half runs, with what runs inside the calls that are cut."""
    parts = cut.function.__code__
    text = (sources.get(source_key(cut.function)) or "").splitlines()
    inner = dict.fromkeys(line for part in cut.parts for line in _part_lines(part, head, sources))
    yield from () if head else inner
    shown = {(node.lineno, ast.unparse(node)) for node in cut.skipped if head and _is_worth_showing(node)}
    for node in (node for each in (cut.skipped if head else cut.tail_code) for node in ast.walk(each)):
        is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if isinstance(node, ast.stmt) and not (isinstance(node, ast.Pass) or is_text):
            shown.add((node.lineno, ""))
    for number, part in sorted(shown):
        if 0 <= number - parts.co_firstlineno < len(text):
            line = part or text[number - parts.co_firstlineno].strip()
            yield f"{os.path.basename(parts.co_filename)}:{number}  {line[:_WIDEST]}"
    yield from inner if head else ()


def _is_worth_showing(node: ast.AST) -> TypeGuard[ast.expr]:
    return isinstance(node, ast.expr) and not isinstance(node, ast.Name | ast.Constant)


def _part_lines(part: Any, head: bool, sources: Any) -> Iterator[str]:
    if isinstance(part, Cut | CutReader):
        yield from _lines(part if isinstance(part, Cut) else part.cut, head, sources)
    elif isinstance(part, FixedSteps):
        count, inside = part.latest_count, pipelines.steps_inside(part.pipeline) or []
        if steps := inside[:count] if head else inside[count:]:
            yield f"{part.name}: {', '.join(map(_name_of, steps))}"
    else:
        yield "the inner dataset's " + ("loading" if head else "transforms")


def _name_of(step: Any) -> str:
    return re.sub(r".*<locals>\.", "", getattr(step, "__qualname__", None) or type(step).__name__)
