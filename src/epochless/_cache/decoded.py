"""Decoded files, by decoder and file. All the caches of a process that have the same settings share them.

    | seconds that decoding took, f32 | length of the next, u32 | pickle of (meta, dtype, shape), padded | array |

A file is asked for its size and times at every call, since loading itself may have written it.
"""

import dataclasses
import functools
import importlib.metadata
import io
import os
import pickle
import stat
import struct
import sys
import tarfile
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import xxhash

from epochless._cache import rounds
from epochless._cache.entries import listed_in, version_in
from epochless._cache.options import Storage, open_segment
from epochless._cache.origin import Loaded, Origin
from epochless._cache.tiered import TieredCache
from epochless._codec import arrays
from epochless._files import recording, stamps
from epochless._files.stamps import OPTIONAL, Files
from epochless._libraries.decoding import Recipe, Source, Stored, Take
from epochless._libraries.python import Unopened
from epochless._store.shm.budget import Budget
from epochless._store.shm.cache_store import Key, MemoryStore
from epochless._store.shm.segment import ENTRIES, GENERATION, USED, Segment
from epochless._system.posix import Buffer
from epochless._system.signals import pass_on_interruption
from epochless._watch.digest import Digester, digest

FORMAT = 1
KIND, LABEL = "files", "decoded files"

_HEAD = struct.Struct("<fI")
_LARGEST_HASHED = 2**28  # bytes of a file up to which its entries on disk go by its contents
_LARGEST_MEMBER = 2**21  # of a tar file. It is read whole, though perhaps only its header is wanted

_stores: "weakref.WeakValueDictionary[Any, FileStore]" = weakref.WeakValueDictionary()


class FileStore:
    """The shared memory. `holders` is where `duplicates` notes which cuts hold a file."""

    def __init__(self, segment: Segment | None, holders: Segment | None, identity: bytes, since: int) -> None:
        self.segment, self.holders, self.identity, self.since = segment, holders, identity, since
        self._users: weakref.WeakSet[Any] = weakref.WeakSet()

    def __reduce__(self) -> tuple[Any, ...]:
        return FileStore, (self.segment, self.holders, self.identity, self.since)

    @classmethod
    def join(cls, user: Any, storage: Storage, version: Any) -> "FileStore":
        identity = digest((LABEL, FORMAT, Digester(lenient=True).digest(version)))
        if (found := _stores.get((storage, identity))) is None:
            found = _stores[storage, identity] = cls(
                open_segment(KIND, storage.name, identity), Segment.create(), identity, 0
            )
        found.since = time.time_ns()
        found._users.add(user)
        weakref.finalize(user, _tidy, weakref.ref(found), storage).atexit = False
        return found

    def leave(self, user: Any, storage: Storage) -> None:
        """The last one that has used it gives the memory back."""
        self._users.discard(user)
        _tidy(weakref.ref(self), storage)
        if not self._users and self.segment is not None and _stores.get((storage, self.identity)) is self:
            del _stores[storage, self.identity]
            MemoryStore(self.segment, 0, storage.budget).leave(storage.name is not None)


def _tidy(reference: "weakref.ref[FileStore]", storage: Storage) -> None:
    if (store := reference()) is None or (segment := store.segment) is None or storage.name is not None:
        return
    is_used = any(user.tiered is not None and user.tiered.file_segment for user in list(store._users))
    if not is_used and segment.words[ENTRIES] and segment.creator == os.getpid() and not segment.lock_held_here:
        MemoryStore(segment, 0, storage.budget).clear()


def row_of(stored: Stored, seconds: float) -> bytes:
    meta, array = stored
    described = pickle.dumps((meta, array.dtype.str, array.shape), 5)
    described += bytes(-len(described) % 16)
    data: Any = arrays.bytes_of(np.ascontiguousarray(array))
    return b"".join((_HEAD.pack(seconds, len(described)), described, data))


def parts_of(row: Buffer) -> tuple[float, Any, Any]:
    """The seconds, the meta, and a view of the array."""
    seconds, length = _HEAD.unpack_from(row)
    meta, dtype, shape = pickle.loads(memoryview(row)[_HEAD.size : _HEAD.size + length])
    return seconds, meta, np.ndarray(shape, dtype, row, _HEAD.size + length)


def key_of(source: Source, recipe: Recipe) -> bytes:
    return xxhash.xxh3_128_digest(f"{source.name!a}{_spelled(recipe)}".encode())


def _spelled(recipe: Recipe) -> str:
    return f"{_version_of(recipe[0])}{recipe!a}"


@functools.cache
def _version_of(package: str) -> str:
    try:
        return str(getattr(sys.modules.get(package), "__version__", None) or importlib.metadata.version(package))
    except (ImportError, ValueError):
        return ""


def source_of(file: Any, anywhere: bool, since: int, takes_bytes: bool) -> Source | None:
    """`since`: what was written later, and only a moment ago, may be loading's own scratch file."""
    if isinstance(file, str | os.PathLike):
        return _of_a_path(stamps.absolute(os.fsdecode(file)), since)
    if type(file) is int:
        return _of_a_descriptor(file, os.path.realpath(f"/proc/self/fd/{file}"), since)
    if type(file) is io.BufferedReader:
        if file.closed or not (anywhere or (file.seekable() and file.tell() == 0)):
            return None
        if type(raw := file.raw) is Unopened:
            return raw.source
        is_named = type(raw) is io.FileIO and isinstance(raw.name, str | os.PathLike)
        return _of_a_descriptor(raw.fileno(), stamps.absolute(os.fsdecode(raw.name)), since) if is_named else None
    if type(file) is tarfile.ExFileObject:
        file = _contents_of_a_member(file) if takes_bytes else None
    elif type(file) is io.BytesIO:
        file = None if file.closed or file.tell() else file.getvalue()
    elif type(file) is torch.Tensor:
        file = arrays.bytes_of(file) if arrays.is_dense(file) and file.is_contiguous() else None
    elif type(file) is np.ndarray:
        file = file.data if file.flags.c_contiguous else None
    is_bytes = takes_bytes and type(file) in (bytes, memoryview)
    return Source(xxhash.xxh3_128_digest(file), len(file), data=file) if is_bytes else None


def _contents_of_a_member(file: Any) -> bytes | None:
    """Of an archive that is not compressed, where reading twice costs little."""
    if file.closed or type(file.raw.fileobj) is not io.BufferedReader or file.tell() or file.raw.size > _LARGEST_MEMBER:
        return None
    try:
        return bytes(file.read())
    except (OSError, tarfile.TarError):  # the caller will meet it
        return None
    finally:
        file.seek(0)


def is_current(source: Source) -> bool:
    try:
        return source.data is not None or stamps.version_of(os.stat(source.name)) == source.version
    except OSError:
        return False


def _of_a_path(path: str, since: int, status: os.stat_result | None = None) -> Source | None:
    try:
        now = os.stat(path)
    except (OSError, ValueError):
        return None
    if not stat.S_ISREG(now.st_mode) or not now.st_size or (status and not os.path.samestat(now, status)):
        return None
    if (left := max(now.st_ctime_ns, now.st_mtime_ns) + stamps.TOO_RECENT - time.time_ns()) >= 0:
        if now.st_ctime_ns > since or left > stamps.TOO_RECENT:
            return None
        time.sleep((left + 1000) / 1e9)  # once, for files that were made just before the cache
        return _of_a_path(path, 0, status)
    if path.startswith(("/proc/", "/sys/")):  # whose times say nothing
        return None
    if (load := recording.current()) is not None:
        load.note_read(path)
    return Source(path, now.st_size, stamps.version_of(now))


def _of_a_descriptor(descriptor: int, path: str, since: int) -> Source | None:
    try:
        return _of_a_path(path, since, os.fstat(descriptor))
    except OSError:
        return None


class _File(Origin):
    """For one entry."""

    def __init__(self, source: Source, recipe: Recipe, make: Callable[[], bytes | None], by_contents: bool) -> None:
        self._source, self._make = source, make
        if by_contents and isinstance(path := source.name, str) and source.size <= _LARGEST_HASHED:
            self.file_of, self.records_files = lambda key: (path, _spelled(recipe)), False

    def load(self, key: Key, later: Sequence[Key]) -> Loaded:
        data, source = self._make(), self._source
        if data is None or not isinstance(source.name, str):
            return Loaded(None, data)
        now = stamps.of_file(source.name)
        if now is None or version_in(now) != source.version:
            return Loaded(None)
        return Loaded(None, data, files=Files([now._replace(use=OPTIONAL)]))


class DecodedFiles:
    """One cache's way to them, in one process."""

    def __init__(
        self, shared: FileStore, cache: TieredCache, when_full: Callable[[TieredCache, MemoryStore], None]
    ) -> None:
        assert shared.segment is not None
        storage = dataclasses.replace(cache.storage, watches_files=True)
        self.tiered = TieredCache(shared.segment, 0, storage, shared.identity, LABEL)
        self.store, self._by_contents = self.tiered.store, storage.keeps_files
        self._cut = cache.store
        self._latest: tuple[Any, ...] = ()
        self.store.beside = lambda: cache.store.counter(USED)
        self._when_full = note_full = functools.partial(when_full, cache, self.store)
        self.tiered.note_full = lambda origin: note_full()  # type: ignore[method-assign]
        self.past_memory = None  # for what a cut holds there
        if storage.keeps_files:
            without = dataclasses.replace(storage, budget=Budget(0))
            self.past_memory = TieredCache(shared.segment, 0, without, shared.identity, LABEL)

    def in_memory(self, key: bytes, source: Source, take: Take) -> tuple[float, int, Any] | None:
        """The seconds that it took to decode, its size, and what `take` makes of it."""
        store = self.store
        if store.segment.lock_held_here:
            return None
        latest = self._latest  # an image is looked up when it is opened, and again for its pixels
        is_known = latest[:3] == (key, source.version, store.counter(GENERATION))
        generation, (cell,) = (latest[2], (1,)) if is_known else store.find([key])
        if cell <= 0:
            return None
        try:
            if not is_known:
                row = store.values([cell])[0]
                if any(version_in(each) != source.version for each in listed_in(row)[1:]):
                    store.drop({key: cell})
                    return None
                latest = self._latest = key, source.version, generation, *parts_of(row)
            seconds, meta, array = latest[3:]
            found = seconds, array.nbytes, take(meta, array)
        except Exception as error:
            pass_on_interruption(error)
            if store.confirm(generation, 0):
                raise
            return None  # it was cleared meanwhile
        return found if store.confirm(generation, 0) else None

    def through(self, tiered: TieredCache, key: bytes, source: Source, recipe: Recipe, make: Callable[[], Any]) -> Any:
        """The row that a tier has. None if `make` has been asked for one instead."""
        items: list[Any] = []
        tiered.begin(None, 0)
        if tiered.far is not None:
            tiered.far.begin_epoch()
        origin = _File(source, recipe, make, self._by_contents)
        rounds.read_in_turn(tiered, [key], origin, lambda key, item: items.append(item))
        return None if isinstance(items[0], Loaded) else items[0]

    def has_room(self, size: int) -> bool:
        """What the cut has yet to store comes first: that may be downloads, and this only their pixels."""
        awaited = self._cut.awaited()
        if self.tiered.far is not None or self.store.has_room(size + awaited):
            return True
        if self.store.admitting and not awaited:
            self._when_full()
        return False

    def name_on_disk(self, key: bytes, source: Source, recipe: Recipe) -> bytes:
        assert self.tiered.far is not None
        return self.tiered.far.name_of(key, _File(source, recipe, lambda: None, True))
