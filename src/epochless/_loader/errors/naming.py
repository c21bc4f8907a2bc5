"""Which sample an error is about, and which file."""

import bisect
import contextlib
import numbers
import os
import reprlib
import sys
import traceback
from collections.abc import Hashable
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from epochless._code.code import full_name
from epochless._libraries.torchvision import FOLDER
from epochless._loader.cached import access_to
from epochless._loader.ipc.messages import SUMMARY
from epochless._system.signals import ignoring_failure

_LONGEST_PATH = 4096
_MOST_FILES = 3
_WIDEST_ROW = 64

_brief = reprlib.Repr()
_brief.maxlist = _brief.maxtuple = 64
_brief.maxstring = _brief.maxother = 200


def plain(index: Any) -> Any:
    """Without the NumPy or torch type that a sampler gave it."""
    if getattr(index, "ndim", None) == 0:
        return index.item()
    return int(index) if isinstance(index, numbers.Integral) else index


def key_of(index: Any) -> Hashable:
    index = plain(index)
    return index if type(index) in (int, str) else repr(index.tolist() if hasattr(index, "tolist") else index)


def shown(index: Any) -> str:
    return _brief.repr([*map(plain, index)] if type(index) is list else plain(index))


def sample(dataset: Any, index: Any, error: BaseException | None = None) -> str:
    """Such as "sample 7 (train/cat/7.jpg)"."""
    files = (_files_in(error) if error is not None else []) or _listed_file(dataset, index)
    return f"sample {shown(index)}" + (f" ({', '.join(files)})" if files else "")


def blame(error: BaseException, dataset: Any, index: Any) -> None:
    name, cause = sample(dataset, index, error), traceback.format_exception_only(error)[0].strip().partition("\n")[0]
    vars(error)[SUMMARY] = f"Loading {name} raised {cause}"
    add_note(error, f"This happened while loading {name}.")


def add_note(error: BaseException, note: str) -> None:
    """Tracebacks show it under the message."""
    notes = vars(error).setdefault("__notes__", [])
    if note in notes:
        return
    notes.append(note)
    if sys.version_info < (3, 11) and error.args == (str(error),):  # which prints no notes
        error.args = (f"{error}\n{note}",)


def _files_in(error: BaseException) -> list[str]:
    """The one that it names, or else those that the innermost code with a file in hand has."""
    if isinstance(error, OSError) and isinstance(error.filename, str | os.PathLike):
        return [str(error.filename)]
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_code.co_name != "<module>" and not frame.f_globals.get("__name__", "").startswith("importlib"):
            values = list(frame.f_locals.values())
            values += [] if any(map(_path_of, values)) else [field for value in values for field in _fields_of(value)]
            paths = dict.fromkeys(filter(None, map(_path_of, values)))
            if paths:
                return list(paths)[:_MOST_FILES]
    return []


def _fields_of(value: Any) -> list[Any]:
    """Of what may be one row of a table."""
    with ignoring_failure():
        is_row = issubclass(type(value), dict | tuple) or type(value).__name__ == "Series"
        if is_row and len(value) <= _WIDEST_ROW:
            fields = list(value.values() if isinstance(value, dict) else value)
            return fields if len(list(filter(None, map(_path_of, fields)))) <= _MOST_FILES else []
    return []


def _path_of(value: Any) -> str | None:
    with ignoring_failure():
        if type(value).__module__.startswith("PIL."):
            value = value.filename
        if issubclass(type(value), str | os.PathLike) and len(path := os.fsdecode(value)) < _LONGEST_PATH:
            return path if os.path.isfile(path) and not path.endswith((".py", ".so")) else None
    return None


def _listed_file(dataset: Any, index: Any) -> list[str]:
    with contextlib.suppress(AttributeError, LookupError, TypeError):
        if type(dataset) is Subset:
            return _listed_file(dataset.dataset, dataset.indices[index])
        if type(dataset) is ConcatDataset and index >= 0:
            part = bisect.bisect_right(dataset.cumulative_sizes, index)
            return _listed_file(dataset.datasets[part], index - (dataset.cumulative_sizes[part - 1] if part else 0))
        if (cache := access_to(dataset)) is not None:
            return _listed_file(cache.source, index)
        if full_name(getattr(type(dataset), "__getitem__", None)) == f"{FOLDER}.__getitem__":
            return [str(dataset.samples[index][0])]
    return []
