"""Running workers follow edits."""

import dataclasses
import functools
import itertools
import multiprocessing
import os
import random
import threading
import time
import types

import numpy as np
import pytest
import torch
from support import (
    Augmented,
    StatefulStream,
    Stream,
    Values,
    as_list,
    assert_same,
    column,
    count_ours,
    run_python,
    with_workers,
    write_script,
)
from torch.utils import data
from torchvision.transforms import v2
from workloads import Collate, Editable, Opening, Scale, Sharded, shard

from epochless import DataLoader, EpochlessWarning, SharedDict
from epochless._loader import edits
from epochless._watch import buffers


def editable():
    inner = Editable()
    return inner, data.ConcatDataset([data.Subset(inner, [0, 2, 1]), Editable()])


EDITS = {
    "rebind": lambda d, n, **_: setattr(d, "number", n),
    "change type only": lambda d, n, **_: setattr(
        d, "number", float(d.number) if type(d.number) is int else int(d.number)
    ),
    "list": lambda d, n, **_: d.items.__setitem__(n % 3, n),
    "long list": lambda d, n, **_: d.pairs.__setitem__(-1, ("edited", n)),
    "inside a long list": lambda d, n, **_: d.records[-1].update(label=n),
    "object in a long list": lambda d, n, **_: setattr(d.objects[-1], "factor", n),
    "dict": lambda d, n, **_: d.table["nested"].append(n),
    "set": lambda d, n, **_: d.seen.add(n),
    "array": lambda d, n, **_: d.array.__setitem__((-1, -1), n),
    "tensor": lambda d, n, **_: d.tensor.add_(1),
    "tensor through numpy": lambda d, n, **_: d.tensor.numpy().fill(n),
    "setter": lambda d, n, **_: d.set_use_cache(not d.use_cache),
    "new or deleted": lambda d, n, **_: delattr(d, "extra") if hasattr(d, "extra") else setattr(d, "extra", n),
    "slots": lambda d, n, **_: setattr(d.slotted, "value", n),
    "inside Compose": lambda d, n, **_: setattr(d.transform.transforms[0], "factor", n),
    "append to Compose": lambda d, n, **_: d.transform.transforms.append(Scale(n % 3 + 1)),
    "alias": lambda d, n, **_: setattr(d, "favourite", d.transform.transforms[-1]),
    "through the alias": lambda d, n, **_: setattr(d.favourite, "factor", n % 7),
    "swap": lambda d, n, **_: d.transform.transforms.reverse(),
    "closure": lambda d, n, **_: d.settings.update(offset=n),
    "lambda": lambda d, n, **_: setattr(d, "function", lambda: n),
    "back reference": lambda d, n, **_: setattr(d, "function", d.read_number),
    "Subset": lambda d, n, outer, **_: outer.datasets[0].indices.reverse(),
    "ConcatDataset": lambda d, n, outer, **_: outer.datasets.__setitem__(1, Editable(n)),
    "collate_fn's state": lambda d, n, loader, **_: setattr(loader.collate_fn, "tag", n),
    "collate_fn": lambda d, n, loader, **_: (
        setattr(loader, "collate_fn", Collate()) or setattr(loader.collate_fn, "tag", -n)
    ),
}


def check_against_new_workers(loader, pids):
    fresh = data.DataLoader(loader.dataset, 2, collate_fn=loader.collate_fn, **with_workers(1))
    batches = list(loader)
    assert_same([batch[1:] for batch in batches], [batch[1:] for batch in fresh])
    assert {batch[0] for batch in batches} == pids


def test_each_kind_of_edit(start_method):
    inner, outer = editable()
    with DataLoader(outer, 2, collate_fn=Collate(), **with_workers(2, start_method, True)) as loader:
        pids = {batch[0] for batch in loader}
        for number, edit in enumerate(EDITS.values(), 2):
            edit(inner, number, outer=outer, loader=loader)
            check_against_new_workers(loader, pids)
            assert loader.stats().updates == number - 1
        list(loader)
        assert (loader.stats().updates, loader.stats().restarts) == (len(EDITS), 0)


@pytest.mark.parametrize("seed", range(6))
def test_random_edits_match_new_workers(seed):
    chance, (inner, outer) = random.Random(seed), editable()
    with DataLoader(
        outer, 2, collate_fn=Collate(), **with_workers(2, ["fork", "forkserver"][seed % 2], True)
    ) as loader:
        pids = {batch[0] for batch in loader}
        for _ in range(12):
            for edit in chance.choices(list(EDITS.values()), k=chance.randrange(5)):
                edit(inner, chance.randrange(1, 100), outer=outer, loader=loader)
            check_against_new_workers(loader, pids)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("by_steps", [False, True])
def test_a_changed_length(workers, by_steps):
    values = list(range(6))
    with DataLoader(values, 2, shuffle=True, **with_workers(workers, persistent=True)) as loader:
        for length in 6, 12, 2, 8:
            values[:] = range(length)
            batches = loader.steps(length // 2) if by_steps else loader
            assert sorted(torch.cat(list(batches)).tolist()) == values


def test_growing_in_the_middle_of_a_pass_repeats_nothing():
    values = list(range(21))
    with DataLoader(values, 2, shuffle=True, **with_workers(1)) as loader:
        first = next(loader.steps())
        values += range(21, 30)
        assert sorted(torch.cat([first, *loader.steps(10)]).tolist()) == list(range(21))
        assert sorted(torch.cat(list(loader.steps(15))).tolist()) == values


@pytest.mark.parametrize("options", [with_workers(0), with_workers(2), with_workers(2, persistent=True)])
def test_a_pass_sees_what_changed_between_iter_and_its_first_batch(options):
    dataset = Values(list(range(8)))
    sampler = data.DistributedSampler(dataset, 1, 0)
    iterator = iter(DataLoader(dataset, 2, sampler=sampler, **options))
    dataset.data = list(range(10, 18))
    sampler.set_epoch(5)
    assert column(iterator) == [10 + index for index in sampler]


def test_a_lazy_handle_survives_and_follows_its_path(start_method, tmp_path, log):
    for name in "old", "new":
        (tmp_path / name).write_text(name)
    dataset = Opening(tmp_path / "old", log)
    with DataLoader(dataset, None, **with_workers(2, start_method, True)) as loader:
        assert [*loader, *loader, *loader] == ["old"] * 12
        assert log.counts() == {"old": 2}
        dataset.path = tmp_path / "new"
        with pytest.warns(EpochlessWarning, match="dataset.read"):
            assert [*loader, *loader] == ["new"] * 8
        assert log.counts() == {"old": 2, "new": 2}


@pytest.mark.parametrize("length", [10, 10_000])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_stream_stays_sharded(in_place, length):
    dataset = Sharded(length, in_place)
    with DataLoader(dataset, 1000, worker_init_fn=shard, **with_workers(2, persistent=True)) as loader:
        for offset in 0, 100, 200:
            dataset.offset = offset
            assert sorted(torch.cat(list(loader)).tolist()) == list(range(offset, offset + length))
        assert loader.stats().restarts == 0


def test_an_edit_reseeds_and_never_rewinds(log):
    dataset = Augmented(8)
    loader = DataLoader(
        dataset, 2, worker_init_fn=lambda _: log.add(torch.initial_seed()), **with_workers(2, persistent=True)
    )
    drawn = []
    for dataset.tag in 0, 0, 1, 2:
        drawn += column(loader, 1)
    loader.close()
    drawn += column(loader, 1)
    assert len(set(drawn)) == 40
    assert sorted(log.counts().values()) == [1] * 8


class Holder(Values):
    def __getitem__(self, index):
        return self.data(), os.getpid()

    def __len__(self):
        return 2


def test_what_cannot_be_sent_restarts_forked_workers():
    dataset = Holder(int)
    loader = DataLoader(dataset, **with_workers(1, persistent=True))
    pids = column(loader, 1)
    dataset.lock, dataset.data = threading.Lock(), lambda: 5
    batches = list(loader)
    assert column(batches) == [5, 5]
    assert set(column(batches, 1)).isdisjoint(pids)


def test_what_cannot_reach_new_workers_is_named():
    dataset = Holder(int)
    loader = DataLoader(dataset, **with_workers(1, "forkserver", True))
    list(loader)
    dataset.reader = types.SimpleNamespace(size=1, lock=threading.Lock())
    with pytest.raises(TypeError, match=r"dataset\.reader\.lock cannot be pickled"):
        list(loader)
    del dataset.reader
    assert column(loader) == [0, 0]


class Derives(Values):
    def __getstate__(self):
        return self.source

    def __setstate__(self, source):
        self.data = [source * 2] * 2


def test_state_that_unpickling_derives_is_derived_again():
    dataset = Derives([0, 0])
    dataset.source = 1
    loader = DataLoader(dataset, **with_workers(1, "forkserver", True))
    pids = column(loader, 1)
    dataset.source = 4
    assert (column(loader), column(loader, 1)) == ([8, 8], pids)


def test_a_redefined_function_is_not_taken_for_the_old_one(tmp_path):
    script = write_script(
        tmp_path,
        """
        import epochless
        class Data:
            def __len__(self): return 1
            def __getitem__(self, index): return self.make()
        dataset = Data()
        workers = dict(num_workers=1, persistent_workers=True, multiprocessing_context="fork")
        loader = epochless.DataLoader(dataset, None, **workers)
        for number in range(3):
            exec(f"def make(): return {number}")
            dataset.make = make if number < 2 else epochless.memoize(make)
            print(*loader)
        """,
    )
    assert run_python(script).stdout.split() == ["0", "1", "2"]


def test_what_counts_by_handle_or_not_at_all(start_method, tmp_path, monkeypatch):
    context = multiprocessing.get_context(start_method)
    with context.Manager() as manager:
        dataset = Values([1, 2])
        dataset.shared = [SharedDict(), manager.dict(), torch.zeros(2).share_memory_(), context.Array("i", 2)]
        dataset.mapped = np.memmap(tmp_path / "mapped", np.uint8, "w+", shape=10)
        if start_method == "fork":  # any other worker has a copy of it
            dataset.mapped_tensor = torch.from_numpy(dataset.mapped)
        dataset.rng, dataset.notes, dataset.model = np.random.default_rng(0), [], v2.RandomCrop(1)
        monkeypatch.setattr(buffers, "content_hash", None)  # nothing here may be read
        with DataLoader(dataset, unwatched=["notes", "model.size"], **with_workers(1, start_method, True)) as loader:
            list(loader)
            for shared in *dataset.shared, dataset.mapped:
                shared[0] = 1
            dataset.rng.random()
            dataset.notes, dataset.model.size = threading.Lock(), 5
            list(loader)
            assert loader.stats().updates == 0
            dataset.data = [3, 4]
            assert column(loader) == [3, 4]


@pytest.mark.parametrize("method", ["fork", "forkserver"])
@pytest.mark.parametrize("kind", ["shared", "mapped"])
def test_rebinding_to_shared_or_mapped_memory_keeps_it_shared(kind, method, tmp_path):
    dataset = Values([0, 0])
    loader = DataLoader(dataset, **with_workers(1, method, True))
    list(loader)
    dataset.data = (
        torch.ones(2).share_memory_() if kind == "shared" else np.memmap(tmp_path / "file", "f", "w+", shape=4)[2:]
    )
    for value in 1, 2:
        dataset.data[:] = value
        assert column(loader) == [value] * 2


def test_a_dataset_may_refer_to_its_loader():
    dataset = Values([1, 2])
    with DataLoader(dataset, **with_workers(1, persistent=True)) as dataset.loader:
        assert column(dataset.loader, 1) == column(dataset.loader, 1)
        assert dataset.loader.stats().updates == 0


@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize("by_steps", [False, True])
def test_sync_applies_to_the_very_next_batch(workers, by_steps):
    dataset = Values(np.arange(40))
    with DataLoader(dataset, 4, shuffle=True, **with_workers(workers)) as loader:
        seen = []
        for step, (values, _) in enumerate(loader.steps(20) if by_steps else loader):
            assert set((values // 100).tolist()) == {step}
            seen += (values % 100).tolist()
            dataset.data += 100
            loader.sync()
    assert all(sorted(seen[start : start + 40]) == list(range(40)) for start in range(0, len(seen), 40))
    assert len(seen) == (80 if by_steps else 40)


@pytest.mark.filterwarnings("ignore:.*is read again")
@pytest.mark.parametrize("kind", [Stream, StatefulStream])
def test_sync_on_a_stream_skips_and_repeats_nothing(kind):
    dataset, seen = kind(30), []
    loader = DataLoader(dataset, 2, **with_workers(2))
    for step, batch in enumerate(loader):
        assert set((batch[0] // 100).tolist()) == {step}
        seen.append(batch)
        dataset.offset += 100
        loader.sync()
    assert sorted(value % 100 for value in column(seen)) == list(range(30))
    assert len(set(column(seen, 1))) == 30


@pytest.mark.parametrize("workers", [0, 2])
def test_without_sync_an_edit_waits_and_a_new_length_needs_reset(workers):
    dataset = Values([0] * 8)
    with DataLoader(dataset, 2, **with_workers(workers)) as loader:
        next(loader.steps())
        dataset.data = [1] * 8
        assert column(loader.steps(5)) == [0 if workers else 1] * 6 + [1] * 4
        dataset.data = [2] * 4
        with pytest.raises(RuntimeError, match=r"from 8 to 4.*reset\(\)"):
            loader.sync()
        loader.reset()
        assert column(loader.steps(2)) == [2] * 4
        dataset.data = [3] * 6
        loader.sync()  # the pass is over, so there is nothing to refuse
        assert column(loader.steps(3)) == [3] * 6


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("by_steps", [False, True])
def test_sampler_weights_govern_the_next_pass(workers, by_steps, seed):
    sampler = data.WeightedRandomSampler(torch.eye(5)[0], 20)
    with DataLoader(
        Values(range(5)), 2, sampler=sampler, seed=seed, **with_workers(workers, persistent=True)
    ) as loader:
        for index in range(4):
            assert column(loader.steps(10) if by_steps else loader) == [index] * 20
            sampler.weights.copy_(torch.eye(5)[index + 1])


def test_a_slow_look_names_the_attribute_once(monkeypatch):
    class Slow(bytearray):
        def __reduce_ex__(self, protocol):
            time.sleep(0.05)
            return bytearray, ()

    monkeypatch.setattr(edits, "_SLOW", 0.04)
    dataset = Values([1])
    dataset.reader = dataclasses.make_dataclass("Reader", ["index"])(Slow())
    loader = DataLoader(data.Subset(dataset, [0]), collate_fn=as_list, **with_workers(1, persistent=True))
    with pytest.warns(EpochlessWarning, match=r'unwatched=\["reader.index"\]') as caught:
        for _ in range(3):
            list(loader)
    assert count_ours(caught) == 1


class Remembering:
    """Keeps samples in a private cache of some kind."""

    def __init__(self, kind):
        self.kind, self.scale = kind, 1
        self.long, self.array = [None] * 5000, np.zeros(4, int)
        self.records, self.load = [{"name": name} for name in range(20)], functools.cache(self.compute)

    def __len__(self):
        return 4

    def compute(self, index):
        return (index + 1) * self.scale

    def __getitem__(self, index):
        record = self.records[index]
        if self.kind == "long":
            self.long[index] = self.long[index] or self.compute(index)
        elif self.kind == "array":
            self.array[index] = self.array[index] or self.compute(index)
        elif self.kind == "record":
            record["value"] = record.get("value") or self.compute(index)
        return int(self.long[index] or self.array[index] or record.get("value") or self.load(index))


@pytest.mark.filterwarnings("ignore:Editing dataset.scale made the workers drop")
@pytest.mark.parametrize("kind", ["long", "array", "record", "lru_cache"])
def test_what_a_worker_has_remembered_does_not_survive_an_edit(kind):
    dataset = Remembering(kind)
    with DataLoader(dataset, None, **with_workers(2, persistent=True)) as loader:
        for dataset.scale in 1, 10:
            assert list(loader) == [dataset.scale * number for number in (1, 2, 3, 4)]
        assert loader.stats().restarts == 0


def test_an_edit_to_one_of_many_tensors():
    dataset = Values(list(torch.zeros(5000, 2)))
    with DataLoader(dataset, sampler=[4999], **with_workers(1, persistent=True)) as loader:
        assert column(loader) == column(loader) == [[0, 0]]
        dataset.data[4999][1] = 3
        assert (column(loader), loader.stats().updates) == ([[0, 3]], 1)


class CarriesOn(data.Sampler):
    def __init__(self):
        self.indices = (index for index in range(100))

    def __iter__(self):
        return itertools.islice(self.indices, 5)


@pytest.mark.parametrize("by_steps", [False, True])
def test_an_edit_does_not_cost_the_indices_of_a_sampler_that_carries_on(by_steps):
    dataset = Values(list(range(100)))
    with DataLoader(dataset, sampler=CarriesOn(), **with_workers(2, persistent=True)) as loader:
        for start in 0, 5, 10:
            batches = loader.steps(5) if by_steps else iter(loader)
            dataset.tag = start
            assert column(batches) == list(range(start, start + 5))
