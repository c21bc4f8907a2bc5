"""Whether a source is still the one whose samples are in the cache."""

import contextlib
import numbers
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from epochless._cache import probes, transform_split
from epochless._watch import code, kinds
from epochless._watch.digest import NotPortable, digest
from epochless._watch.inventory import Bindings
from epochless._watch.kinds import MISSING, Kind
from epochless._watch.snapshot import Change, Snapshot
from epochless._watch.walk import ROOT, Excluded, Node, Path, Roots, name_to_exclude

CODE = "__getitem__"  # the name of an edit to the source's methods


@dataclass(frozen=True)
class Edit:
    owner: Any
    path: Path
    in_place: bool  # so reads may have gone on for a while without noticing it
    shared: bool = False  # and so may those of other processes

    @property
    def name(self) -> str:
        return str(self.path.step)


@dataclass
class _Own:
    """An attribute that the source rebinds while it loads. The identity goes on seeing its `original`."""

    owner: Any
    original: Any
    last: Any


class SourceTracker:
    def __init__(self, source: Any, ignore: Excluded) -> None:
        self.mutex = threading.RLock()
        self._root, self._ignore = Roots(dataset=source), ignore
        self._own: dict[tuple[int, str], _Own] = {}
        self.edits: list[Edit] = []  # found, and not yet acted on
        self._loads = 0
        self._suspect = False
        self._lifted = transform_split.transform_attributes(source)
        self._code = code.code_digest(type(source))
        self._snapshot = Snapshot(self._root, self._view, by_value=True)
        self._bind()
        self.seconds, self.looked_at = self._snapshot.seconds, time.monotonic()

    @property
    def size(self) -> int:
        return self._snapshot.size

    def digest(self, settings: Any) -> bytes:
        try:
            return digest(digest(self._root, self._view) + digest(settings))
        except NotPortable as error:
            name = name_to_exclude(error.path)
            if not name:
                raise TypeError(f"version= must be a plain value, such as text or a number: {error}.") from None
            raise TypeError(
                f"The attribute {name} of {type(self._root.dataset).__name__} holds a {error.type_name}, which means "
                "nothing to another run, so name=, directory= and remote= cannot tell whose samples they hold. "
                f'If it does not affect the samples, pass ignore=["{name}"]. If it does, ignore it and describe it '
                "in version=."
            ) from None

    def rebound(self, source: Any) -> bool:
        """The cheap check before each read: whether a look is due."""
        if self._suspect or source is not self._root.dataset:
            return True
        if self._bindings.unchanged():
            return False
        with self.mutex:
            if self._loads:
                self._absorb(certain=False)
                return self._suspect
            return not self._bindings.unchanged()

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """What is rebound in here is the source's own business."""
        with self.mutex:
            self._loads += 1
        try:
            yield
        finally:
            with self.mutex:
                self._loads -= 1
                if not self._bindings.unchanged():
                    self._absorb(certain=not self._loads and threading.current_thread() is threading.main_thread())

    def look(self, has_flag: Callable[[str], bool], source: Any = None) -> None:
        """Add what has changed since the last look to `edits`. Call it under `mutex`."""
        source = self._root.dataset if source is None else source
        if self._loads:
            self._absorb(certain=False)
        else:
            self._disown_edited()
        started, earlier = time.monotonic(), self._snapshot
        vars(self._root)["dataset"] = source
        self._lifted = transform_split.transform_attributes(source)
        now = Snapshot(self._root, self._view, earlier, by_value=True)
        if self._own_what_workers_rebind(now, has_flag):
            now = Snapshot(self._root, self._view, now, by_value=True)
        edits = [Edit(change.node.value, change.path, _in_place(change, earlier)) for change in now.changes(earlier)]
        edits += self._edited_contents(now, has_flag)
        methods = code.code_digest(type(source))
        if methods != self._code:
            edits.append(Edit(source, Path(Path(ROOT, "dataset"), CODE), in_place=True))
        self.edits += edits
        self._snapshot, self._code = now, methods
        self._bind()
        self._suspect = False
        self.looked_at = time.monotonic()
        self.seconds = self.looked_at - started

    def after_fork(self) -> None:
        self.mutex, self._loads = threading.RLock(), 0

    def _view(self, value: Any, path: Path) -> dict[str, Any]:
        found = self._ignore(value, path)
        for name in self._lifted.get(id(value), ()):
            found.pop(name, None)
        for (owner, name), own in self._own.items():
            if owner == id(value) and own.original is not MISSING:
                found[name] = own.original
            elif owner == id(value):
                found.pop(name, None)
        return {name: item for name, item in found.items() if not name.startswith("_epochless_")}

    def _bind(self) -> None:
        self._bindings = Bindings(list(self._snapshot.nodes.values()))

    def _absorb(self, certain: bool) -> None:
        """Unless it is `certain` that only a load ran, an attribute that loading never sets was set by the user."""
        for node, name, before in list(self._bindings.rebound()):
            key, current = (id(node.value), name), kinds.attributes(node.value).get(name, MISSING)
            if key in self._own:
                self._own[key].last = current
            elif name not in node.attributes and name not in self._view(node.value, node.path):
                continue
            elif certain or name in self._snapshot.loading_writes().rebinds:
                self._own[key] = _Own(node.value, before, current)
            else:
                self._suspect = True
        self._bind()

    def _disown_edited(self) -> None:
        """Data that the user assigns is an edit, even where the source would have loaded it lazily."""
        for (owner, name), own in list(self._own.items()):
            current = kinds.attributes(own.owner).get(name, MISSING)
            if current is not own.last and not _is_bookkeeping(current):
                del self._own[owner, name]

    def _own_what_workers_rebind(self, now: Snapshot, has_flag: Callable[[str], bool]) -> bool:
        """The user may have read the source directly, which moves its counter or opens its handle here too."""
        count = len(self._own)
        for change in now.changes(self._snapshot):
            current = change.node.attributes.get(change.name, MISSING)
            before: Node | None = self._snapshot.nodes.get(id(change.node.value))
            if before is not None and _is_bookkeeping(current) and has_flag(probes.self_rebound(change.path)):
                original = before.attributes.get(change.name, MISSING)
                self._own[id(before.value), change.name] = _Own(before.value, original, current)
        return len(self._own) > count

    def _edited_contents(self, now: Snapshot, has_flag: Callable[[str], bool]) -> Iterator[Edit]:
        earlier = self._snapshot.contents
        for path, content in now.contents.items():
            if earlier.get(path, content) == content:
                continue
            if path in now.shared and now.shared[path] is self._snapshot.shared.get(path):
                undecided = has_flag(probes.STARTED) and not has_flag(probes.FINISHED)
                if has_flag(probes.self_written(path)):
                    continue
                if undecided:  # the very first load is under way, and may be the writer
                    now.contents[path] = earlier[path]
                    continue
            attribute = path.attribute()
            node = next(node for node in now.nodes.values() if node.path == attribute.parent)
            in_place = _in_place(Change(node, str(attribute.step)), self._snapshot)
            yield Edit(node.value, attribute, in_place, in_place and path in now.shared)


def _in_place(change: Change, earlier: Snapshot) -> bool:
    before = earlier.nodes.get(id(change.node.value))
    return before is not None and before.attributes.get(change.name, MISSING) is change.node.attributes.get(
        change.name, MISSING
    )


def _is_bookkeeping(value: Any) -> bool:
    if value is None or value is MISSING or isinstance(value, numbers.Number):
        return True
    return kinds.kind_of(type(value)) in (Kind.RESOURCE, Kind.FOREIGN, Kind.GENERATOR) and not hasattr(value, "__len__")
