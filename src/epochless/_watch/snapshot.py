"""A graph together with the state of its leaves, as one kind of comparison sees them."""

import collections
import enum
import pickle
import time
import weakref
from multiprocessing.managers import BaseProxy
from typing import Any

import numpy as np
import torch
import xxhash

from epochless._codec import arrays
from epochless._system.signals import ignoring_failure
from epochless._system.torch_compat import BaseIterator
from epochless._transfer.pickler import travels_by_handle
from epochless._watch import buffers
from epochless._watch.buffers import Location, Place
from epochless._watch.kinds import Kind
from epochless._watch.loading_code import ComputedGlobals
from epochless._watch.paths import Path
from epochless._watch.readings import Scan
from epochless._watch.walk import Graph, Node


class Viewer(enum.Enum):
    """Whom a snapshot is for. They differ in what other processes' writes mean to them."""

    FORKED = enum.auto()  # a worker that shares all shared memory with us
    SPAWNED = enum.auto()  # a worker that has copies, of all but torch's and multiprocessing's shared memory
    CACHE = enum.auto()  # samples depend on the contents of shared memory, and not on a generator's state


def why_unreadable(node: Node) -> str:
    """The rest of a sentence that starts with where it is."""
    if type(node.value) is ComputedGlobals:
        return "is called by the loading code, so there is no telling which globals that reads"
    return f"holds a {type(node.value).__name__} whose state cannot be read"


class Snapshot:
    """Completes a graph with its arrays' contents and its handles' names. It keeps all that it mentions alive."""

    def __init__(self, graph: Graph, scan: Scan, viewer: Viewer, started: float | None = None) -> None:
        """`started` is when the walk began."""
        begun = time.perf_counter()
        self.graph, self.viewer = graph, viewer
        self.unreadable: list[Node] = []  # whether these have changed cannot be told
        self.shared: list[Node] = []  # other processes can write to these, which only a cache is told of
        self._hashed: list[Node] = []
        for node in graph.nodes.values():
            if node.kind is not Kind.OBJECT:
                self._complete(node, scan)
        scan.hash_together(buffers.as_array(node.value) for node in self._hashed)
        for node in self._hashed:
            content = scan.content(buffers.as_array(node.value))
            node.form = node.form, content
            if content is None:
                self.unreadable.append(node)
        self._hashing = time.perf_counter() - begun
        self.seconds = time.perf_counter() - (started or begun)
        self.work = len(graph.nodes) + sum(
            len(node.attributes or node.items) + (node.reading.work if node.reading else 0)
            for node in graph.nodes.values()
        )

    def costliest(self) -> Path:
        """The attribute that took the longest."""
        nodes = self.graph.nodes.values()
        reading = sum(node.reading.seconds for node in nodes if node.reading)
        per_node = max(0.0, self.seconds - reading - self._hashing) / len(nodes)
        sizes = {node: buffers.size_of(buffers.as_array(node.value)) for node in self._hashed}
        per_byte = self._hashing / max(1, sum(sizes.values()))
        costs: collections.Counter[Any] = collections.Counter()
        crowds: dict[Path, Path] = {}  # what is inside a container counts for the attribute that holds that
        for node in nodes:
            path, parent = node.path, node.path.parent
            above = None if parent is None else crowds.get(parent)
            if above is not None or isinstance(path.step, int):
                crowds[path] = above or path.attribute()
            seconds = per_node + per_byte * sizes.get(node, 0) + (node.reading.seconds if node.reading else 0)
            costs[crowds.get(path, path)] += seconds  # type: ignore[assignment]
        return costs.most_common(1)[0][0]  # type: ignore[no-any-return]

    def _complete(self, node: Node, scan: Scan) -> None:
        value, for_cache = node.value, self.viewer is Viewer.CACHE
        if node.kind is Kind.ARRAY:
            self._array(node, scan.locator.locate(buffers.as_array(value)))
        elif node.kind is Kind.HANDLE:
            node.form = value._epochless_handle_()
            if for_cache and hasattr(type(value), "_epochless_contents_"):
                node.form = node.form, value._epochless_contents_()
                self.shared.append(node)
        elif (node.kind is Kind.GENERATOR and for_cache) or issubclass(type(value), BaseIterator):
            node.form = None
        elif for_cache and issubclass(type(value), BaseProxy):
            self._proxy(node)
        elif for_cache and hasattr(type(value), "total_changes"):  # a database, which may have no file
            with ignoring_failure():
                node.form = node.form, value.total_changes
        elif type(value) in (*weakref.ProxyTypes, ComputedGlobals):
            self.unreadable += [node] * (not node.inner)
        if node.reading is not None and node.reading.unreadable and not node.inner:
            self.unreadable.append(node)

    def _proxy(self, node: Node) -> None:
        """What a Manager holds for the source, unless loading fills it."""
        if node.inner or node.path.attribute().step in self.graph.code.writes.filled:
            return
        with ignoring_failure():
            node.form = xxhash.xxh3_128_digest(pickle.dumps(node.value._getvalue()))
            self.shared.append(node)
            return
        self.unreadable.append(node)

    def _array(self, node: Node, location: Location) -> None:
        array, place = buffers.as_array(node.value), location.place
        copied = self.viewer is Viewer.SPAWNED and not travels_by_handle(node.value)
        if place is Place.FILE and not (copied and location.writable):
            node.form = node.form, buffers.file_print(array, location)
        elif place is Place.SHARED and self.viewer is not Viewer.CACHE and not copied:
            node.form = node.form, arrays.address_of(array), buffers.strides(array)
        elif not (isinstance(array, np.ndarray) and array.dtype.hasobject):
            node.form = node.form, array.device if isinstance(array, torch.Tensor) else None
            self._hashed.append(node)
            if place is Place.SHARED:
                self.shared.append(node)
