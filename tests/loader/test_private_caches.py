"""A program that only changed its import is told of the cache that its workers each keep."""

import functools

import numpy as np
import pytest
from support import count_ours
from torch.utils import data

from epochless import DataLoader, EpochlessWarning, SharedDict, cached

LOADED = {}


def decode(index):
    return np.full((16, 16), index, np.float32)


@functools.cache
def remembered(index):
    return decode(index)


class Base(data.Dataset):
    def __init__(self, store=None):
        self.store = store

    def __len__(self):
        return 200


class InADict(Base):
    def __getitem__(self, index):
        if index not in self.store:
            self.store[index] = decode(index)
        return self.store[index]


class InPlaces(Base):
    def __getitem__(self, index):
        if self.store[index] is None:
            self.store[index] = decode(index)
        return self.store[index]


class InAGlobal(Base):
    def __getitem__(self, index):
        if index not in LOADED:
            LOADED[index] = decode(index)
        return LOADED[index]


class InAFunction(Base):
    def __getitem__(self, index):
        return remembered(index)


class InItsOwnFunction(Base):
    def __getitem__(self, index):
        return self.store(index)


class InRecords(Base):
    def __getitem__(self, index):
        record = self.store[index]
        if "image" not in record:
            record["image"] = decode(index)
        return record["image"]


class Words(Base):
    def __getitem__(self, index):
        return len([self.store.setdefault(f"word{index}-{at}", "wo rd") for at in range(5)])


class Appends(Base):
    def __getitem__(self, index):
        self.store.append(decode(index))
        return self.store[-1]


class ByClass(Base):
    def __getitem__(self, index):
        return self.store.setdefault(index % 10, decode(index % 10))


class Logs(Base):
    def __getitem__(self, index):
        self.store.append(index)
        return decode(index)


def two_epochs(dataset, **options):
    with DataLoader(dataset, batch_size=8, **{"num_workers": 2} | options) as loader:
        return [sum(len(batch) for batch in loader) for _ in range(2)]


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: InADict({}), "dataset.store"),
        (lambda: data.Subset(InADict({}), range(200)), "dataset.dataset.store"),
        (lambda: InPlaces([None] * 200), "dataset.store"),
        (lambda: Appends([]), "dataset.store"),
        (lambda: InItsOwnFunction(functools.lru_cache(1000)(decode)), "dataset.store"),
        (lambda: InRecords([{"label": 0} for _ in range(200)]), "dataset.store"),
        (InAGlobal, "LOADED"),
        (InAFunction, "remembered"),
    ],
)
def test_one_warning_names_what_workers_fill_and_the_remedy(make, name, persistent):
    with pytest.warns(EpochlessWarning, match=rf"workers fill \S*{name}\. .*cached\(dataset\).*@memoize") as caught:
        assert two_epochs(make(), persistent_workers=persistent) == [200, 200]
    assert count_ours(caught) == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: ByClass({}),
        lambda: Logs([]),
        lambda: Words({}),
        lambda: InRecords([{"image": decode(index)} for index in range(200)]),
        lambda: InADict({index: decode(index) for index in range(200)}),
        lambda: InADict(SharedDict()),
        lambda: cached(ByClass({})),
    ],
)
def test_small_tables_logs_and_caches_that_are_full_or_shared_get_none(make):
    assert two_epochs(make()) == [200, 200]


def test_without_workers_nothing_is_lost_and_nothing_is_said():
    assert two_epochs(InADict({}), num_workers=0) == [200, 200]
