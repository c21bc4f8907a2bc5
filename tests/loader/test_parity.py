"""Our loader and torch's, side by side."""

import collections
import inspect
import itertools
import os
import random
import signal
import warnings

import numpy as np
import pytest
import torch
from support import Augmented, Stream, assert_same, column, with_workers
from torch.utils import data
from torchvision import tv_tensors

from epochless import DataLoader, EpochlessWarning
from epochless._system import torch_compat

Sample = collections.namedtuple("Sample", "index rest")


def who():
    info = data.get_worker_info()
    return (
        (-1, -1, -1, -1) if info is None else (info.id, info.num_workers, info.seed, getattr(info.dataset, "mark", -1))
    )


class Indexed(Augmented):
    failing = ()

    def __getitem__(self, index):
        if index in self.failing:
            raise [ValueError, KeyError, OSError][index % 3](f"bad {index}")
        return {"drawn": super().__getitem__(index), "who": who(), "large": np.full(5000, index), "name": str(index)}


class ByBatch(Indexed):
    def __getitems__(self, indices):
        return [self[index] for index in reversed(indices)]


class Flowing(Stream):
    failing = ()

    def __iter__(self):
        for sample in super().__iter__():
            if sample[0] in self.failing:
                raise ValueError(f"bad {sample[0]}")
            yield Sample(sample[0], (sample[1:], who()))


class Eager(data.IterableDataset):
    """Draws when iter() is called, has a length, and gives each worker a different amount."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length * 3

    def __iter__(self):
        return iter(torch.randperm(self.length // (who()[0] + 2)).tolist())


class Endless(data.Sampler):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return (int(torch.randint(self.length, ())) for _ in itertools.count())


class CountsItsPasses(data.Sampler):
    def __init__(self, length):
        self.length, self.passes = length, 0

    def __len__(self):
        return self.length

    def __iter__(self):
        self.passes += 1
        return iter(np.roll(np.random.permutation(self.length), self.passes).tolist())


class Box:
    def __init__(self, samples):
        self.batch, self.noise = data.default_collate(samples), torch.rand(2)


def mark_worker(worker_id):
    data.get_worker_info().dataset.mark = worker_id + random.randrange(1000)


def scenario(number):
    """The loader's arguments, made anew for each loader, and what the loop does."""
    pick = random.Random(number).choice
    length, kind, workers = pick([1, 7, 12]), pick([Indexed, Indexed, ByBatch, Flowing, Eager]), pick([0, 1, 2, 3])
    dataset = kind(length)
    dataset.failing = pick([(), (), (2, 3, 7)])
    generator = pick([None, torch.Generator().manual_seed(number)])
    options = with_workers(workers, persistent=pick([False, True])) | {
        "generator": generator,
        "batch_size": pick([None, 1, 3, 5]),
    }
    if options["batch_size"]:
        options.update(drop_last=pick([False, True]), collate_fn=pick([None, None, Box, list]))
    if workers:
        options.update(worker_init_fn=pick([None, mark_worker]), prefetch_factor=pick([None, 1, 3]))
    order = {}
    if issubclass(kind, Indexed):
        order = pick(
            [
                {},
                {"shuffle": True},
                {"shuffle": True},
                {"sampler": data.RandomSampler(dataset, True, 70, generator)},
                {"sampler": data.WeightedRandomSampler(range(1, length + 1), 9)},
                {"sampler": data.SubsetRandomSampler(range(length), generator)},
                {"sampler": data.DistributedSampler(dataset, 2, 1)},
                {"sampler": CountsItsPasses(length)},
                {"sampler": Endless(length)},
                {"batch_sampler": data.BatchSampler(Endless(length), 2, False), "batch_size": 1, "drop_last": False},
                {"batch_sampler": [[0], [length - 1, 0, 0]], "batch_size": 1, "drop_last": False},
            ]
        )
    return dataset, options | order


def record(loader_class, number):
    for seed in torch.manual_seed, random.seed, np.random.seed:
        seed(number)
    dataset, options = scenario(number)
    loader, events = loader_class(dataset, **options), []
    try:
        events.append(len(loader))
    except TypeError:
        events.append(TypeError)
    for _ in range(3):
        iterator = iter(loader)
        for _ in range(100):
            events.append(torch.rand(()))  # the training step draws too
            try:
                batch = next(iterator)
                events.append(vars(batch) if isinstance(batch, Box) else batch)
            except StopIteration:
                break
            except Exception as error:
                lines = [line for line in str(error).strip().splitlines() if not line.startswith("This happened ")]
                events.append((type(error), lines[0], lines[-1]))
        else:  # an endless pass can only be abandoned, and parity ends there
            break
    if loader_class is data.DataLoader and options.get("num_workers"):
        iterator._shutdown_workers()  # left to the collector, torch waits seconds for each worker
    return [*events, torch.rand(()), random.random(), np.random.rand()]


@pytest.mark.parametrize("number", range(int(os.environ.get("SCENARIOS", 100))))
def test_same_batches_lengths_worker_info_and_errors(number):
    assert_same(record(DataLoader, number), record(data.DataLoader, number))


@pytest.mark.parametrize("persistent", [False, True])
def test_parity_under_other_start_methods(persistent):
    def run(loader_class):
        torch.manual_seed(0)
        loader = loader_class(Augmented(9), 2, shuffle=True, **with_workers(2, "forkserver", persistent))
        return [*loader, *loader]

    assert_same(run(DataLoader), run(data.DataLoader))


@pytest.mark.parametrize("dataset", [Augmented(23), Stream(23)])
def test_out_of_order_gives_the_same_set(dataset):
    ours, theirs = (cls(dataset, 3, in_order=False, **with_workers(3)) for cls in (DataLoader, data.DataLoader))
    assert {tuple(batch[0].tolist()) for batch in ours} == {tuple(batch[0].tolist()) for batch in theirs}
    assert sorted(column(ours)) == list(range(23))


@pytest.mark.parametrize("options", [with_workers(0), with_workers(2), with_workers(2, persistent=True)])
def test_two_live_iterators(options):
    def run(loader_class):
        torch.manual_seed(0)
        loader = loader_class(list(range(12)), 2, shuffle=True, **options)
        first, second = iter(loader), iter(loader)
        return first is second, len(first), list(zip(first, second, strict=False))

    assert_same(run(DataLoader), run(data.DataLoader))


@pytest.mark.parametrize(
    "options",
    [
        *({name: -1} for name in ("num_workers", "timeout", "batch_size")),
        *({"prefetch_factor": 2}, {"persistent_workers": True}, {"multiprocessing_context": "fork"}, {"timeout": 1}),
        *(
            {"sampler": [0], "shuffle": True},
            {"batch_sampler": [[0]], "batch_size": 2},
            {"batch_sampler": [[0]], "shuffle": True},
        ),
        *({"batch_size": None, "drop_last": True}, {"num_workers": 1, "prefetch_factor": 0}),
        *({"dataset": Stream(2), "shuffle": True}, {"dataset": Stream(2), "sampler": [0]}),
        {"num_workers": 1, "worker_init_fn": lambda _: 1 / 0, "multiprocessing_context": "fork"},
        {"dataset": [torch.ones(2), torch.ones(3)], "batch_size": 2, "num_workers": 1},
        {"dataset": [torch.ones(2).to_sparse()], "num_workers": 1},
        {"dataset": [None], "num_workers": 1},
    ],
)
@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.filterwarnings("ignore:Exception ignored.*_MultiProcessingDataLoaderIter")  # torch's, half built
def test_same_errors(options, seed):
    def outcome(make):
        stage = "built"
        try:
            loader = make(**{"dataset": [1, 2]} | options)
            stage = "iter"
            iterator = iter(loader)
            stage = "next"
            next(iterator)
        except Exception as error:
            if stage == "next" and hasattr(iterator, "_shutdown_workers"):
                iterator._shutdown_workers()  # left to the collector, torch waits seconds for each worker
            return stage, type(error)

    assert outcome(lambda **given: DataLoader(**given, seed=seed)) == outcome(data.DataLoader) is not None


class Stuck:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        signal.pause()
        self[index]


def test_a_timeout_shows_where_the_worker_is(monkeypatch):
    monkeypatch.setattr("epochless._loader.execution.pool._GRACE", 0.2)
    with DataLoader(Stuck(), timeout=1, **with_workers(1)) as loader, pytest.raises(RuntimeError) as caught:
        next(iter(loader))
    assert str(caught.value).startswith("DataLoader timed out after 1 seconds")
    assert "test_parity.py" in str(caught.value)
    assert "in __getitem__" in str(caught.value)


@pytest.mark.parametrize("workers", [0, 1])
def test_stop_iteration_in_a_dataset_does_not_end_the_pass_silently(workers):
    class Stops(Stuck):
        def __getitem__(self, index):
            raise StopIteration

    with pytest.raises(RuntimeError, match="StopIteration"):
        list(DataLoader(Stops(), **with_workers(workers)))


@pytest.mark.parametrize("size", [2, 200])
def test_tensor_subclasses_and_mixed_dtypes_collate_alike(size):
    samples = [
        (
            tv_tensors.Image(torch.rand(3, size, size)),
            torch.ones(size, size, dtype=dtype),
            tv_tensors.Mask(torch.ones(size, size)),
        )
        for dtype in (torch.float32, torch.float64)
    ]
    for batch_size in 2, None:
        assert_same(*(list(cls(samples, batch_size, **with_workers(1))) for cls in (DataLoader, data.DataLoader)))


def test_a_stream_longer_than_it_said_warns():
    class Unsharded(Eager):
        def __len__(self):
            return 1

    loader = DataLoader(Unsharded(4), **with_workers(2))
    len(loader)
    with pytest.warns(UserWarning, match="was reported to be 1"):
        list(loader)


def test_the_signature_is_torchs():
    ours, theirs = (list(inspect.signature(cls).parameters.values()) for cls in (DataLoader, data.DataLoader))
    assert [(p.name, p.default, p.kind) for p in ours[: len(theirs)]] == [(p.name, p.default, p.kind) for p in theirs]
    assert [(p.name, p.kind) for p in ours[len(theirs) :]] == [
        (name, inspect.Parameter.KEYWORD_ONLY) for name in ("seed", "max_restarts", "unwatched", "shard", "max_errors")
    ]


def test_torchs_private_names_still_do_what_we_need(monkeypatch):
    monkeypatch.setattr("torch.utils.data._utils.worker._worker_info", None)
    torch_compat.set_worker_info(1, 2, 3, "dataset")
    info = data.get_worker_info()
    assert (info.id, info.num_workers, info.seed, info.dataset) == (1, 2, 3, "dataset")
    assert torch_compat.default_collate_fn_map[torch.Tensor] is torch_compat.collate_tensor_fn
    assert isinstance(iter(data.DataLoader([1])), torch_compat.BaseIterator)
    loader = data.DataLoader(Eager(2))
    assert (len(loader), torch_compat.reported_length(loader)) == (6, 6)


def test_datapipes_get_torchs_behaviour():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        pipe = data.datapipes.iter.IterableWrapper(range(6)).sharding_filter()
        loader = DataLoader(pipe, 3, **with_workers(2))
        assert [batch.tolist() for batch in loader] == [[0, 2, 4], [1, 3, 5]]
    assert loader.state_dict() == {}
    with pytest.raises(TypeError, match="DataPipes"):
        loader.steps(1)


@pytest.mark.parametrize(
    "options",
    [
        lambda dataset: {
            "batch_size": 2,
            "sampler": data.DistributedSampler(dataset, 2, 1),
            "collate_fn": Box,
            **with_workers(2),
        },
        lambda dataset: {"batch_sampler": [[0, 3], [1]], "collate_fn": Box},
        lambda dataset: {"batch_size": None, "shuffle": True},
        lambda dataset: {"dataset": Stream(5), "batch_size": 2, "drop_last": True},
    ],
)
def test_from_loader(options):
    dataset = Augmented(10)
    theirs = data.DataLoader(**{"dataset": dataset} | options(dataset))
    ours = DataLoader.from_loader(theirs, max_restarts=9)
    assert (ours.collate_fn, ours.dataset, ours.max_restarts) == (theirs.collate_fn, theirs.dataset, 9)
    if theirs.dataset is dataset:
        assert ours.batch_sampler is theirs.batch_sampler
        assert ours.sampler is theirs.sampler or theirs.batch_size is None
    runs = []
    for loader in ours, theirs:
        for seed in torch.manual_seed, random.seed, np.random.seed:
            seed(0)
        runs.append([getattr(batch, "batch", batch) for batch in loader])
    assert_same(*runs)


def test_from_loader_says_what_it_cannot_take():
    class Wrapper:
        def __init__(self):
            self.loader = data.DataLoader([1])

    class Own(data.DataLoader):
        def __iter__(self):
            return super().__iter__()

    with pytest.raises(TypeError, match=r"Pass its \.loader"):
        DataLoader.from_loader(Wrapper())
    with pytest.warns(EpochlessWarning, match="__iter__"):
        DataLoader.from_loader(Own([1]))


@pytest.mark.parametrize(
    "options", [{"seed": "a"}, {"seed": 0.5}, {"max_restarts": -1}, {"unwatched": [1]}, {"unwatched": 1}]
)
def test_our_options_are_checked(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        DataLoader([1], **options)


class Bucketing(CountsItsPasses):
    """Does work in __len__, as bucket samplers do."""

    def __len__(self):
        self.times_measured = getattr(self, "times_measured", 0) + 1
        return self.length


@pytest.mark.parametrize("workers", [0, 2])
def test_a_samplers_length_is_asked_for_only_when_torch_would(workers):
    def run(loader_class):
        np.random.seed(0)
        loader = loader_class(range(9), 2, sampler=Bucketing(9), **with_workers(workers))
        return list(loader), list(loader), vars(loader.sampler)

    assert_same(run(DataLoader), run(data.DataLoader))


def test_tensor_indices_travel_without_their_storage():
    order = torch.arange(20_000_000)
    loader = DataLoader(
        Augmented(0), 100, sampler=[order[index] for index in range(300)], timeout=20, **with_workers(1)
    )
    assert column(loader) == list(range(300))


def test_a_subclass_keeps_attributes_of_its_own():
    class Own(DataLoader):
        def __init__(self):
            self.seed, self.epoch, self.step = 5, "mine", None
            super().__init__(range(20), 20, shuffle=True)

    torch.manual_seed(0)
    expected = list(data.DataLoader(range(20), 20, shuffle=True))
    torch.manual_seed(0)
    loader = Own()
    assert_same(list(loader.steps(until=1)), expected)
    assert (loader.seed, loader.epoch, loader.step) == (5, "mine", None)
