"""A limit on the process costs speed and a warning that names it, and the samples stay right."""

import errno
import mmap
import os
import resource
import sys
import threading

import numpy as np
import pytest
import torch
from limited import become_a_user_without_processes, in_a_child, leave_addresses, limit, warnings_of_ours
from support import Stream, Values, column, with_workers

from epochless import DataLoader, SharedDict, SharedList, cached, memoize
from epochless._api import doctor
from epochless._loader.execution import pinning
from epochless._watch import buffers

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems enforce these limits differently")


class Blocks:
    def __init__(self, length, size):
        self.length, self.size = length, size

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.full((self.size,), index % 251, dtype=torch.uint8), index


def check_epochs(loader, epochs=2):
    for _ in range(epochs):
        seen = []
        for blocks, labels in loader:
            assert (blocks[:, ::1000] == (labels % 251)[:, None]).all()
            seen += labels.tolist()
        assert sorted(seen) == list(range(len(loader.dataset)))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("size", [20_000, 200_000])
def test_a_cache_larger_than_the_address_space_still_serves_every_sample(workers, size):
    def check():
        cache = cached(Blocks(length := 150_000_000 // size, size))
        leave_addresses(120_000_000)
        with warnings_of_ours() as given:
            check_epochs(DataLoader(cache, 16, shuffle=True, **with_workers(workers)))
            assert (cache.stats().hits, cache.stats().misses) == (length, length)
            cache.invalidate([0, 1])
        assert cache.stats().entries == length - 2
        assert ["ulimit -v" in text for text in given] == [True]
        mmap.mmap(-1, 60_000_000).close()  # the program's share is still there

    in_a_child(check)


def test_a_cache_that_fits_the_address_space_is_mapped_without_a_warning():
    def check():
        cache = cached(Blocks(200, 20_000))
        leave_addresses(200_000_000)
        check_epochs(DataLoader(cache, 16))

    in_a_child(check)


def test_a_file_size_limit_is_named_by_the_cache_and_by_the_batches():
    def check():
        limit(resource.RLIMIT_FSIZE, 2**20)
        cache = cached(Blocks(100, 50_000))
        with warnings_of_ours() as given:
            check_epochs(DataLoader(cache, 32, **with_workers(2)))
        assert 15 <= cache.stats().entries == cache.stats().hits
        assert len(given) == 2 and all("ulimit -f, is 1.05 MB" in text and "memory=" not in text for text in given)

    in_a_child(check)


@pytest.mark.parametrize("size", [0, 1024, 8192, 200_000])
def test_even_an_index_need_not_fit_in_a_file(size):
    def check():
        limit(resource.RLIMIT_FSIZE, size)
        cache, double = cached(Blocks(100_000, 30)), memoize(lambda number: 2 * number)
        with warnings_of_ours() as given:
            for _ in range(2):
                assert column(DataLoader(cache, 64, sampler=range(5000)), 1) == list(range(5000))
            assert [double(number) for number in range(5000)] == list(range(0, 10_000, 2))
        assert ["ulimit -f" in text for text in given] == [True, True]
        with pytest.raises(MemoryError, match="ulimit -f"):
            SharedDict({0: bytes(300_000)})
        with pytest.raises(OSError, match=r"SharedList has no room.*ulimit -f"):
            SharedList([bytes(300_000)])

    in_a_child(check)


@pytest.mark.parametrize(("length", "size"), [(100, 50_000), (8000, 1)], ids=["values", "index"])
def test_a_file_size_limit_is_named_by_a_folder(length, size, tmp_path):
    def check():
        limit(resource.RLIMIT_FSIZE, 2**17)
        with warnings_of_ours() as given:
            cache = cached(Blocks(length, size) if size > 1 else range(length), memory=0, directory=tmp_path)
            assert sum(1 for _ in range(2) for _ in DataLoader(cache, 50)) == length // 25
        assert ["ulimit -f" in text for text in given] == [True], given

    in_a_child(check)


def test_a_dataset_and_an_edit_over_the_file_size_limit_reach_workers_that_are_not_forked():
    def check():
        limit(resource.RLIMIT_FSIZE, 2**20)
        dataset = Values(np.zeros(500_000))
        with (
            warnings_of_ours() as given,
            DataLoader(dataset, sampler=[499_999], **with_workers(1, "spawn", True)) as loader,
        ):
            assert column(loader) == [0]
            loader.multiprocessing_context = "fork"  # which starts faster
            assert column(loader) == [0]
            dataset.data = np.ones(500_000)
            assert column(loader) == [1]
        assert ["ulimit -f" in text for text in given] == [True, True]

    in_a_child(check)


def without_more_processes():
    list(DataLoader(cached([0]), **with_workers(1)))  # imports what another user may not be allowed to read
    become_a_user_without_processes()
    limit(resource.RLIMIT_NPROC, 1)


def test_without_more_processes_the_trainer_loads():
    def check():
        without_more_processes()
        loader = DataLoader(cached(Blocks(50, 10)), 8, shuffle=True, timeout=30, **with_workers(4, persistent=True))
        with warnings_of_ours() as given:
            check_epochs(loader)
            assert column(iter(DataLoader(Stream(10), 2, **with_workers(2)))) == list(range(10))
        assert ["ulimit -u" in text and "num_workers=0" in text for text in given] == [True, True]
        with pytest.raises(OSError, match="ulimit -u") as raised:
            list(DataLoader([1], worker_init_fn=print, **with_workers(1)))
        assert raised.value.errno == errno.EAGAIN

    in_a_child(check)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a user whose processes can be counted")
def test_with_room_for_some_workers_the_seeded_batches_are_the_same():
    def check():
        expected = column(DataLoader(Values(range(40)), 4, shuffle=True, seed=0).steps(20))
        without_more_processes()
        limit(resource.RLIMIT_NPROC, 5)
        loader = DataLoader(Values(range(40)), 4, shuffle=True, seed=0, **with_workers(8))
        with warnings_of_ours() as given, loader:
            batches = list(loader.steps(20))
        assert column(batches) == expected
        assert len(set(column(batches, 1)) - {os.getpid()}) == loader.num_workers == 2
        assert ["cannot start 8 workers" in text for text in given] == [True]

    in_a_child(check)


def test_a_large_array_is_hashed_alike_without_threads():
    def check():
        blocks = buffers.blocks(np.arange(buffers._BLOCK, dtype=np.int32))
        expected = buffers.hash_all(blocks)
        without_more_processes()
        with pytest.raises(RuntimeError):
            threading.Thread().start()
        assert buffers.hash_all(blocks) == expected

    in_a_child(check)


class Pinnable:
    def __init__(self, samples):
        self.samples = samples

    def pin_memory(self):
        return "pinned", *self.samples


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a user whose processes can be counted")
def test_without_threads_batches_are_still_pinned(monkeypatch):
    def check():
        without_more_processes()
        limit(resource.RLIMIT_NPROC, 2)
        with warnings_of_ours() as given:
            batches = list(DataLoader(range(2), collate_fn=Pinnable, pin_memory=True, **with_workers(1)))
        assert batches == [("pinned", 0), ("pinned", 1)]
        assert ["pin_memory" in text and "ulimit -u" in text for text in given] == [True]

    monkeypatch.setattr(pinning, "can_pin", lambda: True)
    monkeypatch.setattr(pinning, "_current_device", lambda: 0)
    in_a_child(check)


def test_the_doctor_names_the_limits():
    def check():
        limit(resource.RLIMIT_FSIZE, 2**30)
        limit(resource.RLIMIT_NPROC, 100)
        leave_addresses(2**32)
        assert all(f"`ulimit -{letter}`" in doctor.report() for letter in "fuv")

    in_a_child(check)
