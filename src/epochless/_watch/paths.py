"""Where a value is found, starting from the roots, and how the user leaves some of those places out."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType, MappingProxyType
from typing import Any

import torch

Step = str | int  # an attribute's name or a child's position

_LONGEST_SHOWN = 8  # steps


class Path:
    """The steps from the roots to a value. It links to its parent, so a deep one costs no more than a short one."""

    __slots__ = "parent", "step"

    def __init__(self, parent: "Path | None", step: Step) -> None:
        self.parent, self.step = parent, step

    def steps(self) -> list[Step]:
        steps, path = [], self
        while path.parent is not None:
            steps.append(path.step)
            path = path.parent
        return steps[::-1]

    def names(self, most: int = -1) -> tuple[str, ...]:
        """The attributes along the path, or the last `most` of them."""
        names: list[str] = []
        path = self
        while path.parent is not None and len(names) != most:
            if isinstance(path.step, str):
                names.append(path.step)
            path = path.parent
        return tuple(reversed(names))

    def attribute(self) -> "Path":
        """The path of the attribute that holds this."""
        path = self
        while isinstance(path.step, int) and path.parent is not None:
            path = path.parent
        return path

    def shown(self) -> str:
        """For a message, however long the path is."""
        steps = self.steps()
        return _spell(steps[:_LONGEST_SHOWN]) + "..." * (len(steps) > _LONGEST_SHOWN)

    def __str__(self) -> str:
        """Seeds and checkpoints depend on this spelling."""
        return _spell(self.steps())


def _spell(steps: list[Step]) -> str:
    return "".join(f".{step}" if isinstance(step, str) else f"[{step}]" for step in steps).lstrip(".")


ROOT = Path(None, "")


class Roots:
    """Holds what is watched, so that replacing one of those things is an edit like any other."""

    def __init__(self, **watched: Any) -> None:
        vars(self).update(watched)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)

    def _epochless_parts_(self) -> Iterable[str]:
        return vars(self)


class AttributeFilter:
    """Says what a walk leaves out. This one leaves out nothing."""

    heads: Mapping[FunctionType, Sequence[FunctionType]] = MappingProxyType({})  # the parts of functions that count
    sees_through_caches = False  # a cached dataset's source then has the cache's own path

    def attributes(self, owner: Any, path: Path, found: dict[str, Any]) -> dict[str, Any]:
        """Those of an object's attributes that count. `found` is shared, and must not be changed."""
        return found

    def watches(self, path: Path, value: Any) -> bool:
        """Whether a variable counts."""
        return True

    def variable(self, path: Path, watched: Any) -> Any:
        """What counts as its value."""
        return watched


EVERYTHING = AttributeFilter()


@dataclass(frozen=True)
class Excluded(AttributeFilter):
    """Leaves out what the user named in `ignore=` or `unwatched=`.

    "table" is that attribute of a root or of any dataset inside one, or a variable of that name. "reader.handle"
    and "CFG.size" go deeper.
    """

    names: frozenset[tuple[str, ...]]

    @classmethod
    def parse(cls, names: str | Iterable[str] | None, option: str) -> "Excluded":
        given: Any = names.replace(",", " ").split() if isinstance(names, str) else () if names is None else names
        listed = list(given) if isinstance(given, Iterable) else [given]
        if not all(isinstance(name, str) and name.strip() for name in listed):
            raise TypeError(f'{option}= takes attribute names, such as {option}=["handle"], not {names!r}.')
        return cls(frozenset(tuple(name.strip().removeprefix("self.").split(".")) for name in listed))

    def attributes(self, owner: Any, path: Path, found: dict[str, Any]) -> dict[str, Any]:
        for *owners, name in self.names if path is not ROOT else ():
            if name in found and (path.names(len(owners)) == tuple(owners) if owners else _is_outermost(owner, path)):
                found = {key: item for key, item in found.items() if key != name}
        return found

    def watches(self, path: Path, value: Any) -> bool:
        trail = path.names() if self.names else ()
        return not any(trail[at : at + len(name)] == name for name in self.names for at in range(len(trail)))


def _is_outermost(owner: Any, path: Path) -> bool:
    is_dataset = issubclass(type(owner), torch.utils.data.Dataset) or hasattr(type(owner), "__getitem__")
    return is_dataset or len(path.names(2)) == 1


def name_to_exclude(path: Path) -> str:
    """How the user names this attribute in `ignore=` or `unwatched=`. Of a very deep one, an attribute above it."""
    names = list(path.names())
    while len(names) > 1 and names[0] in ("dataset", "datasets", "collate_fn", "worker_init_fn"):
        del names[0]
    return ".".join(names[:_LONGEST_SHOWN])
