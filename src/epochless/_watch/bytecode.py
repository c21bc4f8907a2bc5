"""Which attributes a dataset's loading code assigns, and which it writes into, read from its bytecode.

This is evidence, not proof. It is used together with a change that was really seen, to tell who made it.
"""

import dis
import functools
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from epochless._watch import code

_ENTRIES = frozenset({"__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "__enter__", "__exit__"})
_LOADS = frozenset({"LOAD_ATTR", "LOAD_METHOD"})
_MUTATORS = frozenset(
    {"add", "append", "clear", "extend", "fill", "insert", "pop", "popitem", "remove", "setdefault", "sort", "update"}
)
_OPERANDS = {"STORE_ATTR": 1, "STORE_SUBSCR": 2, "DELETE_SUBSCR": 2, "STORE_SLICE": 3}  # that name the target


@dataclass(frozen=True)
class Writes:
    rebinds: frozenset[str]
    mutates: frozenset[str]


@functools.lru_cache(64)
def loading_writes(classes: frozenset[type], also: types.CodeType | None = None) -> Writes:
    """Of the methods of these classes that loading reaches, by name, and of the code `also`."""
    methods = [method for cls in classes for method in code.methods(cls)]
    reached: set[types.CodeType] = set()
    names = set(_ENTRIES)
    new = {also} if also else set()
    while new := new | {method.__code__ for method in methods if method.__name__ in names} - reached:
        reached |= new
        names.update(name for found in new for part in code.codes_within(found) for name in part.co_names)
        new = set()
    lines = [line for found in reached for part in code.codes_within(found) for line in _lines(part)]
    lazy = {name for cls in classes for base in cls.__mro__ for name, member in vars(base).items() if _is_lazy(member)}
    stored = {step.argval for line in lines for step in line if step.opname in ("STORE_ATTR", "DELETE_ATTR")}
    return Writes(frozenset(stored | lazy), frozenset(name for line in lines for name in _mutated(line)))


def _is_lazy(member: object) -> bool:
    return isinstance(member, functools.cached_property)


def _lines(part: types.CodeType) -> Iterator[list[dis.Instruction]]:
    """Roughly the statements: one ends where a store or a discard is followed by a new line."""
    starts = {offset for offset, _ in dis.findlinestarts(part)}
    line: list[dis.Instruction] = []
    for step in dis.get_instructions(part):
        if step.offset in starts and line and line[-1].opname.startswith(("STORE_", "POP_", "DELETE_", "RETURN_")):
            yield line
            line = []
        line.append(step)
    yield line


def _mutated(line: list[dis.Instruction]) -> Iterator[str]:
    augmented = any(
        step.opname.startswith("INPLACE_") or (step.opname == "BINARY_OP" and step.argrepr.endswith("="))
        for step in line
    )
    for at, step in enumerate(line):
        if step.opname in _OPERANDS:
            yield from _attributes(line[:at] if augmented else _operands(line[:at], _OPERANDS[step.opname]))
        elif step.opname in _LOADS and (step.argval in _MUTATORS or _is_in_place(step.argval)):
            yield from _attributes(_operands(line[:at], 1))
        elif step.argval == "shuffle":
            yield from _attributes(line[at + 1 :])


def _is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.startswith("_")


def _operands(before: list[dis.Instruction], count: int) -> list[dis.Instruction]:
    """The instructions that put the top `count` values on the stack."""
    for start in reversed(range(len(before))):
        count -= dis.stack_effect(before[start].opcode, before[start].arg, jump=False)
        if count <= 0:
            return before[start:]
    return before


def _attributes(steps: Iterable[dis.Instruction]) -> Iterator[str]:
    return (step.argval for step in steps if step.opname in _LOADS)
