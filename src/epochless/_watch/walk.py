"""The one traversal: from a root through attributes, containers and closures, breadth first."""

import collections
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from epochless._watch import kinds
from epochless._watch.bytecode import Writes, loading_writes
from epochless._watch.kinds import Kind

# A container with more items is bulk data: it is compared and replaced whole, and the objects in it are not
# followed one by one. One with fewer than _FEW is not worth a survey.
MOST_WALKED = 4096
_FEW = 16

Step = str | int  # an attribute's name or a child's position


class Path(NamedTuple):
    parent: "Path | None"
    step: Step

    def steps(self) -> list[Step]:
        steps, path = [], self
        while path.parent is not None:
            steps.append(path.step)
            path = path.parent
        return steps[::-1]

    def attribute(self) -> "Path":
        """The path of the attribute that holds this."""
        return self.parent.attribute() if isinstance(self.step, int) and self.parent is not None else self

    def __str__(self) -> str:
        return "".join(f".{step}" if isinstance(step, str) else f"[{step}]" for step in self.steps()).lstrip(".")


ROOT = Path(None, "")
View = Callable[[Any, Path], dict[str, Any]]


def everything(value: Any, path: Path) -> dict[str, Any]:
    return kinds.attributes(value)


class Roots:
    """Holds what is watched, so that replacing one of those things is an edit like any other."""

    def __init__(self, **watched: Any) -> None:
        vars(self).update(watched)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)


@dataclass(frozen=True)
class Excluded:
    """A view without the attributes that the user named.

    "table" is that attribute of a root, or of any dataset inside one. "reader.handle" goes deeper.
    """

    names: frozenset[tuple[str, ...]]

    @classmethod
    def parse(cls, names: str | Iterable[str] | None, option: str) -> "Excluded":
        given: Any = names.replace(",", " ").split() if isinstance(names, str) else () if names is None else names
        listed = list(given) if isinstance(given, Iterable) else [given]
        if not all(isinstance(name, str) and name.strip() for name in listed):
            raise TypeError(f'{option}= takes attribute names, such as {option}=["handle"], not {names!r}.')
        return cls(frozenset(tuple(name.strip().removeprefix("self.").split(".")) for name in listed))

    def __call__(self, value: Any, path: Path) -> dict[str, Any]:
        found = kinds.attributes(value)
        if self.names and path is not ROOT:
            trail = tuple(step for step in path.steps() if isinstance(step, str))
            outermost = (
                len(trail) == 1 or isinstance(value, torch.utils.data.Dataset) or hasattr(type(value), "__getitem__")
            )
            for *owners, name in self.names:
                if trail[-len(owners) :] == tuple(owners) if owners else outermost:
                    found.pop(name, None)
        return found


def name_to_exclude(path: Path) -> str:
    """How the user names this attribute in `ignore=` or `unwatched=`."""
    names = [step for step in path.steps() if isinstance(step, str)]
    while len(names) > 1 and names[0] in ("dataset", "datasets", "collate_fn"):
        del names[0]
    return ".".join(names)


@dataclass(slots=True)
class Node:
    """An object that was reached, with its attributes as they were then."""

    value: Any
    path: Path
    number: int
    attributes: dict[str, Any]


class Walker:
    """Reaches each object once. A subclass turns values into what it needs, by overriding the `on_` methods."""

    def __init__(self, view: View) -> None:
        self.nodes: dict[int, Node] = {}
        self._view = view
        self._queue: collections.deque[Node] = collections.deque()
        self._inside: dict[int, int] = {}

    def walk(self, root: Roots) -> None:
        self.visit(root, ROOT)
        while self._queue:
            self.on_node(self._queue.popleft())
        self._view = everything  # a view may refer to this walker's owner

    def visit(self, value: Any, path: Path) -> Any:
        kind = kinds.kind_of(type(value))
        if kind is Kind.OBJECT:
            node = self.nodes.get(id(value))
            if node is None:
                node = self.nodes[id(value)] = Node(value, path, len(self.nodes), self._view(value, path))
                self._queue.append(node)
            return self.on_object(node)
        if kind is not Kind.COMPOSITE:
            return self.on_leaf(kind, value, path)
        if id(value) in self._inside:
            return "cycle", self._inside[id(value)]
        items = kinds.children(value)
        if isinstance(value, set | frozenset) or _is_bulk(items):  # no position in a set holds in another process
            return self.on_bulk(value, items, path)
        self._inside[id(value)] = len(self._inside)
        try:
            return self.on_composite(
                value, [self.visit(item, Path(path, at)) for at, item in enumerate(list(items))], path
            )
        finally:
            del self._inside[id(value)]

    def loading_writes(self, also: Any = None) -> Writes:
        """What the methods of the objects reached write while loading, with the function `also`."""
        classes = frozenset(type(node.value) for node in self.nodes.values())
        return loading_writes(classes, getattr(getattr(also, "func", also), "__code__", None))

    def on_node(self, node: Node) -> None:
        for name, value in node.attributes.items():
            self.visit(value, Path(node.path, name))

    def on_object(self, node: Node) -> Any:
        return None

    def on_leaf(self, kind: Kind, value: Any, path: Path) -> Any:
        return None

    def on_composite(self, value: Any, visited: list[Any], path: Path) -> Any:
        return None

    def on_bulk(self, value: Any, items: Sequence[Any], path: Path) -> Any:
        return None


def _is_bulk(items: Sequence[Any]) -> bool:
    if len(items) > MOST_WALKED:
        return not isinstance(items[0], torch.utils.data.Dataset)
    if len(items) < _FEW:
        return False
    found, _ = kinds.survey(items)
    return all(kinds.is_plain_container(cls) or kinds.kind_of(cls) is Kind.ATOM for cls in found)


def follow(root: Roots, steps: Sequence[Step]) -> Any:
    value: Any = root
    for step in steps:
        value = kinds.attributes(value)[step] if isinstance(step, str) else kinds.children(value)[step]
    return value
