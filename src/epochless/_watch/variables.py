"""Variables: what loading code reads that no walk through the dataset's attributes finds.

That is a module's globals, a class's attributes, and the attributes of an object that only a bound method or a
closure refers to. A variable is a chain of steps from one of those, its *anchor*, as far as the code names them.
So `CFG.size` is a variable, and `CFG.learning_rate` beside it is none.
"""

import enum
import functools
import itertools
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from epochless._code.authors import is_users, is_users_module
from epochless._code.bytecode import KEY
from epochless._watch import kinds
from epochless._watch.kinds import MISSING, Kind
from epochless._watch.paths import Path
from epochless._watch.traits import traits_of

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
            getters.append(
                functools.partial(dict.get if isinstance(place, dict) else type(place).get, place, name, MISSING)
            )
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

    def getter(self) -> Callable[[], Any]:
        """`current`, in a quicker form where there is only one place to look."""
        return self.getters[-1] if len(self.getters) == len(self.steps) and self.value is not MISSING else self.current

    def is_of_the_class(self) -> bool:
        """Whether the last step found the value in a class, where functions become methods."""
        holder = self.holders[-1]
        if isinstance(holder, dict | types.ModuleType | types.FunctionType):
            return False
        return isinstance(holder, type) or kinds.instance_dict(holder).get(self.steps[-1], MISSING) is not self.value


def _places(holder: Any, step: str) -> list[Any] | None:
    """The dicts in which Python looks the step up, in order."""
    cls = type(holder)
    if issubclass(cls, dict):
        return _places_in_a_dict(holder, step)
    if step.startswith(KEY):
        return None
    if cls is types.FunctionType:
        return [vars(holder)] if is_users(holder) and step in vars(holder) else None
    if issubclass(cls, types.ModuleType):
        return [vars(holder)] if is_users_module(holder.__name__) else None
    if issubclass(cls, type):
        plain = is_users(holder) and not issubclass(holder, enum.Enum)
        return [vars(base) for base in holder.__mro__] if plain else None
    traits = traits_of(cls)
    if kinds.kind_of(cls) is not Kind.OBJECT or traits.adapted or hasattr(cls, "_epochless_parts_"):
        return None
    classes = [vars(base) for base in cls.__mro__]
    member = next((members[step] for members in classes if step in members), None)
    return classes if hasattr(type(member), "__set__") else [kinds.instance_dict(holder), *classes]


def _places_in_a_dict(holder: dict[Any, Any], step: str) -> list[Any] | None:
    """Configurations such as EasyDict's have their items as attributes too."""
    cls, name = type(holder), step.removeprefix(KEY)
    if cls is dict:
        return [holder] if step != name else None
    if not dict.__contains__(holder, name) or cls.__getitem__ is not dict.__getitem__:
        return None
    return [holder] if step != name else None if hasattr(cls, name) else [kinds.instance_dict(holder), holder]


def _computes_attributes(holder: Any, step: str) -> bool:
    if isinstance(holder, types.ModuleType):
        return "__getattr__" in vars(holder)
    return not step.startswith(KEY) and (hasattr(type(holder), "__getattr__") or hasattr(type(holder), step))


def put(holder: Any, step: str, value: Any) -> None:
    """Set one step of a variable, or delete it if `value` is MISSING."""
    name = step.removeprefix(KEY)
    if isinstance(holder, dict):
        is_attribute = step == name and name in kinds.instance_dict(holder)
        place = kinds.instance_dict(holder) if is_attribute else holder
        dict.pop(place, name, None) if value is MISSING else dict.__setitem__(place, name, value)
    elif not isinstance(holder, type):
        kinds.put_attribute(holder, name, value)
    elif value is not MISSING:
        type.__setattr__(holder, name, value)
    elif name in vars(holder):
        type.__delattr__(holder, name)


class Use(enum.Enum):
    """What a value that loading writes to is for, which decides what an edit to it is."""

    IGNORED = enum.auto()  # a counter, a log, a handle: nothing is
    ITERATOR = enum.auto()  # replacing it is
    MEMO = enum.auto()  # replacing an entry is, or replacing it with another that has entries
    TABLE = enum.auto()  # that too, and adding or removing an entry outside a load


class Filled:
    """Counts in the place of a value that loading itself writes to. It is not walked, sent at a start, or digested."""

    __slots__ = "edited", "entries", "size", "use", "value"

    def __init__(self, value: Any, use: Use) -> None:
        self.value, self.use, self.edited = value, use, False
        self.entries = kinds.contents(value) if kinds.mutable_base(value) else None
        self.size = length_of(value)

    def follow_a_load(self, size_before: int) -> None:
        """Take in what a load has added, so that replacing it later shows. It costs no more than those entries."""
        value, size = self.value, length_of(self.value)
        self.edited |= self.use is Use.TABLE and size_before != self.size
        base, grown = kinds.mutable_base(value), size - self.size
        if self.entries is not None and grown > 0 and base in (dict, list):
            tail = itertools.islice(reversed(base.items(value)) if base is dict else base.__reversed__(value), grown)
            added = list(tail)[::-1]
            self.entries += itertools.chain.from_iterable(added) if base is dict else added
        elif grown and base is not set:
            self.entries = kinds.contents(value)
        self.size = size

    def _epochless_handle_(self) -> "Filled":
        return self

    def _epochless_digest_(self) -> bytes:
        return b""

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        """Whether `other`, which is later, shows no edit."""
        if not isinstance(other, Filled) or self.edited:
            return False
        if self.use is Use.IGNORED or other.use is Use.IGNORED:
            return self.use is other.use
        if self.value is not other.value:
            return other.use is Use.MEMO and other.entries == []
        if self.entries is None or other.entries is None:
            return True
        if self.use is Use.TABLE and self.size != other.size:
            return False
        if isinstance(self.value, dict):
            ours, theirs = (dict(zip(side[::2], side[1::2], strict=True)) for side in (self.entries, other.entries))
            pairs = [(value, theirs[key]) for key, value in ours.items() if key in theirs]
        else:
            pairs = (
                []
                if isinstance(self.value, set) or self.size != other.size
                else list(zip(self.entries, other.entries, strict=False))
            )
        return all(this is None or that is None or kinds.same_atom(this, that) for this, that in pairs)


def length_of(value: Any) -> int:
    """Of a built-in container, and 0 for anything else."""
    base = kinds.mutable_base(value)
    return 0 if base is None else int(base.__len__(value))
