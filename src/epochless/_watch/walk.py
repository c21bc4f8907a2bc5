"""The one traversal: from the roots through attributes, containers and closures, and on to what their code reads.

It is iterative, and reaches each value once. It goes in rounds:

1. Attributes and short containers, breadth first. A worker finds what is reached here by the same path, so these
   nodes are *addressable*.
2. Objects that a bound method or a closure refers to: only the attributes that its code reads.
3. The parts of bulk data, and the variables that loading code reads.
"""

import collections
import itertools
import math
import types
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from epochless._code import code
from epochless._code.authors import is_users
from epochless._system import rng
from epochless._transfer.pickler import has_name
from epochless._watch import kinds
from epochless._watch.hooks import Cache
from epochless._watch.kinds import BASIC, Kind
from epochless._watch.loading_code import LoadingCode
from epochless._watch.paths import EVERYTHING, ROOT, AttributeFilter, Path, Roots, Step
from epochless._watch.readings import Reading, Scan
from epochless._watch.traits import traits_of
from epochless._watch.variables import Anchor, Filled, Variable, VariableKey

# A container with more items is bulk data: it is compared and replaced whole, and the objects in it are not
# followed one by one. One with fewer than _FEW is not worth a survey.
MOST_WALKED = 4096
_FEW = 16
_SAMPLED = 3


@dataclass(slots=True, eq=False)
class Node:
    """A value that was reached, as it was then. Two nodes are equal if their forms and their children are."""

    value: Any
    kind: Kind
    path: Path
    addressable: bool
    inner: bool  # behind a private attribute of a library's object
    form: Any = None
    items: Sequence[Any] = ()  # its children by position
    attributes: dict[str, Any] | None = None  # an object's children by name
    held: Any = None  # all of an object's attributes, or a container's items, whether they count or not
    reading: Reading | None = None
    by_name: bool = False  # code that reaches a worker by its name, without what it holds


class Graph:
    """What the roots hold and read. Without a `scan` it has only the structure, and nothing inside bulk data."""

    def __init__(
        self,
        roots: Roots,
        keep: AttributeFilter = EVERYTHING,
        scan: Scan | None = None,
        earlier: "Graph | None" = None,
        *,
        for_cache: bool = False,
        follows_code: bool = True,
        filled: Iterable[Filled] = (),
        limit: int | None = None,
    ) -> None:
        """`earlier` saves work. `filled` are containers that loading is known to fill. `limit` bounds the objects."""
        self.roots, self.for_cache = roots, for_cache
        self.nodes: dict[int, Node] = {}
        self.objects: list[Node] = []
        self.variables: dict[VariableKey, Variable] = {}
        self.anchors: dict[int, Node] = {}  # objects of which only some variables count
        self.functions: list[Node] = []  # those whose closures and defaults count
        self.caches: list[Cache] = []
        self.code = LoadingCode(keep.heads)
        self.adapted = False  # something was left out that an identity of format 1 includes
        for container in filled:
            self.code.mark_filled(container)
        for function in keep.heads:  # one that only a head calls is named nowhere
            self.code.add_function(function, sure=True)
        _Walk(self, keep, scan, {} if earlier is None else earlier.nodes, follows_code, limit).run()

    def generators(self) -> dict[str, Any]:
        """The random generators by their paths, without the global ones under a variable's name."""
        found: dict[str, Any] = {}
        for node in self.leaves(Kind.GENERATOR):
            if node.addressable or not rng.is_global(node.value):
                name = str(node.path)
                while name in found:  # globals of two modules may have one name
                    name += "'"
                found[name] = node.value
        return found

    def leaves(self, kind: Kind) -> Iterator[Node]:
        return (node for node in self.nodes.values() if node.kind is kind)


class _Walk:
    """Fills a graph. It is dropped afterwards, since its filter may refer to the graph's owner."""

    def __init__(
        self,
        graph: Graph,
        keep: AttributeFilter,
        scan: Scan | None,
        earlier: dict[int, Node],
        follows_code: bool,
        limit: int | None,
    ) -> None:
        self._graph, self._keep, self._earlier, self._follows_code = graph, keep, earlier, follows_code
        self._scan, self._reads_data, self._limit = scan or Scan(), scan is not None, limit
        self._code = graph.code
        self._addressable = True
        self._queue: collections.deque[Node] = collections.deque()  # objects whose attributes are still to come
        self._anchored: collections.deque[tuple[Node, types.FunctionType, str | None]] = collections.deque()
        self._parts: collections.deque[tuple[Any, Path, bool]] = collections.deque()
        self._variables: collections.deque[Variable] = collections.deque()

    def run(self) -> None:
        self._reach(self._graph.roots, ROOT, False)
        while self._step():
            pass
        graph = self._graph
        for node in self._graph.functions:  # what loading writes is known only now
            self._replace_filled(node)
        for variable in graph.variables.values():
            self._choose(variable)
        graph.anchors = {key: node for key, node in graph.anchors.items() if key not in graph.nodes}
        graph.variables = {
            key: variable
            for key, variable in graph.variables.items()
            if variable.kind is not Anchor.OBJECT or id(variable.anchor) in graph.anchors
        }
        graph.nodes.update(graph.anchors)
        graph.adapted |= bool(graph.anchors)

    def _step(self) -> bool:
        found = self._code.found
        if self._queue:
            self._open(self._queue.popleft())
        elif self._anchored:
            anchor, function, name = self._anchored.popleft()
            if id(anchor.value) not in self._graph.nodes:
                self._code.add_anchor(anchor.value, anchor.path, function, name)
        elif found:
            self._sort(found.popleft())
        elif self._follows_code and self._code.settle():
            pass
        elif self._parts:
            self._addressable = False
            self._reach(*self._parts.popleft())
        elif self._variables:
            self._addressable = False
            self._choose(self._variables.popleft())
        else:
            return False
        return self._limit is None or len(self._graph.objects) - len(self._queue) < self._limit

    def _sort(self, variable: Variable) -> None:
        """Code goes first, so that what it writes is known before any data is read."""
        if not variable.steps:  # the code hands the object on, so all of it may be read
            anchor = self._graph.anchors[id(variable.anchor)]
            if anchor.addressable or not self._addressable:
                self._reach(anchor.value, anchor.path, False)
            else:
                self._parts.append((anchor.value, anchor.path, False))
        elif (variable.kind is Anchor.CODE and callable(variable.value)) or self._keep.watches(
            variable.path, variable.value
        ):
            self._graph.variables[variable.key] = variable
            (self._variables.appendleft if callable(variable.value) else self._variables.append)(variable)

    def _choose(self, variable: Variable) -> None:
        watched = self._code.as_watched(variable.holders[-1], variable.steps[-1], variable.value)
        watched = self._keep.variable(variable.path, watched)
        if variable.watched is None or type(watched) is not type(variable.watched):
            variable.watched = watched
            self._reach(watched, variable.path, False)

    def _reach(self, value: Any, path: Path, inner: bool) -> None:
        """A value and the containers in it, depth first. Objects wait their turn."""
        nodes, stack = self._graph.nodes, [(value, path)]
        while stack:
            value, path = stack.pop()
            kind = kinds.kind_of(type(value))
            if kind is Kind.ATOM or id(value) in nodes:
                continue
            if self._keep.sees_through_caches and hasattr(type(value), "_epochless_around_"):
                self._graph.caches.append(value)
                nodes[id(value)], held = Node(value, Kind.ATOM, path, False, inner), kinds.attributes(value)
                stack += (held.get("after"), Path(path, "after")), (held.get("dataset"), path)
                continue
            node = nodes[id(value)] = Node(value, kind, path, self._addressable, inner)
            if kind is Kind.OBJECT and not callable(value):
                self._add_object(node)
            elif items := self._enter(node):
                stack += [
                    (items[at], Path(path, at)) for at in reversed(range(len(items))) if type(items[at]) not in BASIC
                ]

    def _add_object(self, node: Node) -> None:
        cls = type(node.value)
        if traits_of(cls).is_client:
            node.kind, node.form = Kind.RESOURCE, id(node.value)
            return
        node.form, node.attributes = cls, {}
        self._graph.objects.append(node)
        self._queue.append(node)

    def _open(self, node: Node) -> None:
        value, cls, path = node.value, type(node.value), node.path
        traits = traits_of(cls)
        node.held = found = self._scan.attributes(value)
        found = self._keep.attributes(value, path, traits.visible(found))
        if not node.addressable and self._follows_code:
            plain, found = found, {name: self._code.as_watched(value, name, item) for name, item in found.items()}
            self._graph.adapted |= bool(kinds.differing(plain, found))
        node.attributes = found
        self._graph.adapted |= traits.adapted
        if hasattr(cls, "_epochless_advance_"):
            self._graph.caches.append(value)
        if self._follows_code:
            self._code.add_class(cls)
        for name, item in found.items():
            if type(item) not in BASIC:
                self._reach(item, Path(path, name), node.inner or (not traits.users and str(name)[:1] == "_"))

    def _enter(self, node: Node) -> Sequence[Any]:
        """Fill in a node, and return those of its children that come next."""
        value, kind = node.value, node.kind
        if isinstance(value, types.FunctionType):
            return self._function(node)
        if kind in (Kind.OBJECT, Kind.OPAQUE) and _is_decorator(value):
            node.kind, node.form, node.by_name = Kind.COMPOSITE, type(value), True
            node.items = (kinds.instance_dict(value)["__wrapped__"],)
            self._defer(node)
        elif kind is Kind.OBJECT:
            self._add_object(node)
        elif kind is Kind.COMPOSITE:
            return self._composite(node)
        elif kind in (Kind.ARRAY, Kind.OPAQUE) or type(value) is weakref.ref:
            self._read(node)
        elif kind is Kind.HANDLE:
            self._handle(node)
        else:
            node.form = id(value)
            if self._follows_code and kind is Kind.CODE and not isinstance(value, types.CodeType):
                self._code.add_held(value)
        return ()

    def _composite(self, node: Node) -> Sequence[Any]:
        value = node.value
        node.form = type(value)
        if self._follows_code:
            self._code.add_class(type(value))
        if not self._reads_data and ((kinds.mutable_base(value) and _is_long(value)) or _holds_many_records(value)):
            return ()
        items = self._scan.children(value)
        if self._limit is not None and len(items) > self._limit:
            return ()
        node.held = items if len(items) <= MOST_WALKED else None
        if (
            isinstance(value, set | frozenset) or _holds_many_records(value) or _is_bulk(items)
        ):  # no position in a set holds in another process
            self._read(node)
            return ()
        node.items = items
        if isinstance(value, types.MethodType) and self._is_anchor(value.__self__, value.__func__):
            self._anchor(value.__self__, Path(node.path, 0), value.__func__, None, self._addressable)
            return None, value.__func__
        return items

    def _function(self, node: Node) -> Sequence[Any]:
        function = node.value
        node.by_name = has_name(function)
        users = is_users(function)
        is_known = (node.by_name or not self._follows_code) and "<" not in function.__qualname__
        if not users and (is_known or hasattr(function, "dispatch")):
            wrapped = vars(function).get("__wrapped__")
            others = getattr(function, "registry", {}).values() if wrapped else ()  # singledispatch's
            node.form, node.items = id(function), () if wrapped is None else (wrapped, *others)
            self._defer(node)
            return ()
        node.form = code.own_digest(function)
        node.items = list(self._scan.children(function))
        if not self._follows_code:
            return () if node.by_name else node.items
        self._code.add_function(function, sure=self._addressable)
        names, cells = function.__code__.co_freevars, function.__closure__ or ()
        if "__class__" in names:  # for super()
            node.items[names.index("__class__")] = None
        self._graph.functions.append(node)
        self._replace_filled(node)
        children = list(node.items)
        for at, name in enumerate(names[: len(cells)]):
            if self._is_anchor(children[at], function):
                self._anchor(children[at], Path(node.path, at), function, name, self._addressable and not node.by_name)
                children[at] = None
        if not node.by_name:
            return children
        self._parts += ((item, Path(node.path, at), False) for at, item in enumerate(children))
        return ()

    def _replace_filled(self, node: Node) -> None:
        """Among a function's closure values and defaults."""
        function, items = node.value, list(node.items)
        for at, (name, cell) in enumerate(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)):
            items[at] = self._code.as_watched(cell, name, items[at])
        for at in -2, -1:
            held = list(items[at].values() if type(items[at]) is dict else items[at] or ())
            watched = [self._code.as_watched(function, "", item) for item in held]
            items[at] = items[at] if kinds.same_objects(held, watched) else tuple(watched)
        for at, (old, new) in enumerate(zip(node.items, items, strict=True)):
            if new is not old:
                self._reach(new, Path(node.path, at), False)
        node.items = items

    def _is_anchor(self, value: Any, function: Any) -> bool:
        cls = type(value)
        if not (self._follows_code and kinds.kind_of(cls) is Kind.OBJECT and not hasattr(cls, "_epochless_parts_")):
            return False
        return isinstance(function, types.FunctionType) and any(map(is_users, code.functions_in(function)))

    def _anchor(self, value: Any, path: Path, function: Any, name: str | None, addressable: bool) -> None:
        node = Node(value, Kind.RESOURCE, path, addressable, False, id(value))
        self._anchored.append((self._graph.anchors.setdefault(id(value), node), function, name))

    def _handle(self, node: Node) -> None:
        """Its form is taken once the caches have advanced."""
        value = node.value
        if hasattr(type(value), "_epochless_advance_"):
            self._graph.caches.append(value)
        if self._follows_code and hasattr(type(value), "_epochless_functions_"):
            node.items, node.by_name = tuple(value._epochless_functions_()), True
            self._defer(node)

    def _read(self, node: Node) -> None:
        if not self._reads_data:
            return
        earlier = self._earlier.get(id(node.value))
        reading = node.reading = self._scan.read(
            node.value, node.kind, earlier.reading if earlier else None, self._graph.for_cache
        )
        node.form, node.items = reading.form, reading.parts
        self._graph.adapted |= reading.adapted
        for cls in (*reading.classes, type(node.value)) if self._follows_code else ():
            self._code.add_class(cls)
        self._defer(node)

    def _defer(self, node: Node) -> None:
        for at, item in enumerate(node.items):
            if node.by_name and self._follows_code and self._addressable:
                for function in code.functions_in(item):
                    self._code.add_function(function, sure=True)
            self._parts.append((item, Path(node.path, at), node.inner))


def _is_decorator(value: Any) -> bool:
    """Such as `lru_cache` or a compiler's, whose own state is no edit."""
    wrapped = kinds.instance_dict(value).get("__wrapped__") if callable(value) else None
    return isinstance(wrapped, types.FunctionType | types.MethodType) and not is_users(type(value))


def _is_long(container: Any) -> bool:
    """Whether it is certainly bulk data. Taking its items would touch each, which costs a forked worker memory."""
    base = kinds.mutable_base(container)
    if base.__len__(container) <= MOST_WALKED:
        return False
    first = next(iter(base.values(container) if issubclass(base, dict) else base.__iter__(container)))
    return not issubclass(type(first), torch.utils.data.Dataset)


def _holds_many_records(container: Any) -> bool:
    """Whether a short container is bulk data by what lies deeper, as scenes with their objects are."""
    return type(container) in (list, tuple, dict) and len(container) >= _FEW and _records_in(container) > MOST_WALKED


def _records_in(value: Any, depth: int = 5) -> float:
    """An estimate from the first items of each container. It is nan with anything that must be followed on its own."""
    cls = type(value)
    if cls in (list, tuple, dict):
        first = [*itertools.islice(value.values() if cls is dict else value, _SAMPLED if len(value) >= _FEW else None)]
        counts = [_records_in(item, depth - 1) for item in first] if depth and first else [0]
        return (
            math.nan if any(map(math.isnan, counts)) else sum(counts) if len(value) < _FEW else min(counts) * len(value)
        )
    if (kind := kinds.kind_of(cls)) in (Kind.ATOM, Kind.ARRAY):
        return kind is Kind.ARRAY
    if kind is not Kind.OBJECT or callable(value) or hasattr(cls, "__getitem__") or hasattr(cls, "__iter__"):
        return math.nan
    held = itertools.islice(kinds.attributes(value).values(), 4 * _FEW if depth else 0)
    return 1 + sum(_records_in(item, depth - 1) for item in held)


def _is_bulk(items: Sequence[Any]) -> bool:
    if len(items) > MOST_WALKED:
        return not issubclass(type(items[0]), torch.utils.data.Dataset)
    if len(items) < _FEW:
        return False
    found, complete = kinds.survey(items)
    return complete and all(kinds.is_plain_container(cls) or kinds.kind_of(cls) is Kind.ATOM for cls in found)


def follow(roots: Roots, steps: Sequence[Step]) -> Any:
    """The value at an addressable node's path, in a copy of the graph."""
    value: Any = roots
    for step in steps:
        value = kinds.attributes(value)[step] if isinstance(step, str) else kinds.children(value)[step]
    return value
