"""What no scan can see is found by checks, and never costs more loads than the plain program makes."""

import ctypes
import multiprocessing
import os
import random
import sqlite3
import threading
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
import torch
from PIL import Image, ImageFile
from support import assert_same, in_a_check, with_workers
from torchvision.datasets import ImageFolder

from epochless import DataLoader, EpochlessWarning, cached
from epochless._cache import rounds

COUNT = 48
quietly = pytest.mark.filterwarnings("ignore::epochless.EpochlessWarning")
every_loader = pytest.mark.parametrize(
    ("loader_class", "workers"), [(DataLoader, 0), (DataLoader, 2), (torch.utils.data.DataLoader, 2)]
)


class Source:
    def __init__(self, load, held=None):
        self.load, self.held = load, held

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return self.load(self, index)


def epoch(dataset, loader_class=torch.utils.data.DataLoader, workers=0, **options):
    torch.manual_seed(0), random.seed(0)
    loader = loader_class(dataset, 4, shuffle=True, collate_fn=list, **with_workers(workers), **options)
    return [sample for batch in loader for sample in batch]


def from_the_environment(patch, tmp_path):
    return Source(lambda self, index: index * int(os.environ.get("GAIN", 1))), lambda: patch.setenv("GAIN", "2")


def from_a_package(patch, tmp_path):
    source = Source(lambda self, index: (index, str(np.array([1 / 3])), ImageFile.LOAD_TRUNCATED_IMAGES))
    return source, lambda: patch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)


def from_clahe(patch, tmp_path):
    image = np.random.default_rng(0).integers(90, 120, (64, 64), np.uint8)
    source = Source(lambda self, index: self.held.apply(image + index), cv2.createCLAHE(1.0, (2, 2)))
    return source, lambda: source.held.setClipLimit(30.0)


def table_in(path):
    database = sqlite3.connect(path, isolation_level=None)
    database.execute("CREATE TABLE labels (label)")
    database.executemany("INSERT INTO labels VALUES (?)", [(0,)] * COUNT)
    return database, lambda: database.execute("UPDATE labels SET label = 1 WHERE rowid = 30")


def from_a_table(patch, tmp_path, name=":memory:"):
    database, change = table_in(name)
    query = "SELECT label FROM labels WHERE rowid = ?"
    return Source(lambda self, index: self.held.execute(query, (index + 1,)).fetchone(), database), change


def from_a_table_in_a_file(patch, tmp_path):
    def load(self, index):
        return sqlite3.connect(self.held).execute("SELECT label FROM labels WHERE rowid = ?", (index + 1,)).fetchone()

    return Source(load, str(tmp_path / "labels.db")), table_in(tmp_path / "labels.db")[1]


@quietly
@every_loader
@pytest.mark.parametrize(
    "make", [from_the_environment, from_a_package, from_clahe, from_a_table, from_a_table_in_a_file]
)
def test_a_change_shows_in_the_next_epoch(make, loader_class, workers, monkeypatch, tmp_path):
    source, change = make(monkeypatch, tmp_path)
    cache = cached(source)
    for _ in range(3):
        before = epoch(cache, loader_class, workers)
    assert cache.stats().hits == 2 * COUNT
    change()
    assert_same(epoch(cache, loader_class, workers), epoch(source))
    assert repr(before) != repr(epoch(source))


@quietly
@every_loader
def test_one_item_of_a_managers_dict(loader_class, workers):
    with multiprocessing.get_context("fork").Manager() as manager:
        source = Source(lambda self, index: self.held[index], manager.dict(dict.fromkeys(range(COUNT), 0)))
        cache = cached(source)
        assert [sum(epoch(cache, loader_class, workers)) for _ in range(2)] == [0, 0]
        source.held[30] = 5
        assert sum(epoch(cache, loader_class, workers)) == 5


@quietly
@pytest.mark.parametrize("loader_class", [DataLoader, torch.utils.data.DataLoader])
@pytest.mark.parametrize("depends_on", ["the worker", "the epoch"])
def test_a_value_from_worker_init_fn(depends_on, loader_class):
    def run(dataset, cls):
        for number in range(4):
            torch.manual_seed(number)

            def start(worker, number=number):
                info = torch.utils.data.get_worker_info()
                info.dataset.held = worker if depends_on == "the worker" else number

            yield list(cls(dataset, 4, shuffle=True, worker_init_fn=start, collate_fn=list, **with_workers(2)))

    source = Source(lambda self, index: (index, self.held))
    assert list(run(cached(source), loader_class)) == list(run(source, torch.utils.data.DataLoader))


class EveryThird:
    def __init__(self):
        self.calls = 0

    def __call__(self, value):
        self.calls += 1
        return -value if self.calls % 3 == 0 else value


@quietly
@every_loader
def test_a_counter_inside_a_transform(loader_class, workers):
    plain, cache = (
        wrap(Source(lambda self, index: self.held(index), EveryThird())) for wrap in (lambda it: it, cached)
    )
    for _ in range(3):
        assert epoch(cache, loader_class, workers) == epoch(plain, workers=workers)


def compiled_by_numba():
    draw = pytest.importorskip("numba").njit(lambda: np.random.random())
    draw()
    return draw


def written_in_rust():
    polars = pytest.importorskip("polars")
    return lambda: tuple(polars.Series(range(20)).shuffle())


GENERATORS = {
    "C": lambda: ctypes.CDLL(None).rand,
    "OpenCV": lambda: lambda: cv2.randu(np.zeros(1), 0, 1).item(),
    "Numba": compiled_by_numba,
    "Rust": written_in_rust,
}


@quietly
@pytest.mark.parametrize("name", GENERATORS)
def test_a_generator_that_python_cannot_see_is_not_frozen(name):
    cache = cached(Source(lambda self, index: self.held(), GENERATORS[name]()), ignore="held")
    assert len({sample for _ in range(4) for sample in epoch(cache, DataLoader)}) == 4 * COUNT
    assert "Level: plain" in cache.explain()


def test_one_difference_costs_one_reload_and_a_second_ends_the_caching(monkeypatch):
    cache = cached(from_the_environment(monkeypatch, None)[0])
    epoch(cache)
    monkeypatch.setenv("GAIN", "2")
    with pytest.warns(EpochlessWarning, match="A check has found that Source .* sample"):
        epoch(cache), epoch(cache), epoch(cache)
    assert COUNT * 2 <= cache.stats().misses <= COUNT * 2 + 1 and "Level: cut" in cache.explain()
    monkeypatch.setenv("GAIN", "3")
    assert sorted(epoch(cache)) == list(range(0, 3 * COUNT, 3))
    assert (cache.stats().entries, cache.stats().not_stored["changed"] >= COUNT - 4) == (0, True)
    assert "Level: plain, because its samples keep changing" in cache.explain()


@quietly
def test_a_difference_reaches_the_disk(monkeypatch, tmp_path):
    source, change = from_the_environment(monkeypatch, tmp_path)
    epoch(cached(source, directory=tmp_path))
    change()
    assert epoch(cached(source, directory=tmp_path)) == epoch(source)
    assert epoch(later := cached(source, directory=tmp_path)) == epoch(source)
    assert later.stats().misses <= 1


@quietly
def test_batches_that_were_made_ahead_from_wrong_entries_are_made_again(tmp_path):
    """The second worker's check passes, and it is done with its batch before the first one finds a difference."""
    fork = multiprocessing.get_context("fork")
    made = fork.Event()

    def load(self, index):
        if index == 0 and in_a_check() and os.environ.get("ARMED"):
            made.wait()
        return int(os.environ.get("ARMED", 0)) * (index != 4)

    def collate(samples):
        if torch.utils.data.get_worker_info().id and os.environ.get("ARMED"):
            made.set()
        return samples

    cache = cached(Source(load), ignore="made")
    for _ in range(2):
        epoch(cache)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ARMED", "1")
        loader = DataLoader(cache, batch_sampler=[[0], [4, 5, 6, 7]], collate_fn=collate, **with_workers(2))
        assert list(loader) == [[1], [0, 1, 1, 1]]


@every_loader
def test_a_check_is_the_only_run_of_its_sample_and_counts_as_a_hit(loader_class, workers, tmp_path):
    def load(self, index):
        with open(self.held, "a") as file:
            file.write(f"{index}\n")
        return index, random.random()

    cache = cached(Source(load, tmp_path / "log"))
    for number in range(3):
        (tmp_path / "log").write_text("")
        before, found = cache.stats().checks, epoch(cache, loader_class, workers)
        runs = (tmp_path / "log").read_text().split()
        assert len(runs) == len(set(runs)) == (cache.stats().checks - before if number else COUNT) > 0
        assert found == epoch(cache.dataset, workers=workers)
    assert (cache.stats().hits, cache.stats().misses) == (2 * COUNT, COUNT)


def test_an_origin_that_cannot_be_reached_leaves_its_entries_in_use(monkeypatch):
    def load(self, index):
        if os.environ.get("DOWN"):
            raise ConnectionError
        return index

    cache = cached(Source(load))
    expected = epoch(cache)
    monkeypatch.setenv("DOWN", "1")
    assert (epoch(cache), cache.stats().misses) == (expected, COUNT)


def test_allow_random_is_not_checked():
    cache = cached(Source(lambda self, index: os.urandom(4)), allow_random=True)
    assert (epoch(cache), cache.stats().checks) == (epoch(cache), 0)


def test_another_threads_draw_during_a_check_is_no_difference():
    def load(self, index):
        if in_a_check():
            asked.set(), drawn.wait()
        return index

    asked, drawn = threading.Event(), threading.Event()
    with ThreadPoolExecutor(2) as pool:
        cache = cached(Source(load), ignore=["asked", "drawn"])
        cache[0]
        pool.submit(lambda: (asked.wait(), torch.rand(()), drawn.set()))
        assert (cache[0], cache.stats().checks, cache.stats().entries) == (0, 1, 1)


def test_warnings_and_tracebacks_quote_the_users_lines():
    class Complains(Source):
        def __getitem__(self, index):
            warnings.warn("an old file", stacklevel=1)
            image = Image.new("L", (1 // index, 1))
            return image, [random.random()][index - 1]

    cache = cached(Complains(None))
    for index, quoted in (0, "1 // index"), (2, "[index - 1]"), *[(2, "[index - 1]")] * 12:
        with warnings.catch_warnings(record=True) as caught, pytest.raises((ZeroDivisionError, IndexError)) as raised:
            warnings.simplefilter("always")
            cache[index]
        last = traceback.extract_tb(raised.tb)[-1]
        assert (last.filename, last.name, quoted in last.line) == (__file__, "__getitem__", True)
        for each in caught:
            assert "an old file" in warnings.formatwarning("", each.category, each.filename, each.lineno)


def test_stats_count_what_was_not_stored_by_reason(tmp_path):
    def load(self, index):
        if index < 3:
            return getattr(random, "random")()  # noqa: B009
        try:
            return np.load(f"{self.held}/gone.npy") if index < 5 else memoryview(b"") if index == 5 else index
        except OSError:
            return -1

    cache = cached(Source(load, tmp_path))
    with pytest.warns(EpochlessWarning):
        epoch(cache)
    assert (cache.stats().not_stored, cache.stats().entries) == ({"random": 3, "failed": 2, "unstorable": 1}, COUNT - 6)
    assert "2 loads were not stored, because a read failed" in cache.explain()


def test_an_outer_cache_sees_the_draws_behind_an_inner_one():
    inner = Source(lambda self, index: np.random.default_rng().random() if index == 30 else 0)
    with pytest.warns(EpochlessWarning, match="draws random numbers"):
        cache = cached(Source(lambda self, index: self.held[index], cached(inner)))
        assert len({sum(epoch(cache)) for _ in range(3)}) == 3


def test_workers_whose_tails_read_each_others_samples_do_not_wait(monkeypatch):
    both = multiprocessing.get_context("fork").Barrier(2)

    def mix(sample):
        if sample in (0, 4) and not mixing:
            mixing.append(both.wait())
            return sample + cache[7 - sample]
        return sample

    monkeypatch.setattr(rounds, "PATIENCE", 10**6)
    mixing, cache = [], cached(Source(lambda self, index: index), after=mix)
    loader = DataLoader(cache, batch_sampler=[[0, 1, 2, 3], [4, 5, 6, 7]], collate_fn=list, **with_workers(2))
    assert list(loader) == [[7, 1, 2, 3], [7, 5, 6, 7]]


def test_what_one_call_loaded_before_an_invalidation_is_not_stored_after_it():
    class Batches(Source):
        def __getitems__(self, indices):
            samples = [os.environ.get("ROW", "old") for _ in indices]
            if "ROW" not in os.environ:
                patch.setenv("ROW", "new")
                thread = threading.Thread(target=invalidate[0])
                thread.start(), thread.join()
            return samples

    invalidate = []
    with pytest.MonkeyPatch.context() as patch:
        cache = cached(Batches(None), allow_random=True, ignore=["patch", "invalidate"])
        invalidate.append(cache.invalidate)
        cache.__getitems__(range(8))
        assert cache.__getitems__(range(8)) == ["new"] * 8


@quietly
def test_a_stuck_loader_is_waited_for_once_and_not_for_each_of_its_keys(monkeypatch):
    def load(self, index):
        if threading.current_thread() is not threading.main_thread():
            inside.set(), done.wait()
        return index

    inside, done, patient = threading.Event(), threading.Event(), []
    cache, start = cached(Source(load), ignore=["inside", "done"]), rounds.Round.__init__
    monkeypatch.setattr(rounds, "PATIENCE", 0.05)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: cache.__getitems__(range(5)))
        inside.wait()
        monkeypatch.setattr(rounds.Round, "__init__", lambda *args: patient.append(args[3]) or start(*args))
        found = cache.__getitems__(range(5))
        done.set()
    assert (found, patient[-1], patient) == (list(range(5)), False, sorted(patient, reverse=True))


@quietly
def test_a_folders_samples_from_after_an_edit_in_place_do_not_stay_on_disk(tmp_path):
    class Reads:
        def __init__(self):
            self.gain = np.ones(1)

        def __call__(self, path):
            return np.asarray(Image.open(path))[0, 0] * self.gain[0]

    (tmp_path / "data" / "a").mkdir(parents=True)
    for level in range(4):
        Image.new("L", (1, 1), level).save(tmp_path / "data" / "a" / f"{level}.png")
    first, second = (ImageFolder(tmp_path / "data", loader=Reads()) for _ in range(2))
    cache = cached(first, directory=tmp_path / "cache")
    first.loader.gain[0] = 2
    assert cache[3][0] == 6
    cache.close()
    cache = cached(second, directory=tmp_path / "cache")
    assert (cache[3][0], cache.stats().checks) == (3, 0)  # a miss, and no entry that a check had to correct
