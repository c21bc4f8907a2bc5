"""The planner: chooses a reader for each dataset in a nest, and says what of the nest is part of the identity."""

import ast
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from epochless._calls import hook
from epochless._code.authors import is_users
from epochless._code.source import Sources
from epochless._fast import pipeline as fast
from epochless._fast import presets
from epochless._libraries.library import SplitRule
from epochless._plan import draws, known, memos, pipelines
from epochless._plan.cut import CUT, Cut
from epochless._plan.cutting import Cutter
from epochless._plan.draws import Reach
from epochless._plan.folders import Folders
from epochless._plan.mentions import Mentions, named_by_loading
from epochless._plan.pipelines import FixedSteps
from epochless._plan.readers import CutReader, KnownReader, NestReader, Reader
from epochless._plan.reasons import Reason, Refusal
from epochless._plan.varying import Varying
from epochless._watch import kinds
from epochless._watch.bindings import NEAREST, Bindings
from epochless._watch.digest import digest
from epochless._watch.paths import Roots
from epochless._watch.walk import Graph

CUT_FORMAT = 3  # of the variables in a cut's entries. It is part of their identity, as no code that we make is
_TRIES = 4  # to give state that both halves name to the lead, or else to move the cut in front of it
_DEEPEST_NEST = 8


@dataclass
class Choices:
    """What a plan keeps of the one before it, so that an edit costs as few entries as it can. It is plain data."""

    uncached: set[str] = field(default_factory=set)  # transforms that have been random stay behind the cache
    steps: dict[str, list[bytes]] = field(default_factory=dict)  # the fixed steps that entries have been through
    sources: Sources = field(default_factory=dict)
    only_if_random: bool = False  # whole samples of this source are stored already, which a cut would orphan
    opens_presets: bool = True  # false where entries are stored already that have not been through their steps


@dataclass(frozen=True)
class Plan:
    """How one source is read, as it is now."""

    reader: Reader
    leaves: tuple[Reader, ...]
    cuts_code: bool
    is_stock: bool  # all are libraries' datasets, and none of the user's code takes part in loading
    caches_all: bool  # none is refused
    choices: Choices
    left_out: Mapping[int, set[str]]  # the attributes of each dataset that are no part of the identity
    named_by_head: Mapping[int, frozenset[str] | None]  # by each dataset's address; None if it may read any
    heads: Mapping[types.FunctionType, list[types.FunctionType]]  # what is cached of each function
    followed: tuple[types.FunctionType, ...]  # that the cached part may call
    shapes: tuple[tuple[str, Cut | FixedSteps], ...]  # all that makes an entry other than a sample, by its place
    digest: bytes  # of those
    pipelines: tuple[Any, ...]  # that may have fast forms
    folders: Folders | None
    is_optional: bool  # a cut was made for fixed steps alone
    first_draw: tuple[types.FunctionType, ast.AST] | None  # in code that could not be cut
    uses_entropy: bool  # such code may read a clock, or make a generator without a seed
    used_by_head: frozenset[str]  # attributes and variables
    used_by_tail: frozenset[str]
    named_by_tail: frozenset[str]  # attributes of whatever object
    filled_first: frozenset[str]  # those that a lead fills for both
    memos: frozenset[str]  # those that the head replaces only when it needs another value of them
    scratch: frozenset[str]  # those that the head assigns before it reads them
    callees: tuple[tuple[Callable[[], Any], Any], ...]  # of all its cuts
    bindings: Bindings | None  # of the fixed steps
    basis: Bindings | None  # of all that it was made from, unless that is too much

    @property
    def steps(self) -> list[FixedSteps]:
        return [shape for _, shape in self.shapes if isinstance(shape, FixedSteps)]

    @property
    def shape(self) -> list[tuple[type, Refusal | None]]:
        return [(type(reader), reader.refusal) for reader in self.leaves]

    def is_current(self) -> bool:
        """The cheap check before each read, of the functions that a cut lies in, and of the fixed steps."""
        if self.callees and any(look_up() != callee for look_up, callee in self.callees):
            return False
        if self.bindings is None:
            return True
        return self.bindings.have_the_same_settings() and all(each.starts(each.pipeline) for each in self.steps)

    def would_be_the_same(self) -> bool:
        """The costlier check at each scan, which also covers what runs on every read."""
        is_bound_alike = self.basis is not None and self.basis.have_the_same_settings()
        return is_bound_alike and self.is_current() and not any(each.were_edited() for each in self.steps)

    def prepare(self) -> None:
        """Compile now what forked workers would each compile for themselves."""
        for pipeline in self.pipelines:
            fast.prepare(pipeline)
        for _, shape in self.shapes:
            if isinstance(shape, Cut):
                shape.prepare()
        for function in self.followed:
            hook.can_follow(function)


def make_plan(
    source: Any, earlier: Choices, has_entries: bool = False, encoded: bool = False, allow_random: bool = False
) -> Plan:
    """It runs none of the user's code. With `allow_random`, only libraries' datasets are split."""
    planner = _Planner(earlier, has_entries, encoded, allow_random)
    reader = planner.reader(source)
    found, leaves = planner.found, list(reader.leaves(source))
    head, tail = Reach(), Reach()
    for each, dataset in leaves:
        planner.add_reach(each, dataset, head, tail)
    halves = {each for heads in found.heads.values() for each in heads} - found.heads.keys()
    followed = tuple(function for function in head.functions if function not in halves)
    steps = [shape.steps for _, shape in found.shapes if isinstance(shape, FixedSteps)]
    spelled = [
        (place, shape.digests if isinstance(shape, FixedSteps) else _spell(shape)) for place, shape in found.shapes
    ]
    return Plan(
        reader=reader,
        leaves=tuple(each for each, _ in leaves),
        cuts_code=any(isinstance(each, CutReader) for each, _ in leaves),
        is_stock=all(isinstance(each, KnownReader) and each.is_stock for each, _ in leaves),
        caches_all=not any(each.refusal for each, _ in leaves),
        choices=planner.choices,
        left_out=found.left_out,
        named_by_head={
            id(dataset): named_by_loading(dataset, each.cut if isinstance(each, CutReader) else None)
            for each, dataset in leaves
        },
        heads=found.heads,
        followed=followed,
        shapes=tuple(found.shapes),
        digest=digest(spelled) if spelled else b"",
        pipelines=tuple(filter(fast.may_be_fast, found.pipelines)),
        folders=Folders.of(reader, source),
        is_optional=planner.is_optional,
        first_draw=planner.first_draw,
        uses_entropy=planner.uses_entropy,
        used_by_head=frozenset(head.used),
        used_by_tail=frozenset(tail.used),
        named_by_tail=frozenset(tail.names),
        filled_first=frozenset(
            name
            for each, _ in leaves
            if isinstance(each, CutReader)
            for name in each.cut.filled_first
            if name in head.written
        ),
        memos=frozenset(name for each in (*followed, *found.heads) for name in memos.names_in(each, planner.sources)),
        scratch=frozenset(memos.scratch_in({*followed, *found.heads}, planner.sources)),
        callees=tuple(each for _, shape in found.shapes if isinstance(shape, Cut) for each in shape.callees),
        bindings=Bindings(Graph(Roots(steps=steps), follows_code=False)) if steps else None,
        basis=_basis(source) if spelled else None,
    )


def _basis(source: Any) -> Bindings | None:
    graph = Graph(Roots(dataset=source), limit=NEAREST)
    return Bindings(graph, with_lists=True) if len(graph.objects) < NEAREST else None


def _spell(cut: Cut) -> tuple[Any, ...]:
    kept = [name for name in cut.kept if not name.startswith(CUT)]
    return CUT_FORMAT, kept, list(map(ast.dump, cut.skipped))


@dataclass
class _Found:
    """What the readers that were chosen so far add up to."""

    left_out: dict[int, set[str]] = field(default_factory=dict)
    heads: dict[types.FunctionType, list[types.FunctionType]] = field(default_factory=dict)
    shapes: list[tuple[str, Cut | FixedSteps]] = field(default_factory=list)
    pipelines: list[Any] = field(default_factory=list)

    def leave_out(self, dataset: Any, names: set[str]) -> None:
        self.left_out[id(dataset)] = self.left_out.get(id(dataset), names) & names


class _Planner:
    """Makes one plan."""

    def __init__(self, earlier: Choices, has_entries: bool, encoded: bool, allow_random: bool) -> None:
        self.choices = Choices(
            set(earlier.uncached), {}, dict(earlier.sources), earlier.only_if_random, earlier.opens_presets
        )
        self.sources, self.changing, self.found = self.choices.sources, frozenset[str](), _Found()
        self.is_optional = self.uses_entropy = self.opens_first = False
        self.first_draw: tuple[types.FunctionType, ast.AST] | None = None
        self._encoded, self._cuts = encoded, not allow_random
        self._earlier_steps = earlier.steps if has_entries else None
        self._places, self._readers = [""], dict[tuple[str, int], Reader | None]()
        self._to_keep_uncached: set[str] = set()  # if the cut that is being tried is made
        self._wrappers = 0  # datasets of the user's around this one

    def reader(self, dataset: Any) -> Reader:
        if known.acts_as(dataset, Subset):
            return NestReader([self._inside("dataset", dataset.dataset)], is_subset=True)
        if known.acts_as(dataset, ConcatDataset):
            return NestReader([self._inside(str(at), member) for at, member in enumerate(dataset.datasets)], False)
        if (rule := known.rule_for(dataset)) is not None:
            return self._known(dataset, rule)
        if known.library_behind(dataset).rows_depend_on_their_batch(dataset):
            return Reader(
                Refusal(Reason.UNSTORABLE, "a column lacks some integers, so a row's dtype depends on its batch")
            )
        cls = type(dataset)
        if not isinstance(getattr(cls, "__getitem__", None), types.FunctionType) or hasattr(cls, "_epochless_parts_"):
            return Reader()
        return self._whole(dataset) if hasattr(cls, "__getitems__") or not self._cuts else self._own(dataset)

    def add_reach(self, reader: Reader, dataset: Any, head: Reach, tail: Reach) -> None:
        if isinstance(reader, CutReader):
            _reach_of_halves(reader.cut, head, tail)
        elif isinstance(reader, KnownReader):
            _reach_of_loading(known.without_transforms(dataset, reader.rule, False), head)
            draws.reach_of([getattr(dataset, name) for name in reader.rule.used], reach=tail)
        else:
            _reach_of_loading(dataset, head)

    # For a `Cutter`

    def runs_every_time(self, value: Any, name: str, pipelines_too: bool) -> bool:
        place = f"{self._places[-1]} {name}"
        if place in self.choices.uncached:
            return True
        found = draws.may_draw(value, pipelines_too, self.changing)
        if found and pipelines_too and callable(value):
            self._to_keep_uncached.add(place)
        return found

    def reader_for(self, dataset: Any, name: str) -> Reader | None:
        """None for a cache, which may have a random `after`, and for a dataset that holds itself."""
        key, is_ours = (f"{self._places[-1]} {name}", id(dataset)), hasattr(type(dataset), "_epochless_parts_")
        if key not in self._readers and len(self._places) < _DEEPEST_NEST and not is_ours:
            self._readers[key], outer = None, (self.changing, self.opens_first)
            self._wrappers += 1
            self._readers[key] = self._inside(name, dataset)
            self._wrappers, (self.changing, self.opens_first) = self._wrappers - 1, outer
        return self._readers.get(key, Reader() if is_ours and vars(dataset).get("after", True) is None else None)

    def fixed_steps(self, pipeline: Any, name: str) -> FixedSteps:
        earlier = self._earlier_steps if self.choices.opens_presets or presets.opened(pipeline) is pipeline else {}
        return FixedSteps(pipeline, name, None if earlier is None else earlier.get(f"{self._places[-1]} {name}", []))

    def _inside(self, name: str, dataset: Any) -> Reader:
        self._places.append(f"{self._places[-1]} {name}")
        try:
            return self.reader(dataset)
        finally:
            self._places.pop()

    def _known(self, dataset: Any, rule: SplitRule) -> Reader:
        self.found.leave_out(dataset, set(rule.names))
        pipeline, steps = getattr(dataset, rule.used[0]), None
        if rule.width and not self._encoded and pipelines.fixed_start(pipeline):
            steps = self.fixed_steps(pipeline, rule.used[0])
            steps = self._add_steps(steps) if steps.steps else None
        self.found.pipelines += [pipeline] * known.transforms_the_image(rule)
        reach = _reach_of_loading(known.without_transforms(dataset, rule, False), Reach())
        return KnownReader(rule, steps, self._encoded, not any(map(is_users, reach.functions)))

    def _own(self, dataset: Any) -> Reader:
        function: Any = type(dataset).__getitem__
        found = self.found
        given = dict.fromkeys(function.__code__.co_varnames[:1], dataset)
        outer, before = self._to_keep_uncached, (dict(found.left_out), list(found.shapes))
        reach = draws.reach_of(function, given)
        self.changing, cut, draw = frozenset(reach.counted & reach.used), None, None
        first, self.opens_first = None, False
        for _ in range(_TRIES):
            self._to_keep_uncached = set()
            draw = Varying(function, given, self).first_draw()
            first, is_wanted = first or draw, draw is not None or not self.choices.only_if_random
            cut = Cutter(function, given, self).cut(may_lead=not self._wrappers) if is_wanted else None
            if cut is None or not (shared := _shared_by_the_halves(cut, self.changing)):
                break
            self.changing, self.opens_first, cut = (
                self.changing | shared if self.opens_first else self.changing,
                True,
                None,
            )
        uncached, self._to_keep_uncached = self._to_keep_uncached, outer
        steps = [part for each in cut.within() for part in each.parts if isinstance(part, FixedSteps)] if cut else []
        if cut is not None and (draw is not None or steps):
            mentions = Mentions(dataset, cut)
            for inner in found.left_out.keys() - before[0].keys():
                found.left_out[inner] = found.left_out[inner] - mentions.head.names
            found.leave_out(dataset, mentions.only_in_the_tail())
            self.choices.uncached |= uncached
            self.is_optional |= draw is None
            for each in cut.within():
                found.heads.setdefault(each.function, []).append(each.head_as_read)
                found.pipelines += each.pipelines.values()
                found.shapes.append((self._places[-1], each))
            found.pipelines += [self._add_steps(part).pipeline for part in steps]
            return CutReader(cut)
        found.heads.setdefault(function, []).append(function)
        self.first_draw = self.first_draw or (None if first is None else (function, first))
        readers = (reader for key, reader in self._readers.items() if key[0].startswith(self._places[-1] + " "))
        if any(reader is not None and reader.is_split for reader in readers):  # those datasets are read whole after all
            found.left_out, found.shapes = before
            for original, heads in found.heads.items():
                heads.append(original)
        return self._whole(dataset)

    def _whole(self, dataset: Any) -> Reader:
        if not self._cuts:
            return Reader()
        self.found.pipelines += filter(callable, kinds.attributes(dataset).values() if self.first_draw else ())
        reach = _reach_of_loading(dataset, Reach())
        entropic = [each for each, given in reach.functions.items() if Varying(each, given, self).uses_entropy()]
        self.uses_entropy |= bool(entropic)
        unseen = [each for each in entropic if each in reach.unfollowed or not hook.can_follow(each)]
        if unseen or reach.draws_in_compiled_code:
            where = f"{unseen[0].__qualname__}, whose calls cannot be followed," if unseen else "compiled code"
            return Reader(Refusal(Reason.RANDOM, f"{where} may draw random numbers or read the clock"))
        return Reader()

    def _add_steps(self, steps: FixedSteps) -> FixedSteps:
        self.found.shapes.append((self._places[-1], steps))
        self.choices.steps[f"{self._places[-1]} {steps.name}"] = steps.digests
        return steps


def _reach_of_loading(dataset: Any, reach: Reach) -> Reach:
    return draws.reach_of([kinds.attribute_of(dataset, name) for name in ("__getitem__", "__getitems__")], reach=reach)


def _reach_of_halves(cut: Cut, head: Reach, tail: Reach) -> None:
    for each in cut.within():
        draws.reach_of(each.head_as_read, each.known, head)
        draws.reach_of(each.tail_as_read, each.known, tail)
        for part in each.parts:
            for inner in _cuts_of(part):
                _reach_of_halves(inner, head, tail)


def _cuts_of(part: Any) -> list[Cut]:
    if isinstance(part, NestReader):
        return [cut for member in part.members for cut in _cuts_of(member)]
    return [part.cut] if isinstance(part, CutReader) else []


def _shared_by_the_halves(cut: Cut, changing: frozenset[str]) -> frozenset[str]:
    """The names through which one half may reach the other, past the variables at the cut."""
    _reach_of_halves(cut, head := Reach(), tail := Reach())
    written = (head.written & tail.used | tail.written & head.used) - (cut.filled_first - changing)
    return frozenset(written | head.handles & tail.handles)
