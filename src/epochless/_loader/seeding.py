"""Seeds: torch's for a new worker, and one for each batch under `seed=`."""

import functools
import random
import re
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
import xxhash

from epochless import _libraries as libraries
from epochless._code.authors import package_of
from epochless._loader.randomness.equals import Equals
from epochless._system import rng
from epochless._watch import kinds
from epochless._watch.bindings import Bindings
from epochless._watch.kinds import Kind
from epochless._watch.paths import AttributeFilter, Path, Roots
from epochless._watch.walk import Graph, Node

_T = TypeVar("_T")

_SEEDING_METHODS = "set_random_seed", "set_random_state"  # Albumentations, MONAI
_STATE_FUNCTIONS = re.compile(r"rng_state|fork_rng|default_generator|manual_seed")
_TORCHSCRIPT = torch.jit.ScriptModule, torch.ScriptFunction
_HOLD_NOTHING = Kind.ATOM, Kind.ARRAY


def derive_seed(*parts: int | str) -> int:
    """A seed that depends on every part. It leaves room for a worker's id to be added."""
    return xxhash.xxh3_64_intdigest(repr(parts).encode()) >> 2


def draw_base_seed(generator: torch.Generator | None) -> int:
    """The draw that torch's loader makes, so that the generator ends up in the same state."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator))


def seed_worker(base_seed: int, worker_id: int) -> None:
    """The same states as in a worker of torch's."""
    random.seed(base_seed + worker_id)
    torch.manual_seed(base_seed + worker_id)
    np.random.seed(np.random.SeedSequence([worker_id, base_seed & 0xFFFFFFFF, base_seed >> 32, 0]).generate_state(4))


def names_read(graph: Graph) -> set[str]:
    """Of the attributes and globals that the user's loading code reads."""
    return graph.code.names | {str(step) for variable in graph.variables.values() for step in variable.steps}


class Seeder:
    """Seeds the global generators, and the generators and seedable transforms that a dataset holds or reads."""

    def __init__(self, roots: Roots) -> None:
        self._roots = roots
        self._remade: set[str] = set()  # in every load, so that seeding them beforehand is no use
        self._has_loaded, self._equals = False, Equals()
        self._search()

    def held(self) -> list[Any]:
        """The dataset's own generators."""
        self._follow_rebinding()
        return list(self._generators.values())

    def seed(self, seed: int, held: bool) -> None:
        self._follow_rebinding()
        for number, generator in enumerate(rng.GLOBAL):
            rng.seed(generator, derive_seed(seed, number))
        for generator in rng.of_cuda():  # all alike, since ranks that share a seed have different devices
            rng.seed(generator, derive_seed(seed, "cuda"))
        self._seed_found(seed, held)

    def run(self, seed: int, load: Callable[[], _T]) -> _T:
        """Load under that seed. If the load makes a generator, or starts CUDA, that is seeded and it is done again."""
        self.seed(seed, held=True)
        seeded, had_cuda = self._seedable, torch.cuda.is_initialized()
        result = load()
        if not self._has_loaded:  # the cheap check does not see into containers
            self._has_loaded = True
            self._search()
        if (made := self._made_since(seeded)) or had_cuda != torch.cuda.is_initialized():
            # The program would have found them as they started.
            starts = [] if had_cuda else [(generator, generator.initial_seed()) for generator in rng.of_cuda()]
            self.seed(seed, held=True)
            seeded = self._seedable
            try:
                result = load()
            finally:
                for generator, start in starts:
                    rng.seed(generator, start)
            self._remade |= made & self._made_since(seeded)
        return result

    def _seed_found(self, seed: int, held: bool) -> None:
        for name, generator in self._generators.items() if held else ():
            rng.seed(generator, derive_seed(seed, self._seeded_as[name]))
        for name, method in self._transforms:
            method(derive_seed(seed, self._seeded_as[name]) & 0x7FFFFFFF)

    def _made_since(self, before: dict[str, Any]) -> set[str]:
        self._follow_rebinding()
        if self._seedable is before:
            return set()
        return {name for name, each in self._seedable.items() if before.get(name) is not each} - self._remade

    def _follow_rebinding(self) -> None:
        bindings = self._bindings
        if not bindings.unchanged():
            attributes, variables, closures = bindings.accept()
            rebound = [kinds.attributes(node.value).get(name) for node, name, _ in attributes]
            rebound += [variable.current() for variable in variables]
            if closures or not all(kinds.kind_of(type(value)) in _HOLD_NOTHING for value in rebound):
                self._search()

    def _search(self) -> None:
        graph = Graph(self._roots, _WithoutTransformsGenerators())
        nodes = [(node, _seeding_method(type(node.value))) for node in graph.objects]
        self._transforms = [(str(node.path), _way_to_seed(node.value, method)) for node, method in nodes if method]
        self._generators = graph.generators()
        nested = sorted((node for node, method in nodes if method), key=_place)
        self._seeded_as = self._equals.of_generators(self._generators)
        self._seeded_as |= self._equals.of_transforms({str(node.path): node.value for node in nested})
        # A cache looks at the generators' states to tell a random load, and code may save and restore them.
        self.reads_states = bool(graph.caches) or any(map(_STATE_FUNCTIONS.search, names_read(graph)))
        self.holds_torchscript = any(issubclass(type(node.value), _TORCHSCRIPT) for node in graph.nodes.values())
        self._seedable = self._generators | {str(node.path): node.value for node, method in nodes if method}
        # A transform rebinds its attributes with every call.
        self._bindings = Bindings(graph, [node for node, method in nodes if not method])


class CollateSeeder(Seeder):
    """For a stream: seeds what only the collate function holds. The stream's own generators run on."""

    def __init__(self, roots: Roots) -> None:
        self._stream = Roots(dataset=roots.dataset)
        super().__init__(Roots(collate_fn=roots.collate_fn))

    def seed(self, seed: int, held: bool) -> None:
        self._follow_rebinding()
        self._seed_found(seed, held)

    def _search(self) -> None:
        super()._search()
        if self._seedable:
            theirs = {id(each) for each in Seeder(self._stream)._seedable.values()}
            self._seedable = {name: each for name, each in self._seedable.items() if id(each) not in theirs}
            self._generators = {name: each for name, each in self._generators.items() if name in self._seedable}
            self._transforms = [(name, method) for name, method in self._transforms if name in self._seedable]


@kinds.per_class
def _seeding_method(cls: type) -> str | None:
    return next((name for name in _SEEDING_METHODS if callable(getattr(cls, name, None))), None)


def _way_to_seed(transform: Any, name: str) -> Callable[[int], Any]:
    method = getattr(transform, name)
    seeds = libraries.ALL.get(package_of(method), libraries.UNKNOWN).seeds
    return method if seeds is None or name != _SEEDING_METHODS[0] else functools.partial(seeds, transform)


def _place(node: Node) -> list[tuple[bool, Any]]:
    return [(isinstance(step, str), step) for step in node.path.steps()]


class _WithoutTransformsGenerators(AttributeFilter):
    """A transform with a seeding method seeds those itself."""

    sees_through_caches = True  # so that one changes no seed

    def attributes(self, owner: Any, path: Path, found: dict[str, Any]) -> dict[str, Any]:
        if _seeding_method(type(owner)):
            return {name: item for name, item in found.items() if kinds.kind_of(type(item)) is not Kind.GENERATOR}
        return found
