"""What two loads of a source must not share: a position in a file, or a place for work in hand."""

import collections
import inspect
import io
import sys
import threading
from collections.abc import Iterator
from typing import Any

from epochless import _libraries as libraries
from epochless._code.authors import package_of
from epochless._verify.holdings import Holdings
from epochless._watch import buffers, kinds
from epochless._watch.buffers import Place
from epochless._watch.kinds import Kind
from epochless._watch.paths import ROOT, Path, Roots
from epochless._watch.traits import StandIn, traits_of
from epochless._watch.walk import MOST_WALKED, Node

_LARGEST_BUFFER = 2**26  # bytes
_MADE_FOR_THREADS = (
    *("_thread", "_weakrefset", "concurrent", "epochless", "logging", "multiprocessing", "queue", "threading"),
    *("tqdm", "weakref"),
)
_WITHOUT_STATE = "builtins", "functools", "operator", "_struct"


def hazard(holdings: Holdings) -> str | None:
    """In words, or None if none is seen."""
    nodes = holdings.nodes()
    shareable = {node.path for node in nodes if type(node.value) is not Roots and _is_shareable(node.value)}
    for node in nodes:
        if kinds.is_handle(node.value) and shareable.isdisjoint(_lineage(node.path)):
            return f"its loads would share one {type(node.value).__name__}"
    made_lazily = {name for name, value in holdings.assigned if _is_shareable(value)}  # the class may still have None
    for name, value in holdings.assigned:
        if not _is_shareable(value) and not (value is None and name in made_lazily):
            return f"its loads assign `{name}` and read it again"
    return None


def guarded(holdings: Holdings) -> dict[int, Any]:
    """By address, the objects that hide their state and are not known to be safe, and all that leads to one."""
    nodes, holders = holdings.nodes(), collections.defaultdict[int, list[Node]](list)
    shareable = {node.path for node in nodes if type(node.value) is not Roots and _is_shareable(node.value)}
    waiting = [node for node in nodes if _hides_its_state(node) and shareable.isdisjoint(_lineage(node.path))]
    for node in nodes if waiting else ():
        for child in *node.items, *(node.attributes or {}).values():
            holders[id(child)].append(node)
    found = {}
    while waiting:
        if id((node := waiting.pop()).value) not in found:
            found[id(node.value)] = node.value
            waiting += holders[id(node.value)]
    return found


def _hides_its_state(node: Node) -> bool:
    cls = type(node.value)
    if node.kind is not Kind.OPAQUE:
        return traits_of(cls).is_client
    owner = getattr(node.value, "__self__", None) if inspect.isbuiltin(node.value) else None
    if owner is not None and not inspect.ismodule(owner):  # such as `matcher.match`
        return kinds.kind_of(type(owner)) is Kind.OPAQUE
    return package_of(cls) not in _WITHOUT_STATE and not (callable(node.value) and hasattr(node.value, "__name__"))


def buffer_hashes(holdings: Holdings) -> dict[str, bytes]:
    """To be compared after a load, which may read into one of them."""
    locator, found = buffers.Locator(), {}
    for node in filter(_is_a_buffer, holdings.nodes()):
        array = buffers.as_array(node.value)
        if buffers.size_of(array) <= _LARGEST_BUFFER and locator.locate(array).place is Place.PRIVATE:
            found[node.path.shown()] = buffers.content_hash(array)
    return found


def entries(holdings: Holdings) -> list[tuple[Path, Any, dict[Any, Any]]]:
    """Each small dict and list, with what it holds now. Of a shareable handle, only those that the user's code fills,
    as it does `session.headers`."""
    nodes, filled = holdings.nodes(), holdings.filled_names()
    shareable = {node.path for node in nodes if type(node.value) is not Roots and _is_shareable(node.value)}
    found = [(Path(ROOT, name), value) for name, value in holdings.named_values()]
    found += [
        (node.path, node.value)
        for node in nodes
        if not filled.isdisjoint(node.path.names(2)) or (not node.inner and shareable.isdisjoint(_lineage(node.path)))
    ]
    found += [(path, getattr(value, "_store", None)) for path, value in found if package_of(type(value)) == "requests"]
    return [(path, value, held) for path, value in found if (held := _entries_of(value))]


def overwritten(before: list[tuple[Path, Any, dict[Any, Any]]]) -> list[str]:
    """The containers in which an entry has been replaced. Adding one, or filling a place that was None, is no harm."""
    return [
        path.attribute().shown()
        for path, container, held in before
        for key, now in _entries_of(container).items()
        if (old := held.get(key)) is not None and old is not now and not _is_the_same_value(old, now)
    ]


def _entries_of(value: Any) -> dict[Any, Any]:
    if issubclass(type(value), dict) and dict.__len__(value) <= MOST_WALKED:
        return dict(dict.items(value))
    if issubclass(type(value), list) and list.__len__(value) <= MOST_WALKED:
        return dict(enumerate(list.__iter__(value)))
    return {}


def _is_the_same_value(old: Any, now: Any) -> bool:
    return type(old) is type(now) and type(old) in kinds.BASIC and bool(old == now)


def _is_a_buffer(node: Node) -> bool:
    is_of_objects = getattr(getattr(node.value, "dtype", None), "hasobject", False) if node.kind is Kind.ARRAY else True
    return type(node.value) is bytearray or not is_of_objects


def _is_shareable(value: Any) -> bool:
    cls = type(value)
    if cls is StandIn:
        return False
    if issubclass(cls, io.IOBase):
        return value.closed or not value.readable()
    return not hasattr(cls, "__next__") and _is_known_to_be_safe(cls)


@kinds.per_class
def _is_known_to_be_safe(cls: type) -> bool:
    """By its exact class, or by the module that makes it. A subclass may add any state."""
    if package_of(cls) in _MADE_FOR_THREADS or issubclass(cls, threading.local):
        return True
    for library in libraries.ALL.values():
        for name in library.shareable if library.package in sys.modules else ():
            module, _, member = f"{library.package}.{name}".rpartition(".")
            if cls.__module__ == module if member == "*" else vars(sys.modules.get(module, sys)).get(member) is cls:
                return True
    return False


def _lineage(path: Path | None) -> Iterator[Path]:
    while path is not None:
        yield path
        path = path.parent
