"""What the budget counts: the index, every kind of cgroup limit, and the disk under temporary files."""

import gc
import os
import shutil
import tempfile

import numpy as np
import pytest
from limited import in_a_child, warnings_of_ours
from support import column, shared_bytes, with_workers

from epochless import DataLoader, EpochlessWarning, SharedDict, cached
from epochless._store.shm import budget
from epochless._store.shm.budget import Memory, memory_limits
from epochless._system import posix as system

V1, V2, LIMIT = "sys/fs/cgroup/memory/", "sys/fs/cgroup/", 8_000_000
NONE = 9223372036854771712
TREES = {
    "memory.high alone": ("0::/", {V2 + "memory.max": "max", V2 + "memory.high": LIMIT, V2 + "memory.current": 1000}),
    "memory.high below memory.max": (
        "0::/job",
        {V2 + "job/memory.max": 2 * LIMIT, V2 + "job/memory.high": LIMIT, V2 + "job/memory.current": 1000},
    ),
    "a parent that is out of sight": (
        "4:memory:/ecs/task/container",
        {
            V1 + "memory.limit_in_bytes": NONE,
            V1 + "memory.usage_in_bytes": 1500,
            V1 + "memory.stat": f"hierarchical_memory_limit {LIMIT}\ntotal_inactive_file 500",
        },
    ),
    "no memory.stat": ("4:memory:/", {V1 + "memory.limit_in_bytes": LIMIT, V1 + "memory.usage_in_bytes": 1000}),
}


@pytest.mark.parametrize(("group", "files"), TREES.values(), ids=TREES)
def test_a_cgroups_limit_is_found(group, files, tmp_path):
    for name, text in {"proc/self/cgroup": group, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert memory_limits(tmp_path)[1:] == [Memory(LIMIT, LIMIT - 1000)]


class Numbers:
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return index, bytes(500)


@pytest.mark.filterwarnings("ignore:The cache of Numbers is full")
@pytest.mark.parametrize(("length", "memory"), [(200_000_000, 3_000_000), (200_000_000, 0), (500_000, 8_000_000)])
def test_the_index_counts(length, memory):
    gc.collect()
    before, cache = shared_bytes(), cached(Numbers(length), memory=memory)
    for indices in np.random.default_rng(0).integers(0, length, (40, 500)).tolist():
        assert [index for index, _ in cache.__getitems__(indices)] == indices
    assert 0.8 * memory <= shared_bytes() - before <= memory + 1_300_000


def test_a_cache_that_hashes_its_indices_loads_each_once_and_forgets_them():
    cache, order = cached(Numbers(10**8), memory="10MB"), list(range(7, 10**8, 10**5))
    loader = DataLoader(cache, 64, sampler=order, **with_workers(2))
    assert column(loader) == column(loader) == order
    cache.invalidate(order[:10])
    assert column(loader) == order
    assert (cache.stats().misses, cache.stats().entries) == (1010, 1000)


def test_a_folder_is_read_whatever_the_budget_that_filled_it(tmp_path):
    order = list(range(0, 10**6, 10**4))
    for memory in "100MB", 0:
        cache = cached(Numbers(10**6), memory=memory, directory=tmp_path)
        assert column(DataLoader(cache, 50, sampler=order)) == order
    assert cache.stats().misses == 0


def test_an_explicit_budget_is_not_blamed_for_a_full_machine(monkeypatch):
    monkeypatch.setattr(budget, "memory_limits", lambda: [Memory(10**9, 10**6)])
    with pytest.warns(EpochlessWarning, match=r"full \(a twentieth of the memory is kept free\).* Free memory"):
        cached([1], memory="100MB")[0]


@pytest.mark.parametrize("memory", [None, "1GB"])
def test_temporary_files_leave_a_reserve_of_disk(memory, monkeypatch, tmp_path):
    """On a disk of 100 MB, of which all that this process did not write is 80 MB."""

    def check():
        system.FALLBACK, tempfile.tempdir, before = True, str(tmp_path), shared_bytes()

        def free():
            return 20_000_000 - (shared_bytes() - before)

        monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(10**8, 10**8 - free(), free()))
        cache = cached([bytes(100_000)] * 300, memory=memory)
        with warnings_of_ours() as given:
            assert all(len(cache[index]) == 100_000 for index in range(300))
        reserve = 2_000_000 if memory else 10_000_000
        assert reserve - 200_000 < free() < reserve + 1_000_000
        assert [str(tmp_path) in text and "Point TMPDIR" in text for text in given] == [True]
        with pytest.raises(MemoryError, match="TMPDIR"):
            SharedDict({0: bytes(2_000_000)}, memory=memory)

    in_a_child(check)


@pytest.mark.skipif(system.FALLBACK, reason="needs memfd")
@pytest.mark.parametrize("old_libc", [False, True])
def test_a_python_without_memfd_create_uses_the_system_call(old_libc, monkeypatch):
    class Libc:
        syscall = system._libc.syscall

    monkeypatch.delattr(os, "memfd_create", raising=False)
    if old_libc:
        monkeypatch.setattr(system, "_libc", Libc)
    assert system._has_memfd_and_proc()
    with open(system.nameless_file("test")) as file:
        assert os.readlink(f"/proc/self/fd/{file.fileno()}").startswith("/memfd:epochless-test")
        assert not os.get_inheritable(file.fileno())
