"""The planner: chooses a reader for each dataset in a nest, and says what of the nest is part of the identity."""

import ast
import types
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from epochless._cache.options import Options
from epochless._code import syntax
from epochless._fast import pipeline as fast
from epochless._plan import draws, known, pipelines
from epochless._plan.folders import Folders
from epochless._plan.liveness import Liveness
from epochless._plan.mentions import Halves
from epochless._plan.pipelines import FixedSteps
from epochless._plan.readers import KnownReader, NestReader, Reader, SplitReader
from epochless._plan.statements import Splitter
from epochless._watch.bindings import Bindings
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

    def __init__(self, source: Any, options: Options, earlier: Choices, has_entries: bool) -> None:
        """With `allow_random`, only the transforms of libraries' datasets run on every read."""
        self.choices = Choices(set(earlier.uncached), {}, dict(earlier.sources), earlier.only_if_random)
        self.sources = self.choices.sources
        self.left_out: dict[int, set[str]] = {}  # the attributes of each dataset that are no part of the identity
        self.heads: dict[types.FunctionType, list[types.FunctionType]] = {}  # what is cached of each function
        self.steps: list[FixedSteps] = []
        self.is_optional = False  # a split was made for fixed steps alone
        self.draws_unseen = False  # code that could not be split makes a generator of its own, or counts calls
        self.first_draw: tuple[types.FunctionType, ast.AST] | None = None  # in such code
        self._encoded, self._splits = options.encoded, not options.allow_random
        self._notes_paths = options.storage.tiers is not None and options.storage.tiers.directory is not None
        self._earlier_steps = earlier.steps if has_entries else None
        self._places, self._readers = [""], dict[tuple[str, int], Reader | None]()
        self._salt: list[Any] = []
        self._pipelines: list[Any] = []
        self._to_keep_uncached: set[str] = set()  # if the split that is being tried is made
        self.reader = self._reader(source)
        leaves = [reader for reader, _ in self.reader.leaves(source)]
        self.is_plain = all(type(reader) is Reader and reader.split is None for reader in leaves)
        self.cuts_code = any(isinstance(reader, SplitReader) for reader in leaves)
        self.digest = digest(self._salt) if self._salt else b""  # of what an entry is, beyond what format 1 knew
        self.shape = digest([type(reader).__name__ for reader in leaves])
        self.folders = Folders.of(self.reader, source)
        self.packs_images = any(isinstance(each, KnownReader) and each.rule.width == 1 for each in leaves)
        self.pipelines = [each for each in self._pipelines if fast.may_be_fast(each)]
        for pipeline in self.pipelines:
            fast.prepare(pipeline)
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
        found = draws.may_draw(value, pipelines_too)
        if found and pipelines_too and callable(value):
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
        self._pipelines += [pipeline] * known.transforms_the_image(rule)
        strict = self._splitter(dataset).as_a_head(False) if rule.width else None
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
        if split is not None and (draw is not None or steps) and (halves := Halves(dataset, split)).are_independent:
            for inner in self.left_out.keys() - before[0].keys():
                self.left_out[inner] = self.left_out[inner] - halves.head.names
            self._leave_out(dataset, halves.only_in_the_tail())
            self.choices.uncached |= uncached
            self.is_optional |= draw is None
            for each in split.within():
                self.heads.setdefault(each.function, []).append(each.head)
                self._pipelines += each.pipelines.values()
                self._salt.append((self._places[-1], each.kept, list(map(ast.dump, each.head_code))))
            for part in steps:
                self._pipelines.append(self._add_steps(part).pipeline)
            return SplitReader(split)
        self.heads.setdefault(function, []).append(function)
        if draw is not None:
            self.first_draw = self.first_draw or (function, draw)
            for called, receiver in draws.functions_behind(types.MethodType(function, dataset)):
                known_values = {} if receiver is None else dict.fromkeys(called.__code__.co_varnames[:1], receiver)
                self.draws_unseen |= Liveness(called, known_values, self).draws_unseen()
        readers = (reader for key, reader in self._readers.items() if key[0].startswith(self._places[-1] + " "))
        if any(reader is not None and reader.is_split for reader in readers):  # those datasets are read whole after all
            self.left_out, self.steps, self._salt = before
            for original, heads in self.heads.items():
                heads.append(original)
        return Reader(self._splitter(dataset).as_a_head(self._notes_paths))

    def _leave_out(self, dataset: Any, names: set[str]) -> None:
        self.left_out[id(dataset)] = self.left_out.get(id(dataset), names) & names

    def _add_steps(self, steps: FixedSteps) -> FixedSteps:
        self.steps.append(steps)
        self.choices.steps[f"{self._places[-1]} {steps.name}"] = steps.digests
        self._salt.append((self._places[-1], steps.digests))
        return steps
