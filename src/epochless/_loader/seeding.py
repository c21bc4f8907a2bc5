"""Seeds: torch's for a new worker, and one for each batch under `seed=`."""

import random
from typing import Any

import numpy as np
import torch
import xxhash

from epochless import _rng as rng
from epochless._watch import kinds
from epochless._watch.inventory import Bindings, Inventory
from epochless._watch.kinds import Kind
from epochless._watch.walk import Path, Roots

_SEEDING_METHODS = "set_random_seed", "set_random_state"  # Albumentations, MONAI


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


class Seeder:
    """Seeds the global generators, and the generators and seedable transforms that a dataset holds."""

    def __init__(self, roots: Roots) -> None:
        self._roots = roots
        self._bindings: Bindings
        self._search()

    @property
    def held(self) -> list[Any]:
        if not self._bindings.unchanged():
            rebound = [kinds.attributes(node.value).get(name) for node, name, _ in self._bindings.rebound()]
            if all(kinds.kind_of(type(value)) is Kind.ATOM for value in rebound):
                self._bindings = Bindings(self._watched)
            else:
                self._search()
        return [generator for _, generator in self._generators]

    def seed(self, seed: int, held: bool) -> None:
        for number, generator in enumerate(rng.GLOBAL):
            rng.seed(generator, derive_seed(seed, number))
        for name, generator in self._generators if self.held and held else ():
            rng.seed(generator, derive_seed(seed, name))
        for name, method in self._transforms:
            method(derive_seed(seed, name) & 0x7FFFFFFF)

    def _search(self) -> None:
        inventory = Inventory(self._roots, _without_transforms_generators)
        nodes = [(node, _seeding_method(node.value)) for node in inventory.nodes.values()]
        self._transforms = [(str(node.path), getattr(node.value, method)) for node, method in nodes if method]
        self._generators = [(str(path), generator) for path, generator in inventory.generators.values()]
        self._watched = [node for node, method in nodes if not method]  # a transform rebinds with every call
        self._bindings = Bindings(self._watched)


def _seeding_method(value: Any) -> str | None:
    return next((name for name in _SEEDING_METHODS if callable(getattr(type(value), name, None))), None)


def _without_transforms_generators(value: Any, path: Path) -> dict[str, Any]:
    found = kinds.attributes(value)
    if _seeding_method(value):
        return {name: item for name, item in found.items() if kinds.kind_of(type(item)) is not Kind.GENERATOR}
    return found
