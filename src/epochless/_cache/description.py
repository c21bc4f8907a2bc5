"""A source's plain settings in words, from which `epochless ls` shows how sources of one name differ."""

import os
import re
from typing import Any

import xxhash

from epochless._cache.options import Options
from epochless._plan.plan import Plan
from epochless._watch import kinds
from epochless._watch.bindings import NEAREST
from epochless._watch.paths import Path, name_to_exclude
from epochless._watch.walk import Graph

_PRIVATE = re.compile(r"://|key|token|secret|passw|auth|credential", re.IGNORECASE)  # in a name or in its text
_LONGEST = 60  # characters of a value


def settings(graph: Graph, plan: Plan, options: Options, length: int) -> list[str]:
    """Lines of the form `name=value`. No data is read."""
    found = {"version": options.version, "encoded": options.encoded, "allow_random": options.allow_random}
    by_file = plan.folders is not None and options.storage.keeps_files  # then no attribute is part of the identity
    found |= {} if by_file else {"len": length}
    found |= {each.path.shown(): each.watched for each in graph.variables.values()}
    for steps in plan.steps:
        for step in steps.steps:
            found |= {f"{type(step).__name__}.{name}": item for name, item in kinds.attributes(step).items()}
    for node in () if by_file else graph.objects[1:NEAREST]:
        for name, item in (node.attributes or {}).items():
            found.setdefault(name_to_exclude(Path(node.path, name)), item)
    public = {name: item for name, item in found.items() if name.rpartition(".")[2][:1] != "_"}
    return [f"{name}={text}" for name, item in public.items() if (text := _shown(name, item)) is not None]


def _shown(name: str, value: Any) -> str | None:
    if isinstance(value, str | os.PathLike):
        text = repr(str(value))
        if _PRIVATE.search(name + text):
            return "#" + xxhash.xxh3_64_hexdigest(text.encode())[:4]
        return text if len(text) <= _LONGEST else "..." + text[-_LONGEST:]
    if type(value) in (list, tuple) and len(value) <= 4 and all(type(item) in (int, float) for item in value):
        return repr(value)
    return repr(value) if type(value) in (int, float, bool, type(None)) else None
