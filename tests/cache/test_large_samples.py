"""Large samples are decoded a few at a time, and copied into their batch early. Nothing of that may show."""

import collections
import os
import signal
import weakref

import numpy as np
import pytest
import torch
from support import as_list, assert_same, once_each, with_workers
from torch.utils._pytree import tree_leaves

from epochless import DataLoader, EpochlessWarning, cached

Pair = collections.namedtuple("Pair", "left right")
COUNT = 20  # several runs' worth


class Photos:
    def __init__(self, after=None, length=COUNT):
        self.after, self.length = after, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        shape = 300, 400 + index, 3
        image = torch.from_numpy(np.random.default_rng(index).integers(256, size=shape, dtype=np.uint8))
        return self.after((image, index)) if self.after else (image, index)


def crop(sample):
    return sample[0][sample[1] : sample[1] + 120, 7:107]


def same_batches(ours, theirs):
    assert_same(*([batch_of_arrays(batch) for batch in batches] for batches in (ours, theirs)))


def batch_of_arrays(batch):
    """In a form that is quick to compare."""

    def described(leaf):
        raw = leaf.detach().resolve_conj().contiguous().view(torch.uint8).numpy().tobytes()
        return leaf.dtype, leaf.shape, leaf.stride(), leaf.requires_grad, raw

    structure = torch.utils._pytree.tree_structure(batch)
    return str(structure), [described(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in tree_leaves(batch)]


@pytest.fixture(params=[1, 2], ids=["1 thread", "2 threads"])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


AFTERS = {
    "tensor": crop,
    "tuple": lambda sample: (crop(sample), sample[1], f"name {sample[1]}"),
    "two views": lambda sample: [crop(sample).permute(2, 0, 1), crop(sample).flip(0).bfloat16()],
    "dict": lambda sample: {"label": sample[1], "image": crop(sample).float(), "more": {"mask": crop(sample) > 9}},
    "named tuple": lambda sample: Pair(crop(sample), sample[1]),
    "array": lambda sample: (crop(sample).numpy(), sample[1]),
    "conjugate": lambda sample: (crop(sample) * 1j).to(torch.complex128).conj(),
    "expanded": lambda sample: crop(sample)[:1].expand(200, -1, -1),
    "channels last": lambda sample: crop(sample)[None].permute(0, 3, 1, 2).clone(),
    "a later dtype": lambda sample: (crop(sample) / 2 if sample[1] == 13 else crop(sample), sample[1]),
    "a later list": lambda sample: (list if sample[1] > 10 else tuple)((crop(sample), sample[1])),
}


@pytest.mark.parametrize("after", AFTERS.values(), ids=AFTERS)
def test_the_batch_is_what_torch_collates(after, threads):
    cache = cached(Photos(), after=after)
    expected = list(torch.utils.data.DataLoader(Photos(after), COUNT - 1))
    for _ in range(2):
        same_batches(list(DataLoader(cache, COUNT - 1)), expected)
    assert (cache.stats().hits, cache.stats().misses) == (COUNT, COUNT)


@pytest.mark.parametrize("memory", [None, 0])
def test_batches_from_workers_stay_valid(memory):
    after = AFTERS["dict"]
    with DataLoader(cached(Photos(), after=after, memory=memory), 10, **with_workers(1, persistent=True)) as loader:
        same_batches([*loader, *loader, *loader], list(torch.utils.data.DataLoader(Photos(after), 10)) * 3)


def test_gradients_and_errors_are_torchs():
    batch = next(iter(DataLoader(cached(Photos(), after=lambda sample: crop(sample).float().requires_grad_()), COUNT)))
    assert batch.grad_fn is not None
    with pytest.raises(RuntimeError, match=r"equal size.* at entry 0 and .* at entry 15"):
        list(DataLoader(cached(Photos(), after=lambda sample: crop(sample)[: 120 - (sample[1] == 15)]), COUNT))


def test_a_tensor_that_is_changed_after_it_was_returned():
    kept = []

    def after(sample):
        if kept:
            kept.pop().zero_()
        kept.append(crop(sample))
        return kept[-1]

    batch = next(iter(DataLoader(cached(Photos(), after=after), COUNT)))
    assert [bool(image.any()) for image in batch] == [False] * (COUNT - 1) + [True]


def test_a_crop_does_not_keep_its_image_until_the_batch_is_done():
    images, alive = [], []

    def after(sample):
        images.append(weakref.ref(sample[0]))
        alive.append(sum(image() is not None for image in images))
        return crop(sample)

    cache = cached(Photos(), after=after)
    cache.warm(0, progress=False)
    for _ in range(2):  # the first has a new store's checks
        alive.clear()
        list(DataLoader(cache, COUNT))
    assert max(alive) < COUNT / 2


@pytest.mark.parametrize("collate", [None, as_list])
@pytest.mark.parametrize("action", ["invalidate", "close"])
def test_entries_that_go_away_in_the_middle_of_a_batch_are_loaded_again(action, collate):
    def after(sample):
        if armed and sample[1] == 2:
            getattr(cache, action)()
        return crop(sample).clone()

    armed, cache = False, cached(Photos(), after=after)
    expected = list(DataLoader(cache, COUNT, collate_fn=collate))
    armed = True
    same_batches(list(DataLoader(cache, COUNT, collate_fn=collate)), expected)
    assert COUNT < cache.stats().misses < 2 * COUNT or action == "close"


class Unreadable:
    def __reduce__(self):
        return int, ("not a number",)


@pytest.mark.parametrize("odd", [Unreadable(), memoryview(b"")], ids=["unreadable", "unstorable"])
def test_one_odd_sample_among_large_ones(odd):
    cache = cached(Photos(lambda sample: (sample[0], odd if sample[1] == 9 else sample[1])), ignore="after")
    with pytest.warns(EpochlessWarning, match="cannot be"):
        for _ in range(2):
            assert [label for _, label in cache.__getitems__(range(COUNT))] == [*range(9), odd, *range(10, COUNT)]


@pytest.mark.parametrize("size", [150_528, 100_003, 32_768, 16_383, 16_385])
def test_long_rows_are_gathered_whole(size, threads):
    class Rows(Photos):
        def __getitem__(self, index):
            return index, (torch.arange(size) * (index + 1) % 251).byte(), "text"

    loader = DataLoader(cached(Rows(length=70)), 64)
    same_batches([*loader, *loader], list(torch.utils.data.DataLoader(Rows(length=70), 64)) * 2)


def test_padded_entries_are_counted_and_given_back():
    cache = cached(Photos())
    data = cache._epochless_.tiered.segment.data
    expected = list(DataLoader(cache, COUNT, collate_fn=as_list))
    assert os.fstat(data).st_blocks * 512 == pytest.approx(cache.stats().bytes, abs=50_000)
    cache.invalidate(range(0, COUNT, 2))
    assert os.fstat(data).st_blocks * 512 == pytest.approx(cache.stats().bytes, abs=100_000)
    same_batches(list(DataLoader(cache, COUNT, collate_fn=as_list)), expected)
    assert cache.stats().misses == COUNT * 1.5


def test_an_invalidation_does_not_cost_what_the_batch_has_just_loaded(log):
    def after(sample):
        if sample[1] == 2:
            cache.invalidate(COUNT)
        return crop(sample)

    source = Photos(lambda sample: log.add(sample[1]) or sample, COUNT + 1)
    cache = cached(source, after=after, memory=0)
    next(iter(DataLoader(cache, COUNT)))
    assert log.counts() == once_each(COUNT)


class Alarm(Exception):
    pass


def ring():
    signal.raise_signal(signal.SIGUSR1)


class RingingBytes(bytearray):
    def __reduce_ex__(self, protocol):
        ring()


class Ringing:
    def __init__(self, when):
        self.when = when

    def __reduce__(self):
        return (ring, ()) if self.when == "decoding" else ring()


@pytest.mark.parametrize("indices", [[0], range(COUNT)], ids=["alone", "in runs"])
@pytest.mark.parametrize("when", ["decoding", "encoding", "looking"])
def test_what_a_signal_handler_raises_is_not_taken_for_a_bad_sample(when, indices):
    def handle(*_):
        raise Alarm

    source = Photos(lambda sample: (sample[0], Ringing(when)))
    source.table = RingingBytes() if when == "looking" else None
    previous = signal.signal(signal.SIGUSR1, handle)
    try:
        with pytest.raises(Alarm):
            cached(source, ignore="after", allow_random=True).__getitems__(indices)
    finally:
        signal.signal(signal.SIGUSR1, previous)
