"""Telling an endless stream that has no place to get back to, such as one that samples from a replay buffer.

After an edit, a stream without state is read again up to where it was, which takes longer with every step. That is
needless if the stream carries nothing from one batch to the next but its random generators: starting it afresh with
new seeds is then the same as going on. Its code must show that no variable or iterator counts, and one batch must
show that reading changes nothing else. Whatever cannot be told is replayed.
"""

import dis
import gc
import types
from typing import Any, NamedTuple

import xxhash

from epochless._loader.schedule.sampler_chain import can_draw_again
from epochless._loader.seeding import derive_seed
from epochless._system import rng
from epochless._watch.compare import Verdict, worker_changes
from epochless._watch.kinds import Kind
from epochless._watch.paths import Roots
from epochless._watch.readings import Scan
from epochless._watch.snapshot import Snapshot, Viewer
from epochless._watch.walk import Graph

_RETURNS = {"RETURN_VALUE", "RETURN_CONST"}
_NEVER_FALL_THROUGH = {
    *_RETURNS,
    *("RAISE_VARARGS", "RERAISE", "JUMP_ABSOLUTE", "JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"),
}


class _Future(NamedTuple):
    """What a suspended generator's code may still do."""

    reads: set[str]  # variables whose present values it may use
    assigns: set[str]
    ends: bool
    yields: int


class Probe:
    """Looks at a running stream between two batches."""

    def __init__(self, dataset: Any, iterator: Any) -> None:
        self._iterator, self._variables = iterator, _variables_in_use(iterator)
        self._roots = Roots(dataset=dataset, **(self._variables or {}))
        self.is_endless_loop = self._variables is not None  # and none of its variables counts
        self._before: tuple[Snapshot, list[Any]] | None = None

    def watch(self) -> None:
        """Before the batch that `stays_the_same` follows."""
        if self.is_endless_loop:
            self._before = self._look()

    def stays_the_same(self) -> bool:
        """Whether that batch has moved a random generator, and nothing else."""
        if self._before is None or (variables := _variables_in_use(self._iterator)) is None:
            return False
        vars(self._roots).update(variables)
        (before, marks), (after, later_marks) = self._before, self._look()
        return marks != later_marks and can_draw_again(after) and worker_changes(after, before).verdict is Verdict.SAME

    def reseed(self, salt: int) -> None:
        """Each generator from its own state, so that those of two workers or ranks stay alike, or different."""
        for generator in self._generators(Graph(self._roots)):
            state = xxhash.xxh3_64_intdigest(repr(rng.mark([generator])).encode())
            rng.seed(generator, derive_seed(state, salt))

    def _look(self) -> tuple[Snapshot, list[Any]]:
        scan = Scan()
        graph = Graph(self._roots, scan=scan)
        snapshot = Snapshot(graph, scan, Viewer.FORKED)
        for node in graph.leaves(Kind.GENERATOR):
            node.form = None
        return snapshot, rng.mark(self._generators(graph))

    def _generators(self, graph: Graph) -> list[Any]:
        return [*rng.GLOBAL, *rng.of_cuda(), *graph.generators().values()]


def _variables_in_use(iterator: Any, depth: int = 0) -> dict[str, Any] | None:
    """Of an endless generator and of those that pass its items on. None if any of them keeps a place."""
    iterator = getattr(iterator, "_epochless_items", iterator)  # that of a cached stream
    frame = iterator.gi_frame if type(iterator) is types.GeneratorType else None
    if frame is None or depth > 8:
        return None
    future, values = _future_of(frame), dict(frame.f_locals)
    # The iterators of its `for` loops are on its stack, which only the garbage collector can see.
    inner = {id(each): each for each in gc.get_referents(iterator, frame) if hasattr(type(each), "__next__")}
    if future.yields != 1 or future.reads & future.assigns or len(inner) > 1 or (future.ends and not inner):
        return None
    found = {f"{name}_{depth}": values[name] for name in future.reads & values.keys() if id(values[name]) not in inner}
    for each in inner.values():
        deeper = _variables_in_use(each, depth + 1)
        return None if deeper is None else found | deeper
    return found


def _future_of(frame: types.FrameType) -> _Future:
    code = list(dis.get_instructions(frame.f_code))
    places = {op.offset: place for place, op in enumerate(code)}
    start = max(place for offset, place in places.items() if offset <= frame.f_lasti) + 1
    unassigned: dict[int, set[str]] = {}  # at each place that is reached, on some way there
    reads, assigns, pending = set(), set(), [(start, set(frame.f_locals))]
    while pending:
        place, names = pending.pop()
        if place >= len(code) or (place in unassigned and names <= unassigned[place]):
            continue
        op = code[place]
        names = set(unassigned.setdefault(place, set()) | names)
        unassigned[place] = set(names)
        for verb, name in _accesses(op):
            if verb == "LOAD":
                reads |= {name} & names
            else:
                assigns.add(name)
                names.discard(name)
        if op.opcode in dis.hasjrel or op.opcode in dis.hasjabs:
            pending.append((places[op.argval], names))
        if op.opname not in _NEVER_FALL_THROUGH:
            pending.append((place + 1, names))
    reached = [code[place].opname for place in unassigned]
    return _Future(
        reads, assigns, bool(_RETURNS & set(reached)), sum(map(reached.count, ("YIELD_VALUE", "YIELD_FROM")))
    )


def _accesses(op: dis.Instruction) -> list[tuple[str, str]]:
    """Newer Pythons join two of them into one instruction, such as STORE_FAST_LOAD_FAST."""
    if (op.opcode not in dis.haslocal and op.opcode not in dis.hasfree) or op.opname == "LOAD_FAST_AND_CLEAR":
        return []
    verbs = [word for word in op.opname.split("_") if word in ("LOAD", "STORE", "DELETE")]
    return list(zip(verbs, op.argval if isinstance(op.argval, tuple) else (op.argval,), strict=False))
