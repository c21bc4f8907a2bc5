"""The code that loading may run, and the variables that it reads.

It starts from the special methods of the user's classes in the graph, such as `__getitem__`, and from the functions
that the graph holds. It goes on to each method whose name that code mentions, and each function that it calls.
Installed libraries' code is followed only for the names of the methods that it may call.

Reads err on the side of too many. Writes excuse a change from being an edit, so they are taken only from code
that loading *surely* runs: the entry points, and what they call by a chain.
"""

import builtins
import collections
import contextlib
import functools
import importlib.util
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from epochless._code import code
from epochless._code.authors import is_users, is_users_module
from epochless._code.bytecode import KEY, METHODS, Access, Accesses, Chain, Scope, accesses_of
from epochless._watch import kinds
from epochless._watch.kinds import Kind
from epochless._watch.paths import ROOT, Path
from epochless._watch.variables import Anchor, Filled, Use, Variable, VariableKey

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

    def add(self, name: str, access: Access) -> None:
        if access not in (Access.READS, Access.ASSIGNS):
            self.filled.add(name)
        if access in (Access.ASSIGNS, Access.COUNTS):
            self.assigned.add(name)
        if access is Access.COUNTS:
            self.counted.add(name)


class ComputedGlobals:
    """Stands for what `globals()` gives access to, which no reading of the code can tell."""


_COMPUTED = ComputedGlobals()


class LoadingCode:
    """Collects variables as the walk reports classes and functions. `found` holds those that it has yet to visit."""

    def __init__(self, heads: Mapping[types.FunctionType, Sequence[types.FunctionType]]) -> None:
        """Of the functions in `heads`, only those parts count."""
        self._heads = heads
        self.found: collections.deque[Variable] = collections.deque()
        self.functions: dict[types.FunctionType, None] = {}  # the user's
        self.classes: dict[type, None] = {}
        self.names: set[str] = {"state_dict", "load_state_dict"}  # of the attributes that the user's code reads
        self.defined: dict[type, frozenset[str]] = {}  # the names in each class of the user's
        self.writes = Writes()
        self.library_names: set[str] = set()
        self.reflects = False
        self._settled: tuple[int, ...] = ()
        self._members: dict[int, tuple[Any, dict[str, Any]]] = {}  # of classes and modules, not yet known to be read
        self._sure: set[types.FunctionType] = set()
        self._sure_names = set(_ENTRIES)
        self._methods: dict[str, list[types.FunctionType]] = collections.defaultdict(list)  # by name
        self._seen: set[VariableKey] = set()
        self._bound: set[tuple[types.FunctionType, VariableKey, bool]] = set()
        self._by_place: dict[tuple[int, str], set[Access]] = collections.defaultdict(set)  # by holder and step
        self._by_value: dict[int, set[Access]] = collections.defaultdict(set)
        self._through_self: dict[tuple[str, str], set[Access]] = collections.defaultdict(set)  # by class and name
        self._seen_filled: dict[int, Use] = {}

    def add_class(self, cls: type) -> None:
        """Of an object in the graph."""
        if cls not in self.classes:
            self.classes[cls] = None
            self.library_names |= _library_code(cls).names
            self._add_members(cls)
            read = getattr(cls, "__getitem__", None)
            if isinstance(read, types.FunctionType) and "__getitem__" not in self._members.get(id(cls), (0, ()))[1]:
                self._emit_code(cls, "__getitem__", read)  # a program may replace a library's
                self.add_function(read, sure=True)

    def add_held(self, holder: type | types.ModuleType) -> None:
        """A class or module that is itself a value, so that any code may read from it."""
        if isinstance(holder, types.ModuleType):
            if is_users_module(holder.__name__) and id(holder) not in self._members:
                self._members[id(holder)] = holder, dict(vars(holder))
        elif is_users(holder):
            is_new = holder not in self.classes
            self.add_class(holder)
            for name in _CONSTRUCTORS if is_new else ():
                self._add_methods(holder, name)

    def add_function(self, function: types.FunctionType, sure: bool) -> None:
        if not is_users(function) or (function in self.functions and (function in self._sure or not sure)):
            return
        self.functions[function] = None
        if sure:
            self._sure.add(function)
        for part in self._heads.get(function, (function,)):
            self._add_accesses(function, accesses_of(part.__code__), sure)

    def _add_accesses(self, function: types.FunctionType, accesses: Accesses, sure: bool) -> None:
        self.names |= accesses.names
        self.reflects |= accesses.reflects
        self.writes.perhaps_assigned |= accesses.stored
        self.writes.sets_any |= accesses.sets_any
        for chain in accesses.chains:
            if chain.scope is Scope.LOCAL:
                self._note_local(function, chain, sure)
            elif chain[:2] == (Scope.GLOBAL, "globals") and "globals" not in function.__globals__:
                namespace = function.__globals__
                self._emit(
                    Variable(Anchor.CODE, namespace, _COMPUTED, Path(ROOT, "globals"), ("globals",), (namespace,))
                )
            elif (start := _start_of(function, chain)) is not None:
                first = (chain.name,) if chain.scope is Scope.GLOBAL else ()
                self._follow(start, chain._replace(steps=(*first, *chain.steps)), sure)
                if chain.scope is Scope.IMPORT and not chain.steps:
                    self.add_held(sys.modules[start.anchor["__name__"]])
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
        progress = len(self._members), len(self.names), len(self.library_names), self.reflects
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
                    if (variable := start.step(name)) is not None:
                        self._emit(variable)
                elif not isinstance(member, types.MemberDescriptorType | types.GetSetDescriptorType):
                    self._emit_code(holder, name, member)
        self._settled = len(self._members), len(self.names), len(self.library_names), self.reflects
        return bool(self.found)

    def mark_filled(self, filled: Filled) -> None:
        """For a container that was seen to grow or shrink during a load."""
        self._seen_filled[id(filled.value)] = filled.use

    def as_watched(self, holder: Any, step: str, value: Any) -> Any:
        """A variable's value, or a `Filled` in its place if loading writes there."""
        if isinstance(value, Filled):
            return value
        accesses = {*self._by_place.get((id(holder), step), ()), *self._by_value.get(id(value), ())}
        for base in (holder if isinstance(holder, type) else type(holder)).__mro__ if self._through_self else ():
            accesses.update(self._through_self.get((base.__qualname__, step), ()))
        use = _use_of(value, accesses) or self._seen_filled.get(id(value))
        return value if use is None else Filled(value, use)

    def assigns(self, holder: Any, step: str) -> bool:
        accesses = self._by_place.get((id(holder), step), ())
        return Access.ASSIGNS in accesses or Access.COUNTS in accesses or step in self.writes.assigned

    def writes_to(self, value: Any) -> bool:
        return bool(self._by_value.get(id(value), set()) - {Access.READS})

    def reads(self, name: str) -> bool:
        """Whether the user's code may read an attribute or a global of that name."""
        chains = (chain for function in self.functions for chain in accesses_of(function.__code__).chains)
        return (
            self.reflects
            or name in self.names
            or any(chain.name == name and chain.access is Access.READS for chain in chains)
        )

    def library_stores(self) -> set[str]:
        """The attributes that libraries' methods in the graph assign while loading."""
        return _stored_by_libraries(frozenset(self.classes), frozenset(self.names))

    def _add_members(self, cls: type) -> None:
        if not issubclass(cls, kinds.ATOMS) and (bases := [base for base in cls.__mro__ if is_users(base)]):
            self.defined.update({base: frozenset(vars(base)) for base in bases})
            self._members[id(cls)] = cls, {name: item for base in reversed(bases) for name, item in vars(base).items()}

    def _may_be_read(self, holder: Any, name: str, member: Any) -> bool:
        if name.startswith("__") and name.endswith("__"):
            return isinstance(holder, type) and name not in _NEVER_LOADS and _is_routine(member)
        if name in self.names or name in _ENTRIES:
            return True
        if isinstance(holder, types.ModuleType):
            return self.reflects and name[0] != "_"
        if _is_routine(member):
            return self.reflects or name in self.library_names
        return (self.reflects and not name.startswith(("_abc_", "_is_"))) or name in _library_code(holder).names

    def _add_methods(self, cls: type, name: str) -> None:
        """Those that it overrides too, which `super()` reaches."""
        for base in filter(is_users, cls.__mro__):
            if isinstance(member := vars(base).get(name), functools.cached_property):
                self.writes.assigned.add(name)
            if member is not None and _is_routine(member):
                self._emit_code(base, name, member, cls)
                for function in code.functions_in(member):
                    self._methods[name].append(function)
                    self.add_function(function, sure=name in self._sure_names)

    def _emit_code(self, cls: type, name: str, member: Any, inherited_by: type | None = None) -> None:
        path, value = Path(Path(ROOT, cls.__name__), name), code.without_descriptor(member)
        bases = filter(is_users, (inherited_by or cls).__mro__)
        getters = tuple(functools.partial(vars(base).get, name) for base in bases)
        self._emit(Variable(Anchor.CODE, cls, value, path, (name,), (cls,), (*getters, lambda: value)))

    def _emit(self, variable: Variable) -> None:
        if variable.key not in self._seen:
            self._seen.add(variable.key)
            self.found.append(variable)

    def _note_local(self, function: types.FunctionType, chain: Chain, sure: bool) -> None:
        """What a function does through `self`, its defaults and its closure."""
        parts, access = function.__code__, chain.access if sure else Access.READS
        if chain.name in parts.co_freevars:
            cell = (function.__closure__ or ())[parts.co_freevars.index(chain.name)]
            self._note(cell, chain.name, kinds.cell_value(cell), chain.steps, access)
        elif chain.name in (defaults := kinds.defaults(function)):
            self._note(function, chain.name, defaults[chain.name], chain.steps, access)
        if chain.name not in (*parts.co_varnames[: min(1, parts.co_argcount)], *parts.co_freevars):
            return
        for name in (*chain.steps, *[function.__name__] * accesses_of(parts).uses_super) if sure else ():
            self._become_sure(name)
        steps = [step for step in chain.steps if step != "__class__"]
        if access in METHODS:
            steps = steps[:-1]
        elif access is not Access.READS and len(steps) > 1 and (steps[-1].startswith(KEY) or steps[-1] == "value"):
            steps, access = steps[:-1], Access.TALLIES if access is Access.COUNTS else Access.DEFAULTS
        if steps:
            self.writes.add(steps[-1], access)
            owner = function.__qualname__.rpartition(".")[0]
            self._through_self[owner, steps[0]].add(access if len(steps) == 1 else Access.READS)

    def _become_sure(self, name: str) -> None:
        if name not in self._sure_names:
            self._sure_names.add(name)
            for method in list(self._methods.get(name, ())):
                self.add_function(method, sure=True)

    def _note(self, holder: Any, step: str, value: Any, rest: tuple[str, ...], access: Access) -> None:
        """`rest` are the steps of the chain beyond the value."""
        rebinds = access in (Access.ASSIGNS, Access.COUNTS)
        if rebinds and len(rest) == 1:  # inside something that is watched whole
            self._by_place[id(value), rest[0]].add(access)
            self._by_value[id(value)].add(Access.TALLIES if access is Access.COUNTS else Access.DEFAULTS)
        elif rebinds and not rest:
            self._by_place[id(holder), step].add(access)
        elif access is not Access.READS and len(rest) == (access in METHODS):
            self._by_value[id(value)].add(access)
        else:
            self._by_place[id(holder), step].add(Access.READS)
            if kinds.kind_of(type(value)) is not Kind.ATOM:
                self._by_value[id(value)].add(Access.READS)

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
        if variable.steps:
            access = chain.access if sure else Access.READS
            self._note(variable.holders[-1], variable.steps[-1], variable.value, rest, access)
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
        if not functions or not (is_users(functions[-1]) or isinstance(member.value, property)):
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
    module = None
    with contextlib.suppress(ImportError):
        module = sys.modules.get(importlib.util.resolve_name(chain.name, namespace.get("__package__")))
    if module is None or not is_users_module(module.__name__):
        return None
    return Variable(Anchor.GLOBALS, vars(module), vars(module), Path(ROOT, module.__name__))


def _is_routine(member: Any) -> bool:
    kinds_of_method = types.FunctionType, property, staticmethod, classmethod, functools.cached_property
    return isinstance(member, kinds_of_method) or (hasattr(type(member), "__get__") and callable(member))


def _use_of(value: Any, accesses: set[Access]) -> Use | None:
    """None for a value that is watched like any other, though loading may write to it."""
    is_read, kind = bool(accesses & {Access.READS, Access.TAKES, Access.REMEMBERS}), kinds.kind_of(type(value))
    if accesses & {Access.ASSIGNS, Access.COUNTS} and (not is_read or kinds.is_placeholder(value)):
        return Use.IGNORED
    if hasattr(type(value), "__next__"):
        return Use.ITERATOR
    if kind is Kind.ARRAY:
        if Access.TALLIES in accesses or (accesses & {Access.ALTERS, Access.DEFAULTS, Access.STORES} and not is_read):
            return Use.IGNORED
        return Use.MEMO if Access.STORES in accesses else None
    if not (kinds.mutable_base(value) or kind in (Kind.HANDLE, Kind.RESOURCE)):
        return None
    if Access.TALLIES in accesses or (accesses & {Access.ADDS, Access.DEFAULTS, Access.STORES} and not is_read):
        return Use.IGNORED
    writes_elsewhere = kind is not Kind.COMPOSITE and accesses - {Access.READS, Access.ASSIGNS}  # a SharedDict, say
    return Use.MEMO if accesses & {Access.STORES, Access.REMEMBERS} or writes_elsewhere else None


@dataclass(frozen=True)
class _LibraryCode:
    """The methods that a class has from installed libraries, and the names that they may call."""

    methods: tuple[types.FunctionType, ...]
    names: frozenset[str]


@functools.lru_cache(4096)
def _library_code(cls: type) -> _LibraryCode:
    bases = [base for base in cls.__mro__[:-1] if not is_users(base)]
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
