"""zarr 3, in a local folder, where each chunk is a file."""

import os
from typing import Any

from epochless._libraries import chunks
from epochless._libraries.decoding import Decodes, by_key
from epochless._libraries.library import Library

_MOST_KNOWN = 256
_described: dict[int, tuple[Any, str]] = {}  # each array's metadata, which keeps its address taken, and that in words


@by_key
def _slice(files: Decodes, real: Any, key: Any, /) -> Any:
    array = real.__self__
    if type(getattr(array, "store", None)).__name__ != "LocalStore" or array.shards is not None or array.order != "C":
        return NotImplemented
    folder, metadata = os.path.join(array.store.root, array.path), array.metadata
    if (known := _described.get(id(metadata))) is None:
        if len(_described) >= _MOST_KNOWN:
            _described.clear()
        fields = {name: item for name, item in metadata.to_dict().items() if name != "attributes"}
        known = _described[id(metadata)] = metadata, repr(fields)

    def source_of(place: tuple[int, ...]) -> Any:
        return files.source(os.path.join(folder, metadata.encode_chunk_key(place)))

    return chunks.read(files, real, key, array.chunks, ("zarr", known[1]), source_of)


LIBRARIES = [Library("zarr", readers={"zarr.core.array.Array.__getitem__": _slice})]
