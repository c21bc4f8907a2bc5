"""What a memoized function reads beside its arguments: globals, closure values and defaults, as they are now.

Its results stay in one store. Their keys are masked with a digest of those values, so results of other values are
never found. The mask is zero for a function that reads no global, while all else is as it was at decoration.
"""

import secrets
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import get_worker_info

from epochless._cache import identity
from epochless._cache.source_tracker import SourceTracker
from epochless._code import code
from epochless._system.warnings import warn
from epochless._watch import buffers, kinds, tracker
from epochless._watch.digest import Digester, digest
from epochless._watch.kinds import Kind
from epochless._watch.paths import Excluded, name_to_exclude
from epochless._watch.readings import Scan
from epochless._watch.variables import Filled
from epochless._watch.walk import Node

_BUDGET = 100  # work, in values visited, that each call spends on looking for edits in place
_ITEMS_PER_VISIT = 16
_OPAQUE_WORK = 50
_MANY_MASKS = 8


class FunctionTracker:
    """Keeps one process's mask up to date."""

    def __init__(self, functions: tuple[Any, ...], at_decoration: list[bytes], label: str, scan: Scan) -> None:
        """The memoized function comes first. `at_decoration` has the digests of its code and of what it captured."""
        self._functions, self._label = functions, label
        self._code_at_decoration, *self._at_decoration = at_decoration or [b""]
        self.source = SourceTracker(functions, Excluded(frozenset()), scan)
        self.mask = 0
        self.noise = b""  # part of the mask after an edit that no digest can see
        self.read: list[tuple[str, bytes]] = []
        self._masks = 0
        self._update(scan)

    @property
    def reads_data(self) -> bool:
        """Whether there is more to scan at the start of a pass than each call checks."""
        return self._has_unchecked

    @property
    def unknown_to_workers(self) -> tuple[bytes, int]:
        """Changes with edits that no update tells a worker of, such as one to shared memory. They are restarted."""
        return self.noise, self.mask if self.source.snapshot.shared else 0

    def is_current(self) -> bool:
        """What is too large for each call is checked as often as a twentieth of the time allows."""
        source = self.source
        if source.rebound(self._functions) or source.edits or not all(check() for check in self._checks):
            return False
        return not (self._has_unchecked and source.can_afford_a_scan(False) and get_worker_info() is None)

    def advance(self, scan: Scan) -> None:
        with tracker.lock:
            self.source.advance(scan, lambda flag: False, self._functions)
            edited = [name_to_exclude(edit.path) for edit in self.source.edits]
            if edited:
                self._update(scan)
            else:
                self._plan_checks()
        if edited and self._masks == _MANY_MASKS:
            what = "a closure value or default" if edited[0] == "dataset" else edited[0]
            warn(
                f"{self._label} reads {what}, which keeps changing, so its results are seldom found again. If that "
                "does not affect them, make it an argument and leave it out with @memoize(key=...)."
            )

    def _update(self, scan: Scan) -> None:
        source, function = self.source, self._functions[0]
        digester = identity.lenient_digester(source, scan)
        read = sorted(identity.variable_digests(source, digester).items())
        self.handles = digester.handles
        covered = [
            each for part in self._functions for held in code.functions_in(part) for each in code.functions_of(held)
        ]
        read += identity.code_digests(source, digester, covered)
        if isinstance(function, types.FunctionType) and (now := code.code_digest(function)) != self._code_at_decoration:
            read.append(("its helpers", now))  # which were defined later, or again
        read += self._captured_since(function, scan) if isinstance(function, types.FunctionType) else []
        hidden = not digester.exact or any(edit.in_place for edit in source.edits)
        if source.edits and read == self.read and hidden and get_worker_info() is None:
            self.noise = secrets.token_bytes(16)
        self.read, self._masks = read, self._masks + 1
        self.mask = int.from_bytes(digest((read, self.noise)), "little") if read or self.noise else 0
        source.edits = []
        self._plan_checks()

    def _captured_since(self, function: types.FunctionType, scan: Scan) -> Iterator[tuple[str, bytes]]:
        """The closure values and defaults that are not as they were at decoration."""
        names = [*function.__code__.co_freevars, "its defaults", "its keywords' defaults"]
        watched = self.source.snapshot.graph.nodes[id(function)].items
        at_decoration = self._at_decoration or [b""] * len(names)
        for name, value, before, counted in zip(names, kinds.captured(function), at_decoration, watched, strict=False):
            is_itself = getattr(value, "__wrapped__", None) is function
            if name == "__class__" or is_itself or isinstance(counted, Filled):
                continue
            if counted is not value or Digester(scan=scan, lenient=True).digest(value) != before:
                yield name, identity.lenient_digester(self.source, scan).digest(counted)

    def _plan_checks(self) -> None:
        checks, left, self._has_unchecked = [], _BUDGET, False
        for node in self.source.snapshot.graph.nodes.values():
            if not node.inner and (found := _check_of(node)) is not None:
                if found[1] <= left:
                    checks.append(found[0])
                    left -= found[1]
                else:
                    self._has_unchecked = True
        self._has_unchecked |= bool(self.source.snapshot.shared)
        self._checks = checks


def _check_of(node: Node) -> tuple[Callable[[], bool], int] | None:
    """Whether a value is unchanged in place, and what it costs to tell. None if it cannot change."""
    value, reading = node.value, node.reading
    if node.kind is Kind.COMPOSITE and node.held is not None and (reading is None or reading.is_frozen):
        if not kinds.mutable_base(value):
            return None
        return lambda: kinds.same_objects(node.held, kinds.children(value)), 1 + len(node.held) // _ITEMS_PER_VISIT
    if reading is None or callable(value) or kinds.is_handle(value) or reading.unreadable:
        return None
    if node.kind is Kind.ARRAY and not reading.parts:
        array = buffers.as_array(value)
        if reading.work < _BUDGET and getattr(array, "is_cpu", True) and not getattr(array.dtype, "hasobject", False):
            content = buffers.content_hash(array)
            return lambda: buffers.content_hash(array) == content, 1 + reading.work
    cost = _BUDGET + 1 if node.kind is Kind.ARRAY else _OPAQUE_WORK + reading.work
    return lambda: bool(Scan().read(value, node.kind, reading, True).form == reading.form), cost
