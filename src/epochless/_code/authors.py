"""Whose code something is: the program's own, or Python's or an installed package's."""

import functools
import sys
import sysconfig
import types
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
    return "/site-packages/" in file or "/dist-packages/" in file or file.startswith(sysconfig.get_path("stdlib"))


def is_users(definition: type | types.FunctionType) -> bool:
    """A function belongs where it was written, whatever name a decorator has given it."""
    if isinstance(definition, types.FunctionType):
        return is_users_module(definition.__globals__.get("__name__"))
    return is_users_module(definition.__module__)
