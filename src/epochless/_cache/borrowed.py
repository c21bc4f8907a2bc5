"""On disk, a file that a cut's entry holds is also found by its contents, and so by another split or dataset.

Where the entry has the decoded bytes as they are, or with the channels reversed, the file gets only a note:

    pickle of (the cut's identity, the entry's key, the start of the file's row, offset, length, is reversed, hash)
"""

import pickle
from typing import Any

import numpy as np
import xxhash

from epochless._cache import decoded
from epochless._cache.decoded import DecodedFiles
from epochless._cache.far_tiers import name_of
from epochless._cache.scope import Use
from epochless._cache.tiered import TieredCache
from epochless._libraries.decoding import Recipe, Source
from epochless._store.disk.tier import Disk
from epochless._store.shm.cache_store import Key

_NOTE = b"b"  # ends the key
_LARGEST_COPY = 4  # times the entry's size, up to which a file that it holds in no such way is stored too


def lend(files: DecodedFiles, use: Use, cache: TieredCache, key: Key, entry: bytes) -> None:
    assert use.row is not None and files.past_memory is not None and files.tiered.far is not None
    array = decoded.parts_of(use.row)[2]
    head, pixels = use.row[: len(use.row) - array.nbytes], use.row[len(use.row) - array.nbytes :]
    for is_reversed in (False, True)[: 1 + (array.shape[2:] == (3,))] if len(pixels) <= len(entry) else ():
        if (offset := entry.find(_reversed(array) if is_reversed else pixels)) >= 0:
            note = cache.identity, name_of(key), head, offset, len(pixels), is_reversed, xxhash.xxh3_64_digest(use.row)
            name = files.name_on_disk(use.key, use.source, use.recipe)
            return _disk(files).put([(name + _NOTE, pickle.dumps(note, 5))]) if decoded.is_current(use.source) else None
    if len(pixels) <= _LARGEST_COPY * len(entry):
        files.through(files.past_memory, use.key, use.source, use.recipe, lambda: use.row)


def row(files: DecodedFiles, key: bytes, source: Source, recipe: Recipe) -> bytes | None:
    name = files.name_on_disk(key, source, recipe) + _NOTE
    if (note := _disk(files).get([name]).get(name)) is None:
        return None
    if not decoded.is_current(source):  # so the name may be that of its successor
        return None
    identity, name, head, offset, length, is_reversed, expected = pickle.loads(note)
    pixels = _disk(files).of(identity).get([name]).get(name, b"")[offset : offset + length]
    if len(pixels) != length:
        return None
    found: bytes = head + (_reversed(decoded.parts_of(head + pixels)[2]) if is_reversed else pixels)
    return found if xxhash.xxh3_64_digest(found) == expected else None


def _reversed(image: Any) -> bytes:
    return np.stack([image[..., 2], image[..., 1], image[..., 0]], -1).tobytes()


def _disk(files: DecodedFiles) -> Disk:
    assert files.tiered.far is not None and files.tiered.far.disk is not None
    return files.tiered.far.disk
