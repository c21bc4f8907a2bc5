"""h5py."""

from typing import Any

from epochless._libraries.library import Library


def _describe_hdf5(item: Any, portable: bool) -> Any:
    """By name, like any file: its contents are not read."""
    return ("hdf5", item.file.filename, item.name) if item else ("hdf5", None, None)


LIBRARIES = [
    Library(
        "h5py",
        descriptions={"HLObject": _describe_hdf5},
        is_shareable=True,
        files_behind=lambda item: [item.file.filename],
    )
]
