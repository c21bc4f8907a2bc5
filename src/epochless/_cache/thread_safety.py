"""What two loads of a source must not share: a position in a file, or a place for work in hand."""

import io
from collections.abc import Iterator
from typing import Any

from epochless._cache.holdings import Holdings
from epochless._watch import buffers, kinds, libraries
from epochless._watch.buffers import Place
from epochless._watch.kinds import Kind
from epochless._watch.paths import Path, Roots
from epochless._watch.walk import Node

# Packages whose handles are made for use by several threads, beside the clients that `libraries` knows.
_SHAREABLE = frozenset(
    """_thread _weakrefset boto3 concurrent epochless fsspec google h5py lmdb logging multiprocessing queue requests
    threading tqdm urllib weakref zipfile""".split()  # noqa: SIM905
)
_LARGEST_BUFFER = 2**26  # bytes


def hazard(holdings: Holdings) -> str | None:
    """In words, or None if none is seen."""
    nodes = holdings.nodes()
    shareable = {node.path for node in nodes if type(node.value) is not Roots and _is_shareable(node.value)}
    for node in nodes:
        if kinds.is_handle(node.value) and shareable.isdisjoint(_lineage(node.path)):
            return f"its loads would share one {type(node.value).__name__}"
    for name, value in holdings.assigned:
        if not _is_shareable(value):
            return f"its loads assign `{name}` and read it again"
    return None


def buffer_hashes(holdings: Holdings) -> dict[str, bytes]:
    """To be compared after a load, which may read into one of them."""
    locator, found = buffers.Locator(), {}
    for node in filter(_is_a_buffer, holdings.nodes()):
        array = buffers.as_array(node.value)
        if buffers.size_of(array) <= _LARGEST_BUFFER and locator.locate(array).place is Place.PRIVATE:
            found[node.path.shown()] = buffers.content_hash(array)
    return found


def _is_a_buffer(node: Node) -> bool:
    is_of_objects = getattr(getattr(node.value, "dtype", None), "hasobject", False) if node.kind is Kind.ARRAY else True
    return type(node.value) is bytearray or not is_of_objects


def _is_shareable(value: Any) -> bool:
    cls = type(value)
    if issubclass(cls, io.IOBase):
        return value.closed or not value.readable()
    is_known = not _SHAREABLE.isdisjoint(map(kinds.package_of, cls.__mro__))
    return (is_known and not hasattr(cls, "__next__")) or libraries.traits_of(cls).is_client


def _lineage(path: Path | None) -> Iterator[Path]:
    while path is not None:
        yield path
        path = path.parent
