"""The planner: chooses a reader for each dataset in a nest, and says what of the nest is part of the identity."""

import ast
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from epochless._cache.split import draws, known, pipelines, syntax
from epochless._cache.split.folders import Folders
from epochless._cache.split.pipelines import FixedSteps
from epochless._cache.split.readers import KnownReader, NestReader, Reader, SplitReader
from epochless._cache.split.statements import Split, Splitter
from epochless._watch import code, kinds
from epochless._watch.bindings import Bindings
from epochless._watch.bytecode import Access, Scope, accesses_of
from epochless._watch.digest import digest
from epochless._watch.paths import Roots
from epochless._watch.walk import Graph


@dataclass
class Choices:
    """What a plan keeps of the one before it, so that an edit costs as few entries as it can. It is plain data."""

    uncached: set[str] = field(default_factory=set)  # transforms that have been random stay behind the cache
    steps: dict[str, list[bytes]] = field(default_factory=dict)  # the fixed steps that entries have been through
    sources: syntax.Sources = field(default_factory=dict)
    only_if_random: bool = False  # format 1 has stored whole samples of this source, which a split would orphan


class Plan:
    """How one source is read, as it is now."""

    def __init__(self, source: Any, encoded: bool, splits: bool, earlier: Choices, has_entries: bool) -> None:
        """Unless `splits`, only the transforms of libraries' datasets run on every read."""
        self.choices = Choices(set(earlier.uncached), {}, dict(earlier.sources), earlier.only_if_random)
        self.sources = self.choices.sources
        self.left_out: dict[int, set[str]] = {}  # the attributes of each dataset that are no part of the identity
        self.heads: dict[types.FunctionType, list[types.FunctionType]] = {}  # what is cached of each function
        self.steps: list[FixedSteps] = []
        self.is_optional = False  # a split was made for fixed steps alone
        self.draws_unseen = False  # code that could not be split makes a generator of its own
        self.first_draw: tuple[types.FunctionType, ast.AST] | None = None  # in such code
        self._encoded, self._splits = encoded, splits
        self._earlier_steps = earlier.steps if has_entries else None
        self._places, self._readers = [""], dict[tuple[str, int], Reader | None]()
        self._salt: list[Any] = []
        self._to_keep_uncached: set[str] = set()  # if the split that is being tried is made
        self.reader = self._reader(source)
        leaves = [reader for reader, _ in self.reader.leaves(source)]
        self.is_plain = all(type(reader) is Reader and reader.split is None for reader in leaves)
        self.cuts_code = any(isinstance(reader, SplitReader) for reader in leaves)
        self.digest = digest(self._salt) if self._salt else b""  # of what an entry is, beyond what format 1 knew
        self.shape = digest([type(reader).__name__ for reader in leaves])
        self.folders = Folders.of(self.reader, source)
        steps = [each.steps for each in self.steps]
        self._bindings = Bindings(Graph(Roots(steps=steps), follows_code=False)) if steps else None

    def is_current(self) -> bool:
        """The cheap check before each read, of the fixed steps."""
        if self._bindings is None:
            return True
        return self._bindings.unchanged() and all(each.starts(each.pipeline) for each in self.steps)

    # For a `Splitter`

    def runs_every_time(self, value: Any, name: str, pipelines_too: bool) -> bool:
        place = f"{self._places[-1]} {name}"
        if place in self.choices.uncached:
            return True
        found = draws.may_draw(value) or (pipelines_too and bool(pipelines.fixed_start(value)))
        if found and pipelines_too and callable(value) and not isinstance(value, types.MethodType):
            self._to_keep_uncached.add(place)
        return found

    def reader_for(self, dataset: Any, name: str) -> Reader | None:
        """None for a cache, which may have a random `after`, and for a dataset that holds itself."""
        key = f"{self._places[-1]} {name}", id(dataset)
        if key not in self._readers and len(self._places) < 8 and not hasattr(type(dataset), "_epochless_parts_"):
            self._readers[key] = None
            self._readers[key] = self._inside(name, dataset)
        return self._readers.get(key, Reader() if getattr(dataset, "after", True) is None else None)

    def fixed_steps(self, pipeline: Any, name: str) -> FixedSteps:
        earlier = self._earlier_steps
        return FixedSteps(pipeline, name, None if earlier is None else earlier.get(f"{self._places[-1]} {name}", []))

    def _inside(self, name: str, dataset: Any) -> Reader:
        self._places.append(f"{self._places[-1]} {name}")
        try:
            return self._reader(dataset)
        finally:
            self._places.pop()

    def _reader(self, dataset: Any) -> Reader:
        if known.acts_as(dataset, Subset):
            return NestReader([self._inside("dataset", dataset.dataset)], is_subset=True)
        if known.acts_as(dataset, ConcatDataset):
            return NestReader([self._inside(str(at), member) for at, member in enumerate(dataset.datasets)], False)
        if (rule := known.rule_for(dataset)) is not None:
            return self._known(dataset, rule)
        if not isinstance(getattr(type(dataset), "__getitem__", None), types.FunctionType):
            return Reader()
        if not hasattr(type(dataset), "__getitems__") and not hasattr(type(dataset), "_epochless_parts_"):
            return self._own(dataset)
        return Reader()

    def _splitter(self, dataset: Any) -> Splitter:
        function = type(dataset).__getitem__
        return Splitter(function, dict.fromkeys(function.__code__.co_varnames[:1], dataset), self)

    def _known(self, dataset: Any, rule: known.SplitRule) -> Reader:
        self._leave_out(dataset, set(rule.names))
        pipeline, steps = getattr(dataset, rule.used[0]), None
        if rule.width and not self._encoded and pipelines.fixed_start(pipeline):
            steps = self.fixed_steps(pipeline, rule.used[0])
            steps = self._add_steps(steps) if steps.steps else None
        strict = self._splitter(dataset).without_failure_handlers() if rule.width else None
        return KnownReader(rule, steps, self._encoded, strict)

    def _own(self, dataset: Any) -> Reader:
        function, splitter = type(dataset).__getitem__, self._splitter(dataset)
        outer, self._to_keep_uncached = self._to_keep_uncached, set[str]()
        before = dict(self.left_out), list(self.steps), list(self._salt)
        draw = splitter.first_draw() if self._splits else None
        is_seeded = (
            draw is not None
            and bool(syntax.called_in(draw) & {"seed", "manual_seed"})
            and len(syntax.called_in(draw)) == 1
        )
        wanted = self._splits and not is_seeded and (draw is not None or not self.choices.only_if_random)
        split = splitter.split() if wanted else None
        uncached, self._to_keep_uncached = self._to_keep_uncached, outer
        steps = (
            [part for each in split.within() for part in each.parts if isinstance(part, FixedSteps)] if split else []
        )
        if (
            split is not None
            and (draw is not None or steps)
            and (left_out := _only_in_the_tail(dataset, split)) is not None
        ):
            self._leave_out(dataset, left_out)
            self.choices.uncached |= uncached
            self.is_optional |= draw is None
            for each in split.within():
                self.heads.setdefault(each.function, []).append(each.head)
                self._salt.append((self._places[-1], each.kept, list(map(ast.dump, each.head_code))))
            for part in steps:
                self._add_steps(part)
            return SplitReader(split)
        self.heads.setdefault(function, []).append(function)
        if draw is not None:
            self.first_draw = self.first_draw or (function, draw)
            self.draws_unseen |= splitter.makes_its_own_generator()
        inner = (reader for key, reader in self._readers.items() if key[0].startswith(self._places[-1] + " "))
        if any(reader is not None and reader.is_split for reader in inner):  # those datasets are read whole after all
            self.left_out, self.steps, self._salt = before
            for original, heads in self.heads.items():
                heads.append(original)
        return Reader(self._splitter(dataset).without_failure_handlers())

    def _leave_out(self, dataset: Any, names: set[str]) -> None:
        self.left_out[id(dataset)] = self.left_out.get(id(dataset), names) & names

    def _add_steps(self, steps: FixedSteps) -> FixedSteps:
        self.steps.append(steps)
        self.choices.steps[f"{self._places[-1]} {steps.name}"] = steps.digests
        self._salt.append((self._places[-1], steps.digests))
        return steps


def _only_in_the_tail(dataset: Any, split: Split) -> set[str] | None:
    """The dataset's attributes that no head reads. None if a tail reads what a head stores, which a hit would not."""
    splits = list(split.within())
    head = _Mentions(type(dataset), [(each.head_code, each.receivers) for each in splits])
    tail = _Mentions(type(dataset), [(each.tail_code, each.receivers) for each in splits])
    if head.stored & tail.names:
        return None
    held = kinds.attributes(dataset)
    unused = {
        name for name, value in held.items() if name in tail.names or name == "transforms" or draws.may_draw(value)
    }
    return set() if head.hands_on_self else unused - head.names


class _Mentions:
    """The attributes that some statements name, with those of the dataset's methods that they call."""

    def __init__(self, cls: type, blocks: Iterable[tuple[list[ast.stmt], frozenset[str]]]) -> None:
        self.names: set[str] = set()
        self.stored: set[str] = set()
        self.hands_on_self = False
        for block, receivers in blocks:
            self._read(block, receivers)
        done: set[str] = set()
        while new := self.names - done:
            done |= new
            for name in new:
                for function in _methods_named(cls, name):
                    self._read_method(function)

    def _read(self, block: list[ast.stmt], receivers: frozenset[str]) -> None:
        nodes = [node for statement in block for node in ast.walk(statement)]
        harmless = {id(node.value) for node in nodes if isinstance(node, ast.Attribute)}
        for node in nodes:
            if isinstance(node, ast.Call) and syntax.RUNTIME in syntax.names_in(node.func):
                harmless |= set(map(id, node.args))  # the callee's own head is read too
            elif isinstance(node, ast.Call) and getattr(node.func, "id", "") == "len":
                harmless.add(id(node.args[0]))
                self.names.add("__len__")
            elif isinstance(node, ast.Attribute) and syntax.RUNTIME not in syntax.names_in(node.value) - receivers:
                self.names.add(node.attr)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                self.names.add(node.value)
            if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
                self.stored |= _attribute_of_self(node, receivers)
            elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") in (
                "append",
                "update",
                "setdefault",
                "add",
            ):
                self.stored |= _attribute_of_self(node.func.value, receivers)  # type: ignore[attr-defined]
        names = (node for node in nodes if isinstance(node, ast.Name) and node.id in receivers)
        self.hands_on_self |= "__dict__" in self.names or any(id(node) not in harmless for node in names)

    def _read_method(self, function: types.FunctionType) -> None:
        accesses, receiver = accesses_of(function.__code__), function.__code__.co_varnames[:1]
        self.names |= accesses.names
        for chain in accesses.chains:
            if chain.scope is Scope.LOCAL and (chain.name,) == receiver:
                self.hands_on_self |= not chain.steps or accesses.reflects
                if chain.access is not Access.READS:
                    self.stored.update(chain.steps[:1])


def _attribute_of_self(node: Any, receivers: frozenset[str]) -> set[str]:
    while isinstance(node, ast.Attribute | ast.Subscript):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in receivers:
            return {node.attr}
        node = node.value
    return set()


def _methods_named(cls: type, name: str) -> Iterator[types.FunctionType]:
    for base in cls.__mro__:
        yield from code.functions_in(vars(base).get(name))
