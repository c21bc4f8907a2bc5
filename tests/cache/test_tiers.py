"""directory= and remote=, as users meet them. test_disk.py and test_remote.py test the tiers themselves."""

import multiprocessing
import shutil
import threading
import time

import numpy as np
import pytest
import torch
from PIL import Image
from servers import redis_server  # noqa: F401
from support import (
    ROOT,
    Augmented,
    Images,
    assert_same,
    column,
    count_ours,
    image_of,
    once_each,
    run_python,
    with_workers,
    write_script,
)
from torchvision import tv_tensors

from epochless import DataLoader, EpochlessWarning, cached, memoize
from epochless import _codec as codec
from epochless.cli import main

fork = multiprocessing.get_context("fork")

RUN = """
import sys, numpy, pathlib, torch
from support import Log
from epochless import DataLoader, cached, memoize

def helper(value):
    return value + HELPER

class Source:
    def __init__(self, scale):
        self.scale, self.log, self.words = scale, Log(sys.argv[2]), {"alpha", "beta", "gamma", "delta"}
        self.rows = [{"tags": frozenset({"a", "b", "c"}), "path": pathlib.Path(str(n))} for n in range(20)]
        self.pairs, self.table, self.weights = [(str(n), n) for n in range(5000)], numpy.eye(3), torch.ones(2)
    def __len__(self):
        return 6
    def __getitem__(self, index):
        self.log.add(index)
        return helper(index * self.scale) if "x" not in {"p", "q", "r"} else BODY

@memoize(directory=sys.argv[1])
def square(numbers):
    Log(sys.argv[2]).add("square")
    return sum(numbers) ** 2

for scale, version in eval(sys.argv[3]):
    cache = cached(Source(scale), directory=sys.argv[1], version=version)
    print(sum(DataLoader(cache, None, num_workers=2, multiprocessing_context="fork")))
print(square({1, 2}))
"""


def test_a_second_run_loads_nothing_and_a_changed_one_gets_nothing_old(tmp_path, log):
    def run(trials, hash_seed, helper="0", body="None"):
        log.clear()
        script = write_script(tmp_path, "\n" * hash_seed + RUN.replace("HELPER", helper).replace("BODY", body))
        output = run_python(script, tmp_path / "my cäche", log.path, trials, PYTHONHASHSEED=str(hash_seed)).stdout
        return list(map(int, output.split())), len(log.events())

    assert run([(1, None)], 1) == ([15, 9], 7)
    assert run([(1, None), (2, None), (1, "v2"), (2, None)], 2) == ([15, 30, 15, 30, 9], 12)
    assert run([(1, None)], 3, helper="1") == ([21, 9], 6)
    assert run([(1, None)], 4, body="0") == ([15, 9], 6)


def in_processes(*actions):
    processes = [fork.Process(target=action) for action in actions]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * len(actions)


def test_trials_share_a_folder_at_the_same_time(tmp_path, log):
    def trial(variable):
        cache = cached(Images(200, log, variable), directory=tmp_path / "cache")
        assert all(torch.equal(cache[index][0], image_of(index, variable)) for index in range(200))

    for _ in range(2):
        in_processes(lambda: trial(False), lambda: trial(True))
        assert set(log.counts().values()) == {2}


@pytest.mark.parametrize("workers", [0, 2])
def test_reads_from_disk_fill_the_memory_and_gather(workers, tmp_path, log):
    expected = list(torch.utils.data.DataLoader(Images(40), 10))
    for memory, entries in (0, 0), (0, 0), (None, 40):
        cache = cached(Images(40, log), directory=tmp_path / "cache", memory=memory)
        assert_same(list(DataLoader(cache, 10, **with_workers(workers, "forkserver"))), expected)
        assert cache.stats().entries == entries
    assert (log.counts(), cache.stats().hits) == (once_each(40), 40)


def test_invalidate_and_cache_clear_reach_the_disk(tmp_path, log):
    def make():
        return cached(Images(3, log), directory=tmp_path / "cache"), memoize(
            lambda n: log.add("f"), directory=tmp_path / "cache"
        )

    cache, function = make()
    list(cache), function(1)
    cache.invalidate(1)
    function.cache_clear()
    cache, function = make()
    list(cache), function(1)
    assert log.counts() == {"0": 1, "1": 2, "2": 1, "f": 2}


@pytest.mark.parametrize("option", ["directory", "name"])
def test_an_attribute_without_a_portable_digest_is_named(option, tmp_path):
    source, lock = Images(2), threading.Lock()
    source.guard = lock
    with pytest.raises(TypeError, match=r'attribute guard .* lock.*ignore=\["guard"\]'):
        cached(torch.utils.data.Subset(source, [0]), **{option: str(tmp_path)})
    assert cached(torch.utils.data.Subset(source, [1]), ignore=["guard"], **{option: str(tmp_path)})[0][1] == 1
    with pytest.raises(TypeError, match="but lock of"):
        memoize(lambda: lock, **{option: str(tmp_path)})


@pytest.mark.parametrize("damage", ["truncate", "flip"])
def test_a_damaged_folder_costs_misses_and_one_warning_over_all_workers(damage, tmp_path):
    list(cached(Images(300), directory=tmp_path / "cache"))
    largest = max(
        (path for path in (tmp_path / "cache").rglob("*") if path.is_file()), key=lambda path: path.stat().st_size
    )
    data = bytearray(largest.read_bytes())
    data[::500] = bytes(byte ^ 1 for byte in data[::500])
    largest.write_bytes(data if damage == "flip" else largest.read_bytes()[:20_000])
    cache = cached(Images(300), directory=tmp_path / "cache")
    with pytest.warns(EpochlessWarning) as caught:
        assert_same(list(DataLoader(cache, 10, **with_workers(3))), list(DataLoader(Images(300), 10)))
    assert count_ours(caught) == 1
    assert 0 < cache.stats().misses < 300


class Slow(Images):
    def __getitem__(self, index):
        time.sleep(0.002)  # so that the runs overlap
        return super().__getitem__(index)


def test_runs_that_share_only_the_server_load_each_sample_once(redis_server, log):  # noqa: F811
    def run():
        loader = DataLoader(cached(Slow(100, log), remote=redis_server.url), 10, shuffle=True)
        barrier.wait()
        assert sorted(column(loader, 1)) == list(range(100))

    barrier = fork.Barrier(2)
    in_processes(run, run)
    late = cached(Slow(100, log), remote=redis_server.url)
    assert column(DataLoader(late, 10, **with_workers(2, "forkserver")), 1) == list(range(100))
    assert log.counts() == once_each(100)


def test_a_server_that_is_down_costs_one_warning_over_all_workers(redis_server):  # noqa: F811
    cache = cached(Images(40), remote=redis_server.url)
    redis_server.stop()
    with pytest.warns(EpochlessWarning) as caught:
        assert column(DataLoader(cache, 4, **with_workers(3)), 1) == list(range(40))
    assert count_ours(caught) == 1


def test_remote_needs_the_secret(monkeypatch):
    monkeypatch.delenv("EPOCHLESS_SECRET", raising=False)
    with pytest.raises(ValueError, match="EPOCHLESS_SECRET"):
        cached([1], remote="redis://127.0.0.1:1")


def test_ls_and_clear(tmp_path, capsys):
    folder = tmp_path / "cache"
    list(cached(Images(5), directory=folder))
    (folder / "mine.txt").write_text("keep")
    assert main(["ls", str(folder)]) == main(["clear", str(folder)]) == 0
    _, row, cleared = capsys.readouterr().out.splitlines()
    assert (row.split()[0], row.split()[2], cleared.split()[:3]) == ("Images", "5", ["Removed", "5", "entries"])
    assert [path.name for path in folder.iterdir()] == ["mine.txt"]
    assert main(["ls", str(tmp_path / "missing")]) == 1
    assert "missing" in capsys.readouterr().err


def test_doctor_gives_advice_where_there_is_a_problem():
    code = "import resource as r, epochless.cli as c; r.setrlimit(r.RLIMIT_NOFILE, (200, 200)); c.main(['doctor'])"
    report = run_python("-c", code).stdout
    for subject in (
        "Python",
        f"torch {torch.__version__.partition('+')[0]}",
        "start method",
        "memory",
        "container limit",
        "/dev/shm",
    ):
        assert subject in " ".join(report.split())
    assert "ulimit -n 4096" in report.splitlines()[-1]


def stored_values():
    image = Image.new("P", (2, 1), 1)
    image.putpalette(bytes(range(8)), "RGBA")
    flat = {
        "x": torch.arange(6).reshape(2, 3).t(),
        "a": np.ones(2, ">f4"),
        "rest": (1, 0.5, True, None, "é", b"b", [np.int8(3)]),
    }
    boxes = tv_tensors.BoundingBoxes([[0, 1, 2, 3]], format="XYXY", canvas_size=(4, 4))
    return [
        flat,
        {
            1: flat,
            2: image,
            3: Image.open(ROOT / "tests" / "samples" / "tiny.png"),
            4: boxes,
            5: np.ones(1).view(np.recarray),
        },
    ]


def test_stored_values_of_format_1_decode(tmp_path):
    for number, value in enumerate(stored_values()):
        assert_same(codec.decode((ROOT / "tests" / "samples" / f"value-v1-{number}.bin").read_bytes()), value)


def test_a_stored_cache_of_format_1_still_hits(tmp_path):
    """Its source is a plain dict, whose identity holds no bytecode and so no Python version."""
    folder = shutil.copytree(ROOT / "tests" / "samples" / "cache-v1", tmp_path / "cache")
    for path in folder, *folder.rglob("*"):
        path.chmod(0o700)
    cache = cached({0: "zero", "key": (torch.ones(2), 1.5)}, directory=folder, version=1)
    assert_same([cache[0], cache["key"]], ["zero", (torch.ones(2), 1.5)])
    assert cache.stats().hits == 2


@pytest.mark.filterwarnings("ignore:.*changed, so its cache")
@pytest.mark.parametrize("ending", ["look", "close", "collect"])
def test_loads_after_an_unnoticed_edit_do_not_stay_under_the_old_identity(ending, tmp_path):
    cache = cached(Images(4), directory=tmp_path / "cache")
    cache.labels[3] = 99
    assert cache[3][1] == 99
    {"look": cache.__len__, "close": cache.close, "collect": int}[ending]()
    cache = cache if ending != "collect" else None
    assert cached(Images(4), directory=tmp_path / "cache")[3][1] == 3


def scaled_by(scale):
    class Made(Images):
        def __getitem__(self, index):
            return scale

    return Made(1)


def with_default(setting):
    class Made(Images):
        def __getitem__(self, index, setting=setting):
            return setting

    return Made(1)


@pytest.mark.parametrize("make", [scaled_by, with_default])
def test_settings_held_by_code_are_part_of_the_identity(make, tmp_path):
    settings = [2, 3, (2, 2), (3, 3), np.float16, np.float64, [1], [2]]
    for hits in 0, 1:
        for setting in settings:
            cache = cached(make(setting), directory=tmp_path / "cache")
            assert (cache[0], cache.stats().hits) == (setting, hits)


def test_frozen_draws_are_not_served_to_a_run_that_did_not_allow_them(tmp_path):
    list(zip(range(3), cached(Augmented(3), directory=tmp_path / "cache", allow_random=True), strict=False))
    cache = cached(Augmented(3), directory=tmp_path / "cache")
    assert cache[0] != cache[0]
    assert cache.stats().misses == 1
