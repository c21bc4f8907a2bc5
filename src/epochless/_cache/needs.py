"""What the cached part of the user's datasets needs of them: `self.args.size`, and not all of `self.args`.

The rest is no part of the identity on disk, and an edit inside it empties nothing. A dataset counts whole if its code
hands it on, or computes the name of an attribute.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from epochless._code.bytecode import KEY, Accesses, accesses_of
from epochless._plan.plan import Plan
from epochless._watch import kinds
from epochless._watch.kinds import MISSING, Kind
from epochless._watch.walk import Graph

Steps = tuple[str, ...]


class Needs:
    """Of one graph."""

    def __init__(self, graph: Graph, plan: Plan) -> None:
        self._graph, code = graph, graph.code
        self._read = [accesses_of(part.__code__) for each in code.functions for part in plan.heads.get(each, (each,))]
        self._whole: list[Any] = []  # values of which all counts
        self._partly: dict[int, set[str]] = {}  # objects of which these attributes count
        self.attributes: dict[int, dict[str, Any]] = {}  # by a dataset's address, what stands for its attributes
        for key, names in plan.named_by_head.items():
            if (node := graph.nodes.get(key)) is None or node.attributes is None or names is None or code.reflects:
                self._whole.append(node and node.value)
            else:
                needed = (name for name in node.attributes if name in names or name in code.names)
                self.attributes[key] = {name: self._part_of(node.attributes[name], name) for name in needed}
        self._whole += [each.watched for each in graph.variables.values()] + [
            each.value for each in graph.anchors.values()
        ]
        self._needed = self._reached_from(self._whole)
        if not self._needed.isdisjoint(self.attributes):  # something refers back to one
            self.attributes = {}
        held = [item for key in self.attributes for item in (graph.nodes[key].attributes or {}).values()]
        self._unneeded = self._reached_from(held) - self._needed

    def can_do_without(self, value: Any, attribute: str = "") -> bool:
        return id(value) in self._unneeded and attribute not in self._partly.get(id(value), ())

    def _part_of(self, value: Any, name: str) -> Any:
        is_loose = name in self._graph.code.library_names or any(name in each.loose for each in self._read)
        return self._picked(value, [()] if is_loose else list(_steps_after(name, self._read)) or [()])

    def _picked(self, value: Any, chains: list[Steps]) -> Any:
        node = self._graph.nodes.get(id(value))
        if not all(chains) or node is None or not all(_is_a_field(value, steps[0]) for steps in chains):
            self._whole.append(value)
            return value
        held = {KEY + key: item for key, item in value.items() if type(key) is str} if type(value) is dict else None
        held, firsts = node.attributes or {} if held is None else held, sorted({steps[0] for steps in chains})
        self._partly.setdefault(id(value), set()).update(firsts)
        rests = {first: [steps[1:] for steps in chains if steps[0] == first] for first in firsts}
        return {first: self._picked(held[first], rests[first]) for first in firsts if first in held}

    def _reached_from(self, values: Iterable[Any]) -> set[int]:
        found, waiting = set[int](), list(values)
        while waiting:
            if (node := self._graph.nodes.get(id(waiting.pop()))) is not None and id(node.value) not in found:
                found.add(id(node.value))
                waiting += [*node.items, *(node.attributes or {}).values()]
        return found


def _steps_after(name: str, read: list[Accesses]) -> Iterator[Steps]:
    for chain in (chain for each in read for chain in each.chains):
        yield from (chain.steps[at + 1 :] for at, step in enumerate(chain.steps) if step == name)


def _is_a_field(value: Any, step: str) -> bool:
    """Whether taking it runs no code."""
    cls = type(value)
    if cls is dict or step.startswith(KEY):
        return cls is dict and step.startswith(KEY)
    is_plain = kinds.kind_of(cls) is Kind.OBJECT and not kinds.computes_attributes(cls)
    default = next((vars(base)[step] for base in cls.__mro__ if step in vars(base)), MISSING)
    return is_plain and (default is MISSING or (step in kinds.attributes(value) and not hasattr(default, "__get__")))
