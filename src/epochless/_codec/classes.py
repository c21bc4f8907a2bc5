"""References to classes that pickle cannot find by name: local ones, and those of a notebook.

Sending such a class by value with each sample would be slow, and the reader would get a copy of the class,
not the class. So a sample refers to it by its address in the process that defined it. Forked processes have
it at that address, and a spawned worker is told the address along with the class.
"""

import contextlib
import importlib
import sys
import weakref
from typing import Any

MAIN = "__main__", "__mp_main__"

_by_token: "weakref.WeakValueDictionary[int, type]" = weakref.WeakValueDictionary()
_tokens: "weakref.WeakKeyDictionary[type, int]" = weakref.WeakKeyDictionary()
_searched: set[tuple[int, str]] = set()


def by_name(module: str, qualname: str) -> Any:
    found: Any = sys.modules.get(module)
    for name in qualname.split("."):
        try:
            found = getattr(found, name, None)
        except TypeError:  # from a descriptor that works only on an instance
            return None
    return found


def token_of(cls: type) -> int:
    return _tokens.get(cls, id(cls))


def register(token: int, cls: type) -> None:
    _by_token[token] = cls
    _tokens[cls] = token


def reduce(cls: type) -> Any:
    if cls.__module__ == "builtins" or (
        cls.__module__ not in MAIN and by_name(cls.__module__, cls.__qualname__) is cls
    ):
        return NotImplemented
    return rebuild_class, (cls.__module__, cls.__qualname__, token_of(cls))


def rebuild_class(module: str, qualname: str, token: int) -> type:
    if token not in _by_token and (token, qualname) not in _searched:
        _search(token)
        if token not in _by_token:  # only then: a class that was found may die and leave its address to another
            _searched.add((token, qualname))
    found = _by_token.get(token)
    if found is not None and found.__qualname__ == qualname:
        return found
    if module not in sys.modules:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    found = by_name(module, qualname)
    if isinstance(found, type):
        return found
    for found in reversed(list(_tokens)) if module in MAIN and "<locals>" not in qualname else ():
        if found.__qualname__ == qualname:
            return found
    raise TypeError(f"the class {qualname} does not exist in this process; define it at the top level of a module")


def _search(token: int) -> None:
    pending, seen = [object], set()
    while pending:
        cls = pending.pop()
        if id(cls) == token:
            _by_token[token] = cls
            return
        if id(cls) not in seen:
            seen.add(id(cls))
            pending += type.__subclasses__(cls)
