"""The reading of one sample, as readers see it.

Behind a cut, and without one, what they decode is stored by file. In front of a cut it is not, since the cut's entry
will hold it. There it only waits for the verdict, in case that load is refused.
"""

import enum
import os
import sys
import time
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from epochless._cache import decoded
from epochless._calls import routes, serving
from epochless._files import recording
from epochless._files.recording import Recording
from epochless._libraries import python
from epochless._libraries.decoding import Made, Reader, Recipe, Source, Stored, Take, encoder
from epochless._system.posix import Buffer

if TYPE_CHECKING:
    from epochless._cache.by_file import ByFile

_RECENT = 9  # images that are left to wait for their pixels


class Keeps(enum.Enum):
    """What becomes of a file that is decoded."""

    AWAY = enum.auto()  # and none is served
    NOTHING = enum.auto()
    UNTIL_THE_VERDICT = enum.auto()
    ALL = enum.auto()


@dataclass(slots=True)
class Use:
    """One file in front of a cut."""

    key: bytes
    source: Source
    recipe: Recipe
    size: int  # when decoded
    seconds: float  # that this load has spent on it
    is_in_memory: bool = False
    row: bytes | None = None  # if it waits


class Scope:
    """A context manager, and `serving.Scope`."""

    def __init__(self, level: "ByFile", keeps: Keeps, is_a_head: bool, explores: bool, guesses: bool) -> None:
        self._level, self._files, self.keeps, self.is_a_head = level, level.files, keeps, is_a_head
        self.began_as_a_head = is_a_head
        self.explores, self.is_guessing = explores, guesses
        self.is_on_a_route, self.may_guess = level.is_on_a_route, level.may_guess
        self.is_in_a_reader = self.has_encoded = self.is_in_use = self.was_explored = self.head_was_served = False
        self.has_ended = self._is_off_the_routes = self.has_found_a_route = False
        self.calls = self.served = self.stored = self.decoded = 0
        self.saved = self.spent = self.head_seconds = 0.0  # seconds
        self.uses: list[Use] = []
        self.waiting: list[Use] = []  # files' bytes, for if the load is refused
        self._at_the_end: list[Callable[[bool], bool]] = []
        self._most_waiting = 2 * _RECENT
        self._latest: tuple[bytes, Any, Buffer] | None = None  # from beyond memory
        self._explorer: routes.Explorer | None = None

    def __enter__(self) -> "Scope":
        self._entry: Any = sys._getframe(1)
        self._token, self.started = serving.scope.set(self), time.perf_counter()
        if self.explores:
            self._explorer = routes.Explorer(self._entry, self._found, self._is_elsewhere)
        return self

    def __exit__(self, *error: object) -> None:
        try:
            if (explorer := self._explorer) is not None:
                explorer.stop()
                self.was_explored = explorer.is_whole
        finally:
            serving.scope.reset(self._token)
            self._explorer, self._entry, self.has_ended = None, None, True
        while self._at_the_end:
            self._at_the_end.pop()(True)
        self._latest = None
        self._level.finish(self)

    @property
    def may_reach_a_reader(self) -> bool:
        """Though none was served: its route is new, or the search for one has been cut short."""
        return self.has_found_a_route or (
            self.explores and not (self._explorer.is_whole if self._explorer else self.was_explored)
        )

    @property
    def is_a_hit(self) -> bool:
        return self.served > 0 and not self.decoded

    def reach_the_cut(self, seconds: float) -> list[Use]:
        """Returns what the head has decoded. Images that it has opened are loaded by now, or kept as files."""
        self.head_seconds, self.head_was_served = seconds, self.is_a_hit
        self.is_a_head, self.keeps = False, Keeps.ALL
        return self.uses

    def has_served(self, frame: types.FrameType, reader: Reader) -> None:
        if self.explores or self.is_guessing:
            self._found(routes.on_the_stack(frame, self._entry), reader, True)

    def _found(self, route: list[types.CodeType], reader: Reader, was_served: bool = False) -> None:
        self.has_encoded |= reader is encoder
        decodes = not self.has_encoded and reader is not python.opener
        self._is_off_the_routes |= not (was_served or all(map(self.is_on_a_route, route)))
        self.has_found_a_route |= decodes and self._is_off_the_routes
        self._level.add_route(route, decodes, self.is_a_head)

    def _is_elsewhere(self) -> bool:
        return self.is_in_a_reader or serving.scope.get() is not self

    # For readers

    def source(self, file: Any, anywhere: bool = False) -> Source | None:
        if self.keeps is Keeps.AWAY:
            return None
        return decoded.source_of(file, anywhere, self._level.shared.since, not self.has_encoded)

    def at_the_end(self, action: Callable[[bool], bool]) -> None:
        self._at_the_end += [action] * (not self.has_ended)
        if len(waiting := self._at_the_end) > self._most_waiting:  # one item of a stream may open thousands of files
            waiting[:-_RECENT] = [each for each in waiting[:-_RECENT] if not each(False)]
            self._most_waiting = 2 * len(waiting)

    def has_room(self, size: int) -> bool:
        return self.keeps is Keeps.ALL and self._level.is_on and self._files.has_room(size)

    def find(self, source: Source, recipe: Recipe, take: Take, counts: bool = True) -> Any:
        return self._read(source, recipe, take, None, counts)

    def read(self, source: Source, recipe: Recipe, take: Take, decode: Callable[[], Made]) -> Any:
        return self._read(source, recipe, take, decode, True)

    def keep(self, source: Source, recipe: Recipe, stored: Stored, seconds: float) -> None:
        if self.has_room(stored[1].nbytes):
            self.store(Use(decoded.key_of(source, recipe), source, recipe, 0, 0, row=decoded.row_of(stored, seconds)))
        elif self.keeps is Keeps.UNTIL_THE_VERDICT:
            self.waiting.append(
                Use(decoded.key_of(source, recipe), source, recipe, 0, 0, row=decoded.row_of(stored, seconds))
            )

    def store(self, use: Use) -> None:
        with recording.paused():
            self._files.through(self._files.tiered, use.key, use.source, use.recipe, lambda: use.row)
        self.stored += 1

    def _read(self, source: Source, recipe: Recipe, take: Take, decode: Callable[[], Made] | None, counts: bool) -> Any:
        started, files, key = time.perf_counter(), self._files, decoded.key_of(source, recipe)
        found = files.in_memory(key, source, take)
        is_in_memory, made, outer = found is not None, list[Any](), recording.current()

        def make() -> bytes | None:
            if (row := self._level.borrowed(key, source, recipe)) is not None:
                made.append(row)
            elif decode is not None:
                made.append(self._decode(key, source, recipe, decode, outer))
                return made[0][2]  # type: ignore[no-any-return]
            return row if self.keeps is Keeps.ALL else None

        if found is None:
            tiered = files.tiered if self.keeps is Keeps.ALL else files.past_memory
            with recording.paused():
                if self._latest is not None and self._latest[:2] == (key, source.version):
                    row: Any = self._latest[2]
                elif tiered is None or (tiered.far is None and (decode is None or not files.store.admitting)):
                    row = decode and make()
                else:
                    row = files.through(tiered, key, source, recipe, make)
                    if row is not None and not decoded.is_current(source):  # it may be its successor's
                        row = decode and self._decode(key, source, recipe, decode, outer)
                        return NotImplemented if row is None else row[0]
            if made and type(made[0]) is tuple:
                self.spent += time.perf_counter() - started - made[0][1]
                return made[0][0]
            if row := made[0] if made else row:
                self._latest, (seconds, meta, array) = (key, source.version, row), decoded.parts_of(row)
                found = seconds, array.nbytes, take(meta, array)
        self.spent += (took := time.perf_counter() - started)
        if found is not None and counts and found[1]:
            self.is_in_use |= self.keeps is Keeps.ALL
            self.served, self.saved = self.served + 1, self.saved + found[0]
            if self.is_a_head:
                self.uses.append(Use(key, source, recipe, found[1], took, is_in_memory))
        return NotImplemented if found is None else found[2]

    def _decode(
        self, key: bytes, source: Source, recipe: Recipe, decode: Callable[[], Made], outer: Recording | None
    ) -> tuple[Any, float, Any]:
        """What it gives, how long that took, and the row to store now."""
        load, started = Recording(), time.perf_counter()
        token = recording.enter(load)
        try:
            made = decode()
        finally:
            recording.leave(token)
            for stamp in load.found.values() if outer is not None else ():
                outer.add(stamp)  # type: ignore[union-attr]
        seconds, row, self.decoded = time.perf_counter() - started, None, self.decoded + 1
        is_alone = all(_is_the_file(stamp.path, source) for stamp in load.found.values() if stamp.size)
        is_wanted = self.keeps is Keeps.UNTIL_THE_VERDICT or self.has_room(made.size)
        if made.stored is not None and is_alone and is_wanted and (stored := made.stored()) is not None:
            row = decoded.row_of(stored, seconds)
        if self.is_a_head:
            self.uses.append(Use(key, source, recipe, made.size, seconds, row=None if self.keeps is Keeps.ALL else row))
        if self.keeps is not Keeps.ALL or row is None:
            return made.value, seconds, None
        self.stored += 1
        return made.value, seconds, row


def _is_the_file(path: str, source: Source) -> bool:
    """A result that depends on other files too, as a header may name them, is not kept."""
    return isinstance(name := source.name, str) and (path == name or os.path.realpath(path) == os.path.realpath(name))
