"""Watching a process's first few loads, to learn what the source does to itself while it loads.

It may rebind attributes, or write to shared memory, as a counter does. That is flagged for the owner, which must not
take it for an edit.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from epochless._store.shm.segment import Segment
from epochless._watch import buffers
from epochless._watch.bindings import Bindings
from epochless._watch.buffers import Place
from epochless._watch.kinds import Kind
from epochless._watch.paths import Path
from epochless._watch.walk import Graph

STARTED, FINISHED = "probe started", "probe finished"

_LARGEST_COUNTER = 2**26  # bytes of shared memory that are worth hashing around a load


def self_written(path: Path) -> str:
    return f"the source writes {path}"


def self_rebound(path: Path) -> str:
    return f"the source rebinds {path}"


@contextlib.contextmanager
def watching(graph: Graph, segment: Segment) -> Iterator[None]:
    bindings, code, contents = Bindings(graph), graph.code, _shared_contents(graph)
    segment.set_flag(STARTED)
    try:
        yield
    finally:  # the user may have made an edit at this very moment, so the source's code must agree
        for path, content in _shared_contents(graph).items():
            if content != contents.get(path) and not code.writes.filled.isdisjoint(path.names()):
                segment.set_flag(self_written(path))
        for node, name, _ in bindings.accept()[0]:
            if name in code.writes.assigned | code.writes.perhaps_assigned or name in code.library_stores():
                segment.set_flag(self_rebound(Path(node.path, name)))
        segment.set_flag(FINISHED)


def _shared_contents(graph: Graph) -> dict[Path, Any]:
    locator, contents = buffers.Locator(), {}
    for node in graph.nodes.values():
        if node.kind is Kind.ARRAY:
            array = buffers.as_array(node.value)
            if locator.locate(array).place is Place.SHARED and array.nbytes <= _LARGEST_COUNTER:
                contents[node.path] = buffers.content_hash(array)
        elif hasattr(type(node.value), "_epochless_contents_"):
            contents[node.path] = node.value._epochless_contents_()
    return contents
