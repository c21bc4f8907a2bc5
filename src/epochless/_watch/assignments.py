"""Giving a variable the trainer's value in another process.

A worker that is not forked imports the user's modules anew, and so starts with the values that they have on import.
Functions that reached it by value have globals of their own, which are assigned too.
"""

import collections
import importlib
import sys
import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from epochless._code import code
from epochless._codec import classes
from epochless._system.signals import ignoring_failure
from epochless._transfer.pickler import Pickled, WorkerPickler, travels_by_handle
from epochless._watch import buffers, kinds, variables
from epochless._watch.buffers import Place
from epochless._watch.compare import same_value
from epochless._watch.kinds import MISSING, Kind
from epochless._watch.paths import ROOT
from epochless._watch.variables import Anchor, Filled, Variable
from epochless._watch.walk import Graph

_finalizable: dict[int, Any] = {}
_counterparts: dict[int, Any] = {}  # in a worker, by the address of the trainer's object


def keep_from_finalizing(values: Iterable[Any]) -> None:
    """A copy's `__del__` would tidy up, say a scratch folder, while the trainer's object is still in use."""
    for value in values:
        if isinstance(getattr(type(value), "__del__", None), types.FunctionType):
            _finalizable[id(value)] = value


@dataclass(frozen=True)
class _Holder:
    """Names what a step is taken from: a module, a class, or one of the trainer's objects."""

    module: str
    qualname: str | None = None
    token: int = 0
    address: int | None = None  # of an object

    @classmethod
    def of(cls, holder: Any) -> "_Holder":
        if isinstance(holder, types.ModuleType):
            return cls(holder.__name__)
        kind = holder if isinstance(holder, type) else type(holder)
        return cls(kind.__module__, kind.__qualname__, classes.token_of(kind), None if kind is holder else id(holder))

    def find(self, present: Any, at_start: bool) -> Any:
        """An object keeps standing for one of the trainer's, so that two names for one stay two names for one, and
        a name that the trainer has bound to another gets a copy."""
        if self.qualname is None:
            return importlib.import_module(self.module)
        if (self.module, self.qualname) == ("builtins", "function"):
            return present
        kind = classes.rebuild_class(self.module, self.qualname, self.token)
        if self.address is None:
            return kind
        if type(found := _counterparts.get(self.address)) is not kind:
            is_free = at_start and not any(present is taken for taken in _counterparts.values())
            is_it = type(present) is kind and (is_free or id(present) == self.address)
            found = _counterparts[self.address] = present if is_it else _shallow_copy(present, kind)
        return found


def _shallow_copy(present: Any, kind: type) -> Any:
    base = next(
        base for base in (collections.OrderedDict, dict, types.SimpleNamespace, object) if issubclass(kind, base)
    )
    copy: Any = base.__new__(kind)
    keep_from_finalizing([present, copy])
    if type(present) is kind:
        if issubclass(kind, dict):
            kinds.refill(copy, kinds.contents(present))
        if kinds.instance_dict(present) is present:
            object.__setattr__(copy, "__dict__", copy)
        for name, value in kinds.attributes(present).items():
            kinds.put_attribute(copy, name, value)
    return copy


@dataclass(frozen=True)
class Assignment:
    """One variable and its value, in a form that another process understands."""

    kind: Anchor
    anchor: Any  # a module's name, a class's `_Holder`, or the object itself
    steps: tuple[str, ...]
    holders: tuple[_Holder, ...]  # of each step but the first
    value: Any

    @classmethod
    def of(cls, variable: Variable) -> "Assignment":
        anchor = variable.anchor
        if variable.kind is not Anchor.OBJECT:
            anchor = anchor.get("__name__") if variable.kind is Anchor.GLOBALS else _Holder.of(anchor)
        return cls(variable.kind, anchor, variable.steps, tuple(map(_Holder.of, variable.holders[1:])), variable.value)

    def apply(self, functions: Iterable[types.FunctionType], at_start: bool = False) -> None:
        """`functions` are those that this process is known to load with."""
        for anchor in self._anchors(functions):
            place = Variable(self.kind, anchor, anchor, ROOT)
            for step, holder in zip(self.steps, self.holders, strict=False):
                present = _value_at(place, step)
                if (found := holder.find(present, at_start)) is not present:
                    variables.put(place.value, step, found)
                place = Variable(self.kind, anchor, found, ROOT, (step,))
            own = _value_at(place, self.steps[-1])
            if own is not self.value and not (at_start and same_value(own, self.value)):
                keep_from_finalizing([own])
                variables.put(place.value, self.steps[-1], self.value)

    def _anchors(self, functions: Iterable[types.FunctionType]) -> list[Any]:
        if self.kind is not Anchor.GLOBALS:
            return [self.anchor.find(None, False) if self.kind is Anchor.CLASS else self.anchor]
        names = classes.MAIN if self.anchor in classes.MAIN else (self.anchor,)
        found = [function.__globals__ for function in functions]
        with ignoring_failure():  # code that came by value may have no module here
            found.append(vars(importlib.import_module(names[0])))
        if self.anchor in classes.MAIN:
            found += _globals_of_main()
        return list({id(each): each for each in found if each.get("__name__") in names}.values())


def _value_at(place: Variable, step: str) -> Any:
    found = place.step(step)
    return MISSING if found is None else found.value


def _globals_of_main() -> Iterable[dict[str, Any]]:
    """multiprocessing runs the script in one namespace, and gives the module a copy of it."""
    for value in list(vars(sys.modules["__main__"]).values()):
        if isinstance(value, type | types.FunctionType) and value.__module__ in classes.MAIN:
            for member in vars(value).values() if isinstance(value, type) else (value,):
                yield from (function.__globals__ for function in code.functions_in(member))


def for_new_process(graph: Graph) -> list[Pickled]:
    """The variables, each pickled alone. The process keeps its own value of one that cannot be."""
    found = []
    for variable in graph.variables.values():
        if variable.kind in (Anchor.GLOBALS, Anchor.CLASS) and _is_worth_sending(variable):
            with ignoring_failure():
                found.append(WorkerPickler().ship(Assignment.of(variable)))
    return found


def _is_worth_sending(variable: Variable) -> bool:
    value = variable.value
    if isinstance(variable.watched, Filled) or value is MISSING or is_definition(variable):
        return False
    if kinds.kind_of(type(value)) is Kind.ARRAY and not travels_by_handle(value):  # pickling would read the file
        location = buffers.Locator().locate(buffers.as_array(value))
        return location.place is not Place.FILE or location.writable
    return True


def is_definition(variable: Variable) -> bool:
    """Whether `import`, `def` or `class` has bound it, so that it is code and not a setting."""
    value = variable.value
    if variable.kind is Anchor.CODE or isinstance(value, types.ModuleType):
        return True
    return callable(value) and getattr(value, "__name__", None) == variable.steps[-1]


def take_on_start(load: Callable[[], Assignment], functions: Iterable[types.FunctionType] = ()) -> None:
    """In the new process, where `load()` unpickles one variable. Where the process has an equal value it keeps that,
    with its own generators' states and whatever else refers to it."""
    with ignoring_failure():  # it then keeps its own, as a worker of torch's does
        assignment = load()
        keep_from_finalizing([assignment.value])
        assignment.apply(functions, at_start=True)
