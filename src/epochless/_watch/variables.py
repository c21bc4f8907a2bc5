"""Variables: what loading code reads that no walk through the dataset's attributes finds.

That is a module's globals, a class's attributes, and the attributes of an object that only a bound method or a
closure refers to. A variable is a chain of steps from one of those, its *anchor*, as far as the code names them.
So `CFG.size` is a variable, and `CFG.learning_rate` beside it is none.
"""

import collections
import enum
import functools
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from epochless._watch import kinds, libraries
from epochless._watch.bytecode import KEY
from epochless._watch.kinds import MISSING, Kind
from epochless._watch.paths import Path

VariableKey = tuple[int, tuple[str, ...]]


class Anchor(enum.Enum):
    """What a variable's steps start from."""

    GLOBALS = enum.auto()  # a function's `__globals__`
    CLASS = enum.auto()
    OBJECT = enum.auto()
    CODE = enum.auto()  # a class too, but the value is one of its methods


@dataclass(slots=True, eq=False)
class Variable:
    """A place that loading code reads, and what it held during one scan."""

    kind: Anchor
    anchor: Any
    value: Any
    path: Path
    steps: tuple[str, ...] = ()
    holders: tuple[Any, ...] = ()  # what each step is taken from, starting with the anchor
    getters: tuple[Callable[[], Any], ...] = ()  # these give the same objects until something on the way is rebound
    watched: Any = None  # the value, or what counts in its place

    @property
    def key(self) -> VariableKey:
        return id(self.anchor), self.steps

    def step(self, step: str) -> "Variable | None":
        """One step further, without running any code. None if the value can only be watched whole."""
        holder, name = self.value, step.removeprefix(KEY)
        is_globals = self.kind is Anchor.GLOBALS and not self.steps
        getters: list[Callable[[], Any]] = []
        places = [holder] if is_globals else _places(holder, step)
        if places is None:
            return None
        value = MISSING
        for place in places:
            getters.append(functools.partial(place.get, name, MISSING))
            if (value := getters[-1]()) is not MISSING:
                break
        if isinstance(value, types.MemberDescriptorType) and not isinstance(holder, type):
            getters.append(functools.partial(getattr, holder, name, MISSING))
            value = getters[-1]()
        elif value is MISSING and not is_globals and _computes_attributes(holder, step):
            return None
        path, steps = Path(self.path, name), (*self.steps, step)
        return Variable(self.kind, self.anchor, value, path, steps, (*self.holders, holder), (*self.getters, *getters))

    def current(self) -> Any:
        """The value now, if only the last step has been rebound."""
        found = Variable(self.kind, self.anchor, self.holders[-1], self.path, self.steps[:-1]).step(self.steps[-1])
        return MISSING if found is None else found.value

    def is_of_the_class(self) -> bool:
        """Whether the last step found the value in a class, where functions become methods."""
        holder = self.holders[-1]
        if isinstance(holder, dict | types.ModuleType):
            return False
        return isinstance(holder, type) or kinds.instance_dict(holder).get(self.steps[-1], MISSING) is not self.value


def _places(holder: Any, step: str) -> list[Any] | None:
    """The dicts in which Python looks the step up, in order."""
    cls = type(holder)
    if step.startswith(KEY):
        return [holder] if cls is dict else None
    if issubclass(cls, types.ModuleType):
        return [vars(holder)] if libraries.is_users_module(holder.__name__) else None
    if issubclass(cls, type):
        plain = libraries.is_users(holder) and not issubclass(holder, enum.Enum)
        return [vars(base) for base in holder.__mro__] if plain else None
    traits = libraries.traits_of(cls)
    if kinds.kind_of(cls) is not Kind.OBJECT or traits.adapted or hasattr(cls, "_epochless_parts_"):
        return None
    classes = [vars(base) for base in cls.__mro__]
    member = next((members[step] for members in classes if step in members), None)
    return classes if hasattr(type(member), "__set__") else [kinds.instance_dict(holder), *classes]


def _computes_attributes(holder: Any, step: str) -> bool:
    if isinstance(holder, types.ModuleType):
        return "__getattr__" in vars(holder)
    return not step.startswith(KEY) and (hasattr(type(holder), "__getattr__") or hasattr(type(holder), step))


def put(holder: Any, step: str, value: Any) -> None:
    """Set one step of a variable, or delete it if `value` is MISSING."""
    name = step.removeprefix(KEY)
    if type(holder) is dict:
        holder.pop(name, None) if value is MISSING else holder.__setitem__(name, value)
    elif not isinstance(holder, type):
        kinds.put_attribute(holder, name, value)
    elif value is not MISSING:
        type.__setattr__(holder, name, value)
    elif name in vars(holder):
        type.__delattr__(holder, name)


class Filled:
    """Counts in the place of a variable's value that loading itself fills, counts or opens.

    What is added to it or taken from it is no edit. Replacing an entry is one, unless loading `tallies` there.
    """

    __slots__ = "entries", "tallies", "value"

    def __init__(self, value: Any, tallies: bool) -> None:
        self.value, self.tallies = value, tallies
        self.entries = kinds.contents(value) if kinds.mutable_base(value) else None

    def _epochless_handle_(self) -> "Filled":
        return self

    def _epochless_digest_(self) -> bytes:
        return b""

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Filled):
            return False
        if self.tallies or other.tallies:
            return True
        if self.entries is None or other.entries is None:
            return self.value is other.value
        if isinstance(self.value, dict) and isinstance(other.value, dict):
            ours, theirs = (dict(zip(side[::2], side[1::2], strict=True)) for side in (self.entries, other.entries))
            pairs = [(value, theirs[key]) for key, value in ours.items() if key in theirs]
        elif isinstance(self.value, set | collections.deque) or len(self.entries) != len(other.entries):
            return True
        else:
            pairs = list(zip(self.entries, other.entries, strict=True))
        return all(this is None or that is None or kinds.same_atom(this, that) for this, that in pairs)
