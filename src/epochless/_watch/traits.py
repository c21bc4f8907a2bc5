"""What the libraries' files say of one class: which of its objects' state is no edit."""

import functools
import io
from collections.abc import Callable
from typing import Any

from epochless._code.authors import is_users, package_of
from epochless._libraries import library_of
from epochless._system.signals import ignoring_failure


class StandIn:
    """Counts in the place of an attribute's value, by what `describe` says of that value."""

    __slots__ = "describe", "value"

    def __init__(self, value: Any, describe: Callable[[Any], Any]) -> None:
        self.value, self.describe = value, describe


class Traits:
    """Of a class and all that it inherits from libraries."""

    def __init__(self, cls: type) -> None:
        bases = [base for base in cls.__mro__ if not is_users(base)]
        known = [(library_of(base), base.__name__) for base in bases]
        lazy = (
            name
            for base in bases
            if package_of(base) not in ("torch", "epochless")
            for name, member in vars(base).items()
            if isinstance(member, functools.cached_property)
        )

        def listed(table: str) -> frozenset[str]:
            return frozenset().union(*(getattr(library, table).get(name, ()) for library, name in known))

        self.users = is_users(cls) or cls.__name__ in ("Roots", "Namespace", "SimpleNamespace")  # the user fills it
        self.inner_state, self.derived = listed("inner_state").union(lazy), listed("derived")
        self.no_part_of_a_sample, self.loaded_lazily = listed("no_part_of_a_sample"), listed("loaded_lazily")
        self.is_client = not self.users and any(library.is_client for library, _ in known)
        self._made_on_demand = {name for library, _ in known for name in library.made_on_demand}
        self._stand_ins = {key: how for library, name in known for key, how in library.stand_ins.get(name, {}).items()}
        self.adapted = bool(self.inner_state or self._made_on_demand or self.no_part_of_a_sample)
        self.describe = next(filter(None, (library.descriptions.get(name) for library, name in known)), None)

    def visible(self, found: dict[str, Any]) -> dict[str, Any]:
        """An object's attributes without its inner state."""
        if not self.adapted:
            return found
        found = {name: value for name, value in found.items() if name not in self.inner_state}
        for name in self._made_on_demand:
            if found.get(name) is None or (type(found[name]) is dict and not found[name]):
                found.pop(name, None)
        for name, describe in self._stand_ins.items():
            if found.get(name) is not None:
                found[name] = StandIn(found[name], describe)
        return found


traits_of: Callable[[type], Traits] = functools.lru_cache(4096)(Traits)


def files_behind(handle: Any) -> list[str] | None:
    """Those that an open file or an SQLite connection reads. None for anything else."""
    with ignoring_failure():  # it may be closed, or another thread's
        if issubclass(type(handle), io.IOBase) and hasattr(handle, "name"):
            return [str(handle.name)] if "r" in getattr(handle, "mode", "r") else []
        if type(handle).__module__ == "sqlite3" and type(handle).__name__ in ("Connection", "Cursor"):
            return [row[2] for row in getattr(handle, "connection", handle).execute("PRAGMA database_list")]
    return None
