"""The libraries' functions that decode a file. One counts by where it was defined, whatever name it has here."""

import sys
import types
from typing import Any

from epochless import _libraries as libraries
from epochless._libraries.decoding import Reader

ALL = {name: reader for library in libraries.ALL.values() for name, reader in library.readers.items()}
LAST_NAMES = frozenset(name.rpartition(".")[2] for name in ALL)

_MOST_KNOWN = 4096
_known: dict[Any, Reader | None] = {}


def reader_of(callee: Any) -> Reader | None:
    cls = type(callee)
    if cls is types.MethodType:
        cls = type(callee := callee.__func__)
    if not (cls in _ROUTINES or cls is type or cls.__name__.startswith("cython")) or callee.__name__ not in LAST_NAMES:
        return None
    owner = callee.__self__ if cls is types.BuiltinFunctionType else None
    if not isinstance(owner, types.ModuleType | None):
        return ALL.get(f"{type(owner).__module__}.{callee.__qualname__}")
    if callee not in _known:
        if len(_known) >= _MOST_KNOWN:
            _known.clear()
        _known[callee] = ALL.get(_name_of(callee))
    return _known[callee]


def _name_of(callee: Any) -> str:
    """Nothing for another package's wrapper, which only bears the name."""
    if (module := callee.__module__) is None:  # as some compiled functions have
        names = (name.rpartition(".") for name in ALL)
        found = (each for each in names if getattr(sys.modules.get(each[0]), "__dict__", {}).get(each[2]) is callee)
        return "".join(next(found, ""))
    home = str(getattr(callee, "__globals__", {}).get("__name__", module))
    return f"{module}.{callee.__qualname__}" if home.partition(".")[0] == module.partition(".")[0] else ""


_ROUTINES = types.FunctionType, types.BuiltinFunctionType
