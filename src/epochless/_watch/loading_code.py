"""The code that loading may run, and the variables that it reads.

It starts from the special methods of the user's classes in the graph, such as `__getitem__`, and from the functions
that the graph holds. It goes on to each method whose name that code mentions, and each function that it calls.
Installed libraries' code is followed only for the names of the methods that it may call.

Reads err on the side of too many. Writes excuse a change from being an edit, so they are taken only from code
that loading *surely* runs: the entry points, and what they call by a chain.
"""

import builtins
import collections
import functools
import numbers
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from epochless._watch import code, kinds, libraries
from epochless._watch.bytecode import KEY, Chain, Scope, Write, accesses_of
from epochless._watch.kinds import Kind
from epochless._watch.paths import ROOT, Path
from epochless._watch.variables import Anchor, Filled, Variable, VariableKey

_ENTRIES = frozenset({"__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward"})
_CONSTRUCTORS = frozenset({"__init__", "__new__", "__post_init__"})
_NEVER_LOADS = _CONSTRUCTORS | {
    *("__del__", "__repr__", "__str__", "__init_subclass__", "__class_getitem__", "__annotate__", "__annotate_func__"),
    *("__getstate__", "__setstate__", "__reduce__", "__reduce_ex__", "__copy__", "__deepcopy__"),
}
_LONGEST_CHAIN = 12  # steps; only a method that calls itself along a linked structure gets further


@dataclass
class Writes:
    """What loading code does to attributes, by their names. It is evidence of who made a change that was seen."""

    assigned: set[str] = field(default_factory=set)  # surely, through `self` or a variable
    counted: set[str] = field(default_factory=set)
    filled: set[str] = field(default_factory=set)
    perhaps_assigned: set[str] = field(default_factory=set)  # on any object, by any code that may run
    sets_any: bool = False

    def add(self, name: str, write: Write) -> None:
        if write is not Write.ASSIGNS:
            self.filled.add(name)
        if write in (Write.ASSIGNS, Write.COUNTS):
            self.assigned.add(name)
        if write is Write.COUNTS:
            self.counted.add(name)


class LoadingCode:
    """Collects variables as the walk reports classes and functions. `found` holds those that it has yet to visit."""

    def __init__(self) -> None:
        self.found: collections.deque[Variable] = collections.deque()
        self.functions: dict[types.FunctionType, None] = {}  # the user's
        self.classes: dict[type, None] = {}
        self.names: set[str] = {"state_dict", "load_state_dict"}  # of the attributes that the user's code reads
        self.writes = Writes()
        self._library_names: set[str] = set()
        self._reflects = False
        self._settled: tuple[int, ...] = ()
        self._members: dict[int, tuple[Any, dict[str, Any]]] = {}  # of classes and modules, not yet known to be read
        self._sure: set[types.FunctionType] = set()
        self._sure_names = set(_ENTRIES)
        self._methods: dict[str, list[types.FunctionType]] = collections.defaultdict(list)  # by name
        self._seen: set[VariableKey] = set()
        self._bound: set[tuple[types.FunctionType, VariableKey, bool]] = set()
        self._rebound: dict[tuple[int, str], set[Write]] = collections.defaultdict(set)  # by holder and step
        self._filled: dict[int, set[Write]] = collections.defaultdict(set)  # by value
        self._through_self: dict[tuple[str, str], set[Write]] = collections.defaultdict(set)  # by class and name

    def add_class(self, cls: type) -> None:
        """Of an object in the graph."""
        if cls not in self.classes:
            self.classes[cls] = None
            self._library_names |= _library_code(cls).names
            self._add_members(cls)
            read = getattr(cls, "__getitem__", None)
            if isinstance(read, types.FunctionType) and "__getitem__" not in self._members.get(id(cls), (0, ()))[1]:
                self._emit_code(cls, "__getitem__", read)  # a program may replace a library's
                self.add_function(read, sure=True)

    def add_held(self, holder: type | types.ModuleType) -> None:
        """A class or module that is itself a value, so that any code may read from it."""
        if isinstance(holder, types.ModuleType):
            if libraries.is_users_module(holder.__name__) and id(holder) not in self._members:
                self._members[id(holder)] = holder, dict(vars(holder))
        elif libraries.is_users(holder):
            is_new = holder not in self.classes
            self.add_class(holder)
            for name in _CONSTRUCTORS if is_new else ():
                self._add_methods(holder, name)

    def add_function(self, function: types.FunctionType, sure: bool) -> None:
        if not libraries.is_users(function) or (function in self.functions and (function in self._sure or not sure)):
            return
        self.functions[function] = None
        accesses = accesses_of(function.__code__)
        self.names |= accesses.names
        self._reflects |= accesses.reflects
        self.writes.perhaps_assigned |= accesses.stored
        self.writes.sets_any |= accesses.sets_any
        if sure:
            self._sure.add(function)
        for chain in accesses.chains:
            if chain.scope is Scope.LOCAL:
                self._note_local(function, chain) if sure else None
            elif (start := _start_of(function, chain)) is not None:
                first = (chain.name,) if chain.scope is Scope.GLOBAL else ()
                self._follow(start, chain._replace(steps=(*first, *chain.steps)), sure)
        for name in accesses.names & self._sure_names & self._methods.keys() if sure else ():
            for method in self._methods[name]:
                self.add_function(method, sure=True)

    def add_anchor(self, anchor: Any, path: Path, function: types.FunctionType, name: str | None) -> None:
        """An object that the function knows as `self`, or else by that name from an enclosing function."""
        start = Variable(Anchor.OBJECT, anchor, anchor, path)
        if name is not None:
            self._follow_local(start, function, name, sure=True)
        elif not self._follow_method(start, function, sure=True):
            self._emit(start)

    def settle(self) -> bool:
        """Take the methods and class attributes that the code now mentions. True if that gave new variables."""
        progress = len(self._members), len(self.names), len(self._library_names), self._reflects
        if progress == self._settled:
            return False
        while taken := [
            (holder, name, members.pop(name))
            for holder, members in list(self._members.values())
            for name in list(members)
            if self._may_be_read(holder, name, members[name])
        ]:
            for holder, name, member in taken:
                if isinstance(holder, types.ModuleType):
                    start = Variable(Anchor.GLOBALS, vars(holder), vars(holder), Path(ROOT, holder.__name__))
                    self._follow(start, Chain(Scope.GLOBAL, name, (name,)), sure=False)
                elif _is_routine(member):
                    self._add_methods(holder, name)
                elif not hasattr(type(member), "__get__"):
                    start = Variable(Anchor.CLASS, holder, holder, Path(ROOT, holder.__name__))
                    self._follow(start, Chain(Scope.LOCAL, name, (name,)), sure=False)
        self._settled = len(self._members), len(self.names), len(self._library_names), self._reflects
        return bool(self.found)

    def mark_filled(self, value: Any) -> None:
        """For a container that was seen to grow during a load."""
        self._filled[id(value)].add(Write.FILLS)

    def as_watched(self, holder: Any, step: str, value: Any) -> Any:
        """A variable's value, or a `Filled` in its place if loading writes there."""
        if isinstance(value, Filled):
            return value
        writes = {*self._rebound.get((id(holder), step), ()), *self._filled.get(id(value), ())}
        for base in (holder if isinstance(holder, type) else type(holder)).__mro__ if self._through_self else ():
            writes.update(self._through_self.get((base.__qualname__, step), ()))
        if hasattr(type(value), "__next__") or (Write.COUNTS in writes and isinstance(value, numbers.Number)):
            return Filled(value, tallies=True)
        if Write.ASSIGNS in writes and (isinstance(holder, types.CellType) or kinds.is_placeholder(value)):
            return Filled(value, tallies=True)
        if writes - {Write.ASSIGNS} and _can_be_filled(value):
            return Filled(value, tallies=bool(writes & {Write.COUNTS, Write.TALLIES}))
        return value

    def assigns(self, holder: Any, step: str) -> bool:
        return (id(holder), step) in self._rebound or step in self.writes.assigned

    def reads(self, name: str) -> bool:
        """Whether the user's code may read an attribute or a global of that name."""
        chains = (chain for function in self.functions for chain in accesses_of(function.__code__).chains)
        return self._reflects or name in self.names or any(chain.name == name and not chain.write for chain in chains)

    def library_stores(self) -> set[str]:
        """The attributes that libraries' methods in the graph assign while loading."""
        return _stored_by_libraries(frozenset(self.classes), frozenset(self.names))

    def _add_members(self, cls: type) -> None:
        if not issubclass(cls, kinds.ATOMS) and (bases := [base for base in cls.__mro__ if libraries.is_users(base)]):
            self._members[id(cls)] = cls, {name: item for base in reversed(bases) for name, item in vars(base).items()}

    def _may_be_read(self, holder: Any, name: str, member: Any) -> bool:
        if name.startswith("__") and name.endswith("__"):
            return isinstance(holder, type) and name not in _NEVER_LOADS and _is_routine(member)
        if name in self.names or name in _ENTRIES:
            return True
        if isinstance(holder, types.ModuleType):
            return self._reflects and name[0] != "_"
        if _is_routine(member):
            return self._reflects or name in self._library_names
        return (self._reflects and name[0] != "_") or name in _library_code(holder).names

    def _add_methods(self, cls: type, name: str) -> None:
        """Those that it overrides too, which `super()` reaches."""
        for base in filter(libraries.is_users, cls.__mro__):
            if isinstance(member := vars(base).get(name), functools.cached_property):
                self.writes.assigned.add(name)
            if member is not None and _is_routine(member):
                self._emit_code(base, name, member)
                for function in code.functions_in(member):
                    self._methods[name].append(function)
                    self.add_function(function, sure=name in self._sure_names)

    def _emit_code(self, cls: type, name: str, member: Any) -> None:
        path = Path(Path(ROOT, cls.__name__), name)
        self._emit(Variable(Anchor.CODE, cls, code.without_descriptor(member), path, (name,), (cls,)))

    def _emit(self, variable: Variable) -> None:
        if variable.key not in self._seen:
            self._seen.add(variable.key)
            self.found.append(variable)

    def _note_local(self, function: types.FunctionType, chain: Chain) -> None:
        """What a function that surely runs does through `self`, its other arguments and its closure."""
        parts = function.__code__
        if chain.name in parts.co_freevars and chain.write is not None:
            cell = (function.__closure__ or ())[parts.co_freevars.index(chain.name)]
            self._note_write(cell, chain.name, kinds.cell_value(cell), chain.steps, chain.write)
        elif chain.write is not None and chain.name in (defaults := kinds.defaults(function)):
            self._note_write(function, chain.name, defaults[chain.name], chain.steps, chain.write)
        if chain.name not in (*parts.co_varnames[: min(1, parts.co_argcount)], *parts.co_freevars):
            return
        if accesses_of(parts).uses_super:
            self._become_sure(function.__name__)
        for step in chain.steps:
            self._become_sure(step)
        steps, write = [step for step in chain.steps if step != "__class__"], chain.write
        if write is Write.CALLS:
            steps, write = steps[:-1], Write.FILLS
        elif write is not None and len(steps) > 1 and (steps[-1].startswith(KEY) or steps[-1] == "value"):
            steps, write = steps[:-1], Write.TALLIES if write is Write.COUNTS else Write.FILLS
        if write is not None and steps:
            self.writes.add(steps[-1], write)
            if len(steps) == 1:
                self._through_self[function.__qualname__.rpartition(".")[0], steps[0]].add(write)

    def _become_sure(self, name: str) -> None:
        if name not in self._sure_names:
            self._sure_names.add(name)
            for method in list(self._methods.get(name, ())):
                self.add_function(method, sure=True)

    def _note_write(self, holder: Any, step: str, value: Any, rest: tuple[str, ...], write: Write) -> None:
        """`rest` are the steps of the chain beyond the value."""
        if write in (Write.ASSIGNS, Write.COUNTS) and not rest:
            self._rebound[id(holder), step].add(write)
        elif len(rest) == (write not in (Write.FILLS, Write.TALLIES)):
            if write in (Write.ASSIGNS, Write.COUNTS):
                self._rebound[id(value), rest[0]].add(write)
            self._filled[id(value)].add(Write.TALLIES if write in (Write.COUNTS, Write.TALLIES) else Write.FILLS)

    def _follow(self, variable: Variable, chain: Chain, sure: bool) -> None:
        """Go along the chain for as long as its steps can be taken, and watch all of what is reached."""
        rest = chain.steps
        while rest and len(variable.steps) < _LONGEST_CHAIN and (further := variable.step(rest[0])) is not None:
            if further.is_of_the_class() and _is_routine(further.value):
                if self._follow_member(variable, further, sure):
                    return
                break
            if further.is_of_the_class() and hasattr(type(further.value), "__get__"):
                break
            variable, rest = further, rest[1:]
        if sure and chain.write is not None and variable.steps:
            self._note_write(variable.holders[-1], variable.steps[-1], variable.value, rest, chain.write)
        if sure:
            for name in rest:
                self._become_sure(name)
            for function in code.functions_in(variable.value):
                self.add_function(function, sure=True)
        if variable.steps or variable.kind is Anchor.OBJECT:
            self._emit(variable)

    def _follow_member(self, owner: Variable, member: Variable, sure: bool) -> bool:
        """A method or property of a variable's value. False if that value must be watched whole."""
        functions = list(code.functions_in(member.value))
        on_class = isinstance(owner.value, type)
        if not functions or not (libraries.is_users(functions[-1]) or isinstance(member.value, property)):
            return False
        self._emit_code(owner.value if on_class else type(owner.value), member.steps[-1], member.value)
        for function in functions:
            self.add_function(function, sure)
        if isinstance(member.value, staticmethod) or (on_class and not isinstance(member.value, classmethod)):
            return True
        if isinstance(member.value, functools.cached_property):
            return False
        return self._follow_method(owner, functions[0], sure)

    def _follow_method(self, owner: Variable, method: types.FunctionType, sure: bool) -> bool:
        *wrappers, function = code.functions_in(method)
        parts = function.__code__
        if not parts.co_argcount or accesses_of(parts).uses_super or any(w.__code__.co_argcount for w in wrappers):
            return False
        self._follow_local(owner, function, parts.co_varnames[0], sure)
        return True

    def _follow_local(self, owner: Variable, function: types.FunctionType, name: str, sure: bool) -> None:
        if (function, owner.key, sure) not in self._bound:
            self._bound.add((function, owner.key, sure))
            for chain in accesses_of(function.__code__).chains:
                if chain.scope is Scope.LOCAL and chain.name == name:
                    self._follow(owner, chain, sure)


def _start_of(function: types.FunctionType, chain: Chain) -> Variable | None:
    """None for a built-in name, and for a module that is not the user's."""
    namespace = function.__globals__
    if chain.scope is Scope.GLOBAL:
        is_built_in = chain.name not in namespace and chain.name in vars(builtins)
        return None if is_built_in else Variable(Anchor.GLOBALS, namespace, namespace, ROOT)
    module = sys.modules.get(chain.name) or sys.modules.get(f"{namespace.get('__package__')}.{chain.name}")
    if module is None or not libraries.is_users_module(module.__name__):
        return None
    return Variable(Anchor.GLOBALS, vars(module), vars(module), Path(ROOT, module.__name__))


def _is_routine(member: Any) -> bool:
    kinds_of_method = types.FunctionType, property, staticmethod, classmethod, functools.cached_property
    return isinstance(member, kinds_of_method) or (hasattr(type(member), "__get__") and callable(member))


def _can_be_filled(value: Any) -> bool:
    return bool(kinds.mutable_base(value)) or kinds.kind_of(type(value)) in (Kind.ARRAY, Kind.HANDLE, Kind.RESOURCE)


@dataclass(frozen=True)
class _LibraryCode:
    """The methods that a class has from installed libraries, and the names that they may call."""

    methods: tuple[types.FunctionType, ...]
    names: frozenset[str]


@functools.lru_cache(4096)
def _library_code(cls: type) -> _LibraryCode:
    bases = [base for base in cls.__mro__[:-1] if not libraries.is_users(base)]
    members = [(name, member) for base in bases for name, member in vars(base).items()]
    methods = [method for name, member in members if name not in _NEVER_LOADS for method in code.functions_in(member)]
    names = {name for method in methods for name in code.names_in(method)}
    return _LibraryCode(tuple(methods), frozenset(names.union(name for name, member in members if _is_routine(member))))


@functools.lru_cache(64)
def _stored_by_libraries(classes: frozenset[type], called: frozenset[str]) -> set[str]:
    def reached(names: set[str]) -> Iterator[types.FunctionType]:
        return (method for cls in classes for method in _library_code(cls).methods if method.__name__ in names)

    names: set[str] = set()
    new = {*called, *_ENTRIES, "__enter__", "__exit__"}
    while new:
        names |= new
        new = {name for method in reached(new) for name in code.names_in(method)} - names
    return {name for method in reached(names) for name in accesses_of(method.__code__).stored}
