"""What the second release stored opens whole: entries of a cut, records of files, checkpoints and pickles."""

import pickle

import numpy as np
import programs_of_release_2 as programs
import pytest
import torch
from programs_of_release_2 import COUNT, LOADERS, SOURCES, read_all
from released_programs import HERE, plain
from released_samples import copy_of, where, written_by  # noqa: F401
from servers import redis_server  # noqa: F401
from support import assert_same

from epochless import CachedDataset, cached, memoize


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return written_by(programs, "release-2", "p.write()", tmp_path_factory)


@pytest.fixture
def samples(written, tmp_path, monkeypatch):
    return copy_of(written, tmp_path, monkeypatch)


def misses(name, **where):  # noqa: F811
    expected, source = read_all(SOURCES[name](plain, plain)), SOURCES[name](cached, memoize, **where)
    assert_same(read_all(source), expected)
    return (source.stats() if isinstance(source, CachedDataset) else source.function.cache_info()).misses


def test_every_entry_still_hits(where):  # noqa: F811
    assert {name: misses(name, **where) for name in SOURCES} == dict.fromkeys(SOURCES, 0)


def test_only_the_entries_of_a_replaced_file_do_not(samples, without_calls):
    programs.write_photo(1, seed=99)
    np.save("table.npy", np.arange(COUNT) + 1)
    assert {name: misses(name, directory="folder") for name in SOURCES} == dict.fromkeys(SOURCES, 1) | {
        "keeps a file": COUNT
    }


def test_invalidate_reaches_them(samples):
    SOURCES["cut"](cached, memoize, directory="folder").invalidate([1, 2])
    assert misses("cut", directory="folder") == 2


@pytest.mark.parametrize("cls", [programs.Frozen, programs.FrozenBeforeACut])
@pytest.mark.filterwarnings("ignore::epochless.EpochlessWarning")
def test_a_sample_that_it_froze_is_not_served(cls, samples):
    assert len({np.ravel(read_all(cached(cls(), directory="folder"))[7])[0] for _ in range(3)}) == 3


@pytest.mark.parametrize("name", LOADERS)
def test_checkpoints_and_pickled_loaders_go_on(name, samples):
    stored, loader = torch.load("pickles.pt", weights_only=False)[name], LOADERS[name]()
    loader.load_state_dict(stored["state"])
    assert_same(list(loader.steps(9)), stored["rest"])
    running = pickle.loads(stored["loader"])
    assert (running.step, running.seed, len(list(running))) == (8, 3, 6)


def test_a_pickled_cache_keeps_its_options_and_its_entries(samples):
    stored = torch.load("pickles.pt", weights_only=False)
    kept, stats = pickle.loads(stored["kept"].replace(HERE, bytes(samples))), pickle.loads(stored["stats"])
    assert_same(read_all(kept), read_all(programs.Cut(programs.noise)))
    assert (kept.stats().misses, stats.misses, stats.checks, dict(stats.not_stored)) == (0, COUNT, 0, {})
