"""What one function reads and writes, told from its bytecode, which unlike its source is always there.

A *chain* is a name and the steps that follow it, such as `CFG.size` or `self.options["size"]`. Where a chain is
cut short, more is watched than need be. Where a write is missed, it is taken for an edit. Both are safe.
"""

import collections
import dis
import enum
import functools
import itertools
import re
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

KEY = "["  # starts a step that is a dict's key, not an attribute

_ATTRIBUTE = frozenset({"LOAD_ATTR", "LOAD_METHOD"})
_READS = _ATTRIBUTE | {"LOAD_SUPER_ATTR"}
_CALLS = frozenset({"PRECALL", "CALL", "CALL_METHOD", "CALL_FUNCTION"})
_SKIPPED = frozenset({"EXTENDED_ARG", "NOP", "NOT_TAKEN", "CACHE"})
_SILENT_MUTATORS = frozenset(
    {"add", "append", "appendleft", "clear", "discard", "extend", "insert", "move_to_end", "put", "remove", "update"}
)
_TAKING_MUTATORS = frozenset({"pop", "popitem", "popleft", "setdefault"})
_REFLECTION = frozenset({"vars", "__dict__", "asdict", "attrgetter", "methodcaller", "dir", "eval", "exec"})
_FORMAT_FIELD = re.compile(r"\{[\w.]*\.(\w+)")  # as in "{config.size}".format(...)
_LOOK_BACK = 12  # instructions in which `x = x + 1` reads x


class Scope(enum.Enum):
    """Where a chain's first name is looked up."""

    GLOBAL = enum.auto()
    LOCAL = enum.auto()  # an argument, or a variable of an enclosing function
    IMPORT = enum.auto()  # a module that the function imports itself


class Access(enum.Enum):
    """What code does to the end of a chain."""

    READS = enum.auto()
    ASSIGNS = enum.auto()  # x = ...
    COUNTS = enum.auto()  # x += 1
    STORES = enum.auto()  # x[key] = load(key)
    DEFAULTS = enum.auto()  # x[key] = 0, del x[key]
    TALLIES = enum.auto()  # x[key] += 1
    # With these, the method is the chain's last step.
    ADDS = enum.auto()  # x.append(...)
    TAKES = enum.auto()  # x.pop(), x.setdefault(key, 0)
    REMEMBERS = enum.auto()  # x.setdefault(key, load(key))
    ALTERS = enum.auto()  # x.add_(1)


USES = frozenset({Access.READS, Access.TAKES, Access.REMEMBERS})
METHODS = frozenset({Access.ADDS, Access.TAKES, Access.REMEMBERS, Access.ALTERS})


class Chain(NamedTuple):
    """A name, and the attributes and constant keys that follow it."""

    scope: Scope
    name: str
    steps: tuple[str, ...] = ()
    access: Access = Access.READS

    def names(self, code: types.CodeType) -> list[str]:
        """The attributes along it, up to what is accessed. Its first name too, unless that is the function's own."""
        is_shared = self.scope is not Scope.LOCAL or self.name in code.co_freevars
        steps = self.steps[:-1] if self.access in METHODS else self.steps
        return [self.name] * is_shared + [step for step in steps if not step.startswith(KEY)]


@dataclass(frozen=True)
class Accesses:
    """Of a function and the functions inside it."""

    chains: tuple[Chain, ...]
    names: frozenset[str]  # every attribute that is read, and text that could name one
    stored: frozenset[str]  # every attribute that is assigned, on whatever object
    reflects: bool  # it reads attributes whose names it computes
    sets_any: bool  # it assigns such attributes
    uses_super: bool
    used: frozenset[str]  # the attributes and variables whose values it uses, beyond adding to them or counting
    loose: frozenset[str]  # of `names`, those that also stand outside every chain


class _Op(NamedTuple):
    """An instruction, spelled alike for all versions of Python."""

    name: str
    argument: Any = None
    effect: int = 0  # on the depth of the stack
    is_target: bool = False  # of a jump


_END = _Op("END")


@functools.lru_cache(4096)
def accesses_of(code: types.CodeType) -> Accesses:
    ops = [op for part in codes_within(code) for op in (*_ops(part), *[_END] * 4)]
    assignments = collections.Counter(op.argument for op in ops if op.name == "STORE_LOCAL")
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    aliases: dict[str, Chain] = {}
    chains: dict[int, Chain] = {}  # by where each starts
    reflects, chained = False, set[int]()
    for at, op in enumerate(ops):
        start = aliases.get(op.argument) if op.name == "LOAD_LOCAL" else None
        if (start := start or _start(ops, at)) is None:
            continue
        chain, end = _extend(start, ops, at)
        chained.update(range(at, end))
        target = ops[end].argument if ops[end].name == "STORE_LOCAL" and not ops[end].is_target else None
        is_alias = assignments[target] == 1 and target not in (*arguments, *code.co_cellvars)
        if is_alias and not any(each.name == "LOAD_LOCAL" and each.argument == target for each in ops[:at]):
            aliases[str(target)] = chain
        elif (own := _read_that_it_adds_to(chain, chains, ops, at)) is not None:
            del chains[own]
            chains[at] = chain._replace(access=Access.COUNTS if chain.access is Access.ASSIGNS else Access.TALLIES)
        else:
            chains[at] = chain
        reflects |= start[:2] == (Scope.GLOBAL, "getattr") and not _names_its_attribute(ops, at)
    read = {op.argument for op in ops if op.name in _ATTRIBUTE or op.name in ("LOAD_SUPER_ATTR", "IMPORT_FROM")}
    texts = {
        word
        for op in ops
        if op.name == "CONST" and type(op.argument) is str
        for word in ([op.argument] if op.argument.isidentifier() else _FORMAT_FIELD.findall(op.argument))
    }
    used = read | {op.argument for op in ops if op.name == "LOAD_GLOBAL"}
    return Accesses(
        tuple(dict.fromkeys(chains.values())),
        frozenset(read | texts),
        frozenset(op.argument for op in ops if op.name in ("STORE_ATTR", "DELETE_ATTR")),
        reflects or bool(used & _REFLECTION),
        bool(used & {"setattr", "__setattr__", "__dict__", "vars"}),
        "super" in used,
        _used(code, ops, chains, aliases, texts),
        frozenset(texts).union(op.argument for at, op in enumerate(ops) if op.name in _READS and at not in chained),
    )


def _used(
    code: types.CodeType, ops: list[_Op], chains: dict[int, Chain], aliases: dict[str, Chain], texts: set[str]
) -> frozenset[str]:
    chained, used = {name for chain in aliases.values() for name in chain.names(code)}, set(texts)
    for chain in chains.values():
        chained.update(chain.steps)
        used.update(chain.names(code)[: None if chain.access in USES else -1])
    loose = {op.argument for op in ops if op.name in _ATTRIBUTE or op.name == "LOAD_SUPER_ATTR"} - chained
    return frozenset(used | loose)


def codes_within(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes_within(constant)


def only_forwards(wrapper: types.CodeType) -> bool:
    """Whether a function of `*args, **kwargs` does nothing with them but pass them on as they are."""
    names = wrapper.co_varnames[:2]
    ops = [op for part in codes_within(wrapper) for op in _ops(part) if op.name not in ("BUILD_MAP", "DICT_MERGE")]
    uses = [at for at, op in enumerate(ops) if op.name in ("LOAD_LOCAL", "STORE_LOCAL") and op.argument in names]
    calls = [[(op.name, op.argument) for op in ops[at : at + 2]] + [ops[at + 2].name] for at in uses[::2]]
    return bool(uses) and all(call == [*(("LOAD_LOCAL", name) for name in names), "CALL_FUNCTION_EX"] for call in calls)


@functools.lru_cache(4096)
def attribute_called(method: types.CodeType) -> str | None:
    """The `name` in a method that is nothing but `return self.name(its, other, arguments)`."""
    ops = [op for op in _ops(method) if op.name not in ("RESUME", "PUSH_NULL", "PRECALL")]
    arguments = [("LOAD_LOCAL", name) for name in method.co_varnames[: method.co_argcount]]
    if len(ops) != len(arguments) + 3 or method.co_nlocals != len(arguments) or len(arguments) < 2:
        return None
    is_so = [op[:2] for op in (ops[0], *ops[2:-2])] == arguments and ops[1].name in _ATTRIBUTE
    return ops[1].argument if is_so and ops[-2].name in _CALLS and ops[-1].name == "RETURN_VALUE" else None


def _ops(code: types.CodeType) -> Iterator[_Op]:
    cells = {*code.co_cellvars, *code.co_freevars}
    is_target = False
    for step in dis.get_instructions(code):
        name, value, is_target = step.opname, step.argval, is_target or step.is_jump_target
        if name in _SKIPPED:
            continue
        effect = dis.stack_effect(step.opcode, step.arg, jump=False)
        if "_FAST" in name and name.startswith(("LOAD", "STORE")):  # from 3.13 on, two may be joined in one
            verbs = [word for word in name.split("_") if word in ("LOAD", "STORE")]
            for verb, local in zip(verbs, value if isinstance(value, tuple) else (value,), strict=True):
                of_cell = local in cells or name == "LOAD_FAST_AND_CLEAR"  # not of the value
                yield _Op("OTHER" if of_cell else f"{verb}_LOCAL", local, 1 if verb == "LOAD" else -1, is_target)
        else:
            yield _Op(_common_name(name, step), value, effect, is_target)
        is_target = False


def _common_name(name: str, step: dis.Instruction) -> str:
    if name == "BINARY_OP":
        return "SUBSCRIPT" if step.argrepr == "[]" else "ADD" if step.argrepr in ("+", "+=", "-", "-=") else name
    if name == "LOAD_ATTR" and sys.version_info >= (3, 12) and (step.arg or 0) & 1:
        return "LOAD_METHOD"
    if name == "COPY":
        return {1: "DUP_TOP", 2: "DUP_TOP_TWO"}.get(step.argval, name)
    return {
        **dict.fromkeys(("LOAD_DEREF", "LOAD_CLASSDEREF"), "LOAD_LOCAL"),
        **dict.fromkeys(("BINARY_ADD", "INPLACE_ADD", "BINARY_SUBTRACT", "INPLACE_SUBTRACT"), "ADD"),
        **dict.fromkeys(("LOAD_CONST", "LOAD_SMALL_INT"), "CONST"),
        "BINARY_SUBSCR": "SUBSCRIPT",
        "LOAD_NAME": "LOAD_GLOBAL",
    }.get(name, name)


def _start(ops: list[_Op], at: int) -> Chain | None:
    op = ops[at]
    if op.name == "LOAD_GLOBAL":
        return None if _follows(ops, at, "super") else Chain(Scope.GLOBAL, op.argument)
    if op.name == "LOAD_LOCAL":
        return Chain(Scope.LOCAL, op.argument)
    if op.name in ("STORE_GLOBAL", "STORE_DEREF"):
        return Chain(Scope.GLOBAL if op.name == "STORE_GLOBAL" else Scope.LOCAL, op.argument, (), Access.ASSIGNS)
    if op.name == "IMPORT_NAME" and ops[at + 1].name != "IMPORT_FROM":
        return Chain(Scope.IMPORT, op.argument.partition(".")[0])
    if op.name == "IMPORT_FROM":
        start = next(place for place in reversed(range(at)) if ops[place].name == "IMPORT_NAME")
        level, names, module = (op.argument for op in ops[start - 2 : start + 1])
        return Chain(Scope.IMPORT, "." * level + module, (op.argument,) if names else ())  # else `import a.b as c`
    return None


def _extend(chain: Chain, ops: list[_Op], start: int) -> tuple[Chain, int]:
    """The chain with all its steps, and the place of the instruction after it."""
    steps, at = chain.steps, start + 1
    while chain.access is Access.READS and not ops[at].is_target:
        op, following = ops[at], ops[at + 1]
        key = KEY + op.argument if op.name == "CONST" and type(op.argument) is str else None
        if op.name == "LOAD_METHOD" and op.argument == "get" and _is_whole_argument(ops, at + 1):
            return chain._replace(steps=(*steps, KEY + following.argument)), at
        is_called = op.name == "LOAD_METHOD" or _mutates_an_imported_name(ops, at)
        if is_called and (access := _access_by_method(ops, at)) is not None:
            return chain._replace(steps=(*steps, op.argument), access=access), at
        if at == start + 1 and op.name in _CALLS and _follows(ops, start, "type"):
            steps, at = (*steps, "__class__"), at + 1 + (op.name == "PRECALL")
        elif op.name in _ATTRIBUTE:
            steps, at = (*steps, op.argument), at + 1
        elif key and following.name == "SUBSCRIPT" and not following.is_target:
            steps, at = (*steps, key), at + 2
        elif op.name in ("STORE_ATTR", "DELETE_ATTR") or (key and following.name == "STORE_SUBSCR"):
            return chain._replace(steps=(*steps, key or op.argument), access=Access.ASSIGNS), at
        elif (op.name == "DUP_TOP" and following.name == "LOAD_ATTR") or (key and following.name == "DUP_TOP_TWO"):
            return chain._replace(steps=(*steps, key or following.argument), access=Access.COUNTS), at
        elif (_follows(ops, start, "getattr") or _follows(ops, start, "hasattr")) and _is_whole_argument(ops, at):
            return chain._replace(steps=(*steps, op.argument)), at
        else:
            return chain._replace(steps=steps, access=_access_to_an_item(ops, start, at)), at
    return chain._replace(steps=steps), at


def _mutates_an_imported_name(ops: list[_Op], at: int) -> bool:
    """From Python 3.11 on, its method is loaded as any attribute is, beside the empty place that a call needs."""
    before, op, after = ops[at - 1 : at + 2]
    if (before.name, op.name) != ("LOAD_GLOBAL", "LOAD_ATTR") or op.argument not in _SILENT_MUTATORS | _TAKING_MUTATORS:
        return False
    return after.name == "PUSH_NULL" if sys.version_info >= (3, 13) else before.effect == 2 and after.name not in _READS


def _access_by_method(ops: list[_Op], at: int) -> Access | None:
    name = ops[at].argument
    if name == "setdefault":
        depths = itertools.accumulate(op.effect for op in ops[at + 1 :])
        call = next((end for end, depth in enumerate(depths, at + 1) if depth <= 0), at)
        return Access.TAKES if _is_a_plain_value(ops, call) else Access.REMEMBERS
    if name in _SILENT_MUTATORS or name in _TAKING_MUTATORS:
        return Access.ADDS if name in _SILENT_MUTATORS else Access.TAKES
    return Access.ALTERS if name.endswith("_") and not name.startswith("_") else None


def _access_to_an_item(ops: list[_Op], start: int, at: int) -> Access:
    """Whether a key is put on the stack above the chain's value, and then assigned to."""
    depth, nested = 0, False
    for op in ops[at:]:
        if depth == 1 and op.name == "DUP_TOP_TWO":
            return Access.TALLIES if not nested or _is_a_number_added(ops, at) else Access.READS
        if (depth, op.name) in ((1, "STORE_SUBSCR"), (1, "DELETE_SUBSCR"), (2, "STORE_SLICE")) and not nested:
            return Access.DEFAULTS if op.name == "DELETE_SUBSCR" or _is_a_plain_value(ops, start) else Access.STORES
        depth += op.effect
        nested |= depth == 0 and op.name == "SUBSCRIPT"
        if depth < 0 or (depth == 0 and op.name != "SUBSCRIPT") or op is _END or op.name.startswith("STORE_"):
            break
    return Access.READS


def _is_a_number_added(ops: list[_Op], at: int) -> bool:
    """Whether the statement is `... += 1`. Any other change deep inside a table may be to its data."""
    end = next(place for place in range(at, len(ops)) if ops[place].name in ("ADD", "STORE_SUBSCR", "END"))
    return ops[end].name == "ADD" and ops[end - 1][:2] == ("CONST", 1)


def _is_a_plain_value(ops: list[_Op], after: int) -> bool:
    """Whether the value that is made before this place is no work of loading: a constant, `{}` or a `len`."""
    last = ops[after - 1]
    if last.name == "CONST" or (last.name.startswith("BUILD_") and last.argument == 0):
        return True
    return last.name in _CALLS and any(op[:2] == ("LOAD_GLOBAL", "len") for op in ops[max(0, after - 6) : after])


def _read_that_it_adds_to(chain: Chain, chains: dict[int, Chain], ops: list[_Op], at: int) -> int | None:
    """Where `x = x + 1` or `x[key] = x.get(key, 0) + 1` reads x."""
    if chain.access not in (Access.ASSIGNS, Access.STORES) or ops[at - 1].name != "ADD":
        return None
    for place in range(at - 1, max(-1, at - _LOOK_BACK), -1):
        if ops[place].name.startswith(("STORE_", "POP_", "JUMP")):
            break
        if (read := chains.get(place)) and read[:2] == chain[:2] and read.steps in (chain.steps, (*chain.steps, "get")):
            return place
    return None


def _follows(ops: list[_Op], at: int, function: str) -> bool:
    """Whether this is the first argument of that built-in function."""
    before = ops[at - 2] if ops[at - 1].name == "PUSH_NULL" else ops[at - 1]
    return before.name == "LOAD_GLOBAL" and before.argument == function


def _is_whole_argument(ops: list[_Op], at: int) -> bool:
    """Whether this is constant text, with at most one simple argument between it and the call."""
    simple = ops[at + 1].name in ("CONST", "LOAD_LOCAL", "LOAD_GLOBAL")
    call = ops[at + 1 + simple]
    return ops[at].name == "CONST" and type(ops[at].argument) is str and call.name in _CALLS and not call.is_target


def _names_its_attribute(ops: list[_Op], getattr_at: int) -> bool:
    at = getattr_at + 2 + (ops[getattr_at + 1].name == "PUSH_NULL")
    while ops[at].name in _ATTRIBUTE:
        at += 1
    return _is_whole_argument(ops, at)


def calls_what_it_gets(frame: types.FrameType) -> bool:
    """Whether a frame that is getting an attribute will call it, as in `a.b(c)`, and not keep it or pass it on."""
    return _use_of_attribute(frame.f_code, frame.f_lasti) in _CALLED


@functools.lru_cache(1024)
def _use_of_attribute(code: types.CodeType, offset: int) -> tuple[int, int] | None:
    """How the stack changes as the attribute is got, and again up to the call that takes it off, if one does."""
    getting, *rest = (each for each in dis.get_instructions(code) if each.offset >= offset)
    if getting.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
        return None
    depth = first = dis.stack_effect(getting.opcode, getting.arg)
    for each in rest:
        depth += dis.stack_effect(each.opcode, each.arg, jump=False)
        if each.opname.startswith("CALL") and "INTRINSIC" not in each.opname and depth <= 0:
            return first, depth
        if depth < 0 and each.opname != "PRECALL":
            break
    return None


_CALLED = {
    _use_of_attribute(code, next(each.offset for each in dis.get_instructions(code) if each.argval == "b"))
    for code in (compile(call, "", "eval") for call in ("a.b()", "a.b(c=1)", "a.b(*c)"))
}
