"""The cache never takes the machine down."""

import gc
import os
import shutil
import subprocess
import sys

import pytest
import torch
from support import ROOT, Images, count_ours, environment, run_python, shared_bytes, with_workers, write_script

from epochless import DataLoader, EpochlessWarning, SharedDict, cached, memoize
from epochless._store.shm import budget
from epochless._store.shm.budget import Memory, memory_limits


class Blocks:
    def __init__(self, length, size):
        self.length, self.size = length, size

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.full((self.size,), index % 256, dtype=torch.uint8), index


@pytest.mark.parametrize("workers", [0, 3])
def test_memory_for_half_gives_half_the_hits(workers):
    cache = cached(Blocks(1000, 3072), memory=500 * 3072)
    loader = DataLoader(cache, 32, shuffle=True, **with_workers(workers))
    with pytest.warns(EpochlessWarning, match=r"full.* of 1,000 samples \(\d+%\)") as caught:
        for _ in range(4):
            assert all(torch.equal(blocks[:, -1], (labels % 256).byte()) for blocks, labels in loader)
    assert count_ours(caught) == 1
    assert cache.stats().hits / 3000 == pytest.approx(0.5, abs=0.02)
    assert cache.stats().bytes <= 500 * 3072


def test_a_full_memoize_stops_growing():
    identity, before = memoize(lambda value: value, memory="10kB"), shared_bytes()
    with pytest.warns(EpochlessWarning, match="full"):
        assert all(identity(value) == value for value in range(20_000))
    assert shared_bytes() - before < 200_000


def test_warm_stops_when_the_cache_is_full(log):
    with pytest.warns(EpochlessWarning, match="full"):
        cached(Images(2000, log), memory="10kB").warm(0, progress=False)
    assert len(log.events()) <= 128


CGROUPS = {
    "v1": {
        "proc/self/cgroup": "5:cpu:/\n4:memory:/job/step\n",
        "sys/fs/cgroup/memory/job/step/memory.limit_in_bytes": "9223372036854771712",
        "sys/fs/cgroup/memory/job/memory.limit_in_bytes": "8000000",
        "sys/fs/cgroup/memory/job/memory.usage_in_bytes": "5000000",
        "sys/fs/cgroup/memory/job/memory.stat": "total_inactive_file 1000000\ntotal_shmem 5\n",
    },
    "v2 in a container": {
        "proc/self/cgroup": "0::/hidden/path\n",
        "sys/fs/cgroup/hidden/memory.max": "max\n",
        "sys/fs/cgroup/memory.max": "8000000\n",
        "sys/fs/cgroup/memory.current": "5000000\n",
        "sys/fs/cgroup/memory.stat": "inactive_file 600000\nactive_file 400000\nshmem 5\n",
    },
}


@pytest.mark.parametrize("files", CGROUPS.values(), ids=CGROUPS)
def test_the_default_budget_keeps_a_quarter_of_a_cgroup_free(files, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory_limits(tmp_path)[1:] == [Memory(8_000_000, 4_000_000)]

    def charged():
        (usage,) = (name for name in files if "usage" in name or "current" in name)
        (tmp_path / usage).write_text(str(5_000_000 + shared_bytes() - before))
        return memory_limits(tmp_path)

    gc.collect()  # or the caches of earlier tests may go in the middle of this one
    caches, before = [cached(Blocks(300, 10_000)) for _ in range(2)], shared_bytes()
    monkeypatch.setattr(budget, "memory_limits", charged)
    with pytest.warns(EpochlessWarning, match="a quarter of the memory"):
        assert all(cache[index][1] == index for index in range(300) for cache in caches)
    assert 1_900_000 < sum(cache.stats().bytes for cache in caches) < 2_050_000
    with pytest.raises(MemoryError):
        SharedDict({0: bytes(100_000)})


def test_close_gives_the_memory_back_under_forked_workers():
    before, cache = shared_bytes(), cached(Blocks(200, 100_000))
    loader = torch.utils.data.DataLoader(cache, 20, **with_workers(2, persistent=True))
    list(loader)
    data = os.dup(cache._epochless_.tiered.segment.data)
    assert shared_bytes() - before > 20_000_000
    cache.close()
    assert os.fstat(data).st_blocks == 0
    os.close(data)
    assert all(torch.equal(blocks[:, 0], labels.byte()) for blocks, labels in loader)
    assert cache[3][1] == 3


def test_a_64_mb_dev_shm_is_enough(tmp_path):
    mount = [
        "unshare",
        "--mount",
        "--map-root-user",
        "sh",
        "-c",
        'mount -t tmpfs -o size=64m shm /dev/shm && exec "$@"',
        "-",
    ]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"], capture_output=True).returncode:
        pytest.skip("mount namespaces are not available")
    script = write_script(
        tmp_path,
        """
        import shutil, torch, epochless
        class Large:
            def __init__(self): self.data = torch.ones(20, 5_000_000, dtype=torch.uint8)
            def __len__(self): return 20
            def __getitem__(self, index): return self.data[index]
        if __name__ == "__main__":
            for dataset, method in (Large(), "forkserver"), (epochless.cached(Large()), "fork"):
                loader = epochless.DataLoader(dataset, 20, num_workers=1, multiprocessing_context=method)
                print([int(batch.count_nonzero()) for _ in range(2) for batch in loader])
            print(shutil.disk_usage("/dev/shm").total)
        """,
    )
    result = subprocess.run([*mount, sys.executable, script], env=environment(), capture_output=True, text=True)
    assert result.stdout.splitlines() == ["[100000000, 100000000]"] * 2 + [str(2**26)], result.stderr


@pytest.mark.timeout(600)
def test_the_temporary_file_fallback_passes_the_same_tests():
    files = "cache/test_large_samples cache/test_memoize cache/test_containers cache/test_memory"
    files += " cache/test_races store/test_named test_end_to_end"
    paths = [ROOT / "tests" / f"{name}.py" for name in files.split()]
    # Without the slow ones that test only the codec, and with fewer of the workers that are slow to start.
    selection = "not (fallback or dev_shm or need_few or hit_equals or what_torch_collates or every_dtype or 6-fork)"
    selection += " and (not spawn or 2-spawn-True-ours) and not (forkserver or stress or main_script or stopped)"
    arguments = "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", "-k", selection, *paths
    assert " passed" in run_python(*arguments, timeout=590, EPOCHLESS_FALLBACK="1").stdout
