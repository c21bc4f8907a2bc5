"""Whose code something is: the program's own, or Python's or an installed package's."""

import contextlib
import csv
import functools
import os
import site
import sys
import sysconfig
import types
from pathlib import Path
from typing import Any

from epochless._codec.classes import MAIN


def package_of(definition: Any) -> str:
    return str(getattr(definition, "__module__", "")).partition(".")[0]


def is_users_module(name: Any) -> bool:
    """Whether a module is the program's own, and not Python's or an installed package's."""
    if name in MAIN or not isinstance(name, str):
        return True
    return _is_users_module(name, id(sys.modules.get(name)))


@functools.lru_cache(4096)
def _is_users_module(name: str, address: int) -> bool:
    """Another module may take the name."""
    package = name.partition(".")[0]
    module = sys.modules.get(name) or sys.modules.get(package)
    if module is None or package == "epochless":
        return module is None and package not in sys.stdlib_module_names
    file = getattr(module, "__dict__", {}).get("__file__")
    if file is None and package != name:
        return is_users_module(package)
    file = file or next(iter(getattr(module, "__dict__", {}).get("__path__") or ()), None)
    return package not in sys.stdlib_module_names if file is None else not _is_installed(str(file))


def _is_installed(file: str) -> bool:
    """In one of Python's own folders, or listed by a package's metadata, as after `pip install --target`. An editable
    install lists none of its code."""
    paths = os.path.abspath(file), os.path.realpath(file)
    if any(path.startswith(_pythons_folders()) for path in paths):
        return True
    return any(path.startswith(_listed_in(folder)) for path in paths for folder in Path(path).parents)


@functools.cache
def _pythons_folders() -> tuple[str, ...]:
    folders = sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()
    return tuple(os.path.join(form(each), "") for each in folders for form in (os.path.abspath, os.path.realpath))


@functools.cache
def _listed_in(folder: Path) -> tuple[str, ...]:
    """The packages and modules that were installed there."""
    found = set()
    with contextlib.suppress(OSError):
        for record in folder.glob("*.dist-info/RECORD"):
            listed = (row[0].partition("/") for row in csv.reader(record.read_text("utf-8").splitlines()) if row)
            found |= {f"{folder}/{top}{slash}" for top, slash, _ in listed}
    return tuple(found)


def is_users(definition: type | types.FunctionType) -> bool:
    """A function belongs where it was written, whatever name a decorator has given it."""
    if isinstance(definition, types.FunctionType):
        return is_users_module(definition.__globals__.get("__name__"))
    return is_users_module(definition.__module__)
