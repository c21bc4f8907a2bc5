"""h5py."""

import math
from typing import Any

from epochless._libraries import chunks
from epochless._libraries.decoding import Decodes, by_key
from epochless._libraries.library import Library

_BLOCK = 2**16  # bytes up to which small chunks are held together


@by_key
def _slice(files: Decodes, real: Any, key: Any, /) -> Any:
    """Of compressed data, in a file that is only read."""
    data = real.__self__
    if not data or data.chunks is None or not data._filters or not data.name or data.is_virtual:
        return NotImplemented
    file = data.file
    if file.mode != "r" or file.driver != "sec2" or file.swmr_mode:
        return NotImplemented
    if (source := files.source(file.id.get_vfd_handle())) is None:
        return NotImplemented
    block = list(data.chunks)
    for axis in reversed(range(len(block))):
        while block[axis] < data.shape[axis] and math.prod(block) * data.dtype.itemsize < _BLOCK:
            block[axis] *= 2
    return chunks.read(files, real, key, tuple(block), ("h5py", data.name), lambda place: source)


def _describe_hdf5(item: Any, portable: bool) -> Any:
    """By name, like any file: its contents are not read."""
    return ("hdf5", item.file.filename, item.name) if item else ("hdf5", None, None)


LIBRARIES = [
    Library(
        "h5py",
        descriptions={"HLObject": _describe_hdf5},
        shareable=("File", "Group", "Dataset"),
        readers={"h5py._hl.dataset.Dataset.__getitem__": _slice},
        files_behind=lambda item: [item.file.filename],
    )
]
