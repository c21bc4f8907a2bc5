"""What the first release stored opens whole: folders, server values, checkpoints, and pickles of caches and loaders."""

import json
import pickle
from pathlib import Path

import cloudpickle
import pytest
import released_programs as programs
import torch
from released_programs import LOADERS, SOURCES, UNCUT, Calls, plain, read_all
from released_samples import copy_of, where, written_by  # noqa: F401
from servers import SECRET, Cluster, redis_server  # noqa: F401
from support import assert_same, count_ours

from epochless import CachedDataset, DataLoader, EpochlessWarning, SharedDict, SharedList, cached, memoize
from epochless import _codec as codec

READ_A_GLOBAL = "reads a global", "memoize reads a global"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return written_by(programs, "release-1", "p.write(); p.write_uncut()", tmp_path_factory)


@pytest.fixture
def samples(written, tmp_path, monkeypatch):
    return copy_of(written, tmp_path, monkeypatch)


def loads_of(source, expected):
    Path("loads").write_text("")
    assert_same(read_all(source), expected)
    counted, checks = len(Path("loads").read_text()), source.stats().checks if isinstance(source, CachedDataset) else 0
    return 0 if counted in (0, 2 * checks) else counted - checks  # a source may count no load, or each one twice


def test_every_entry_still_hits(where):  # noqa: F811
    for name, make in SOURCES.items():
        if name in READ_A_GLOBAL:
            continue
        expected, source = read_all(make(plain, plain)), make(cached, memoize, **where)
        assert loads_of(source, expected) == 0, name
        stats = source.stats() if isinstance(source, CachedDataset) else source.function.cache_info()
        assert (stats.hits, stats.misses) == (len(source), 0), name


def test_values_of_a_single_server_hit_in_a_cluster_that_imported_them(samples, tmp_path, monkeypatch):
    monkeypatch.setenv("EPOCHLESS_SECRET", SECRET)
    with Cluster(tmp_path) as cluster:
        expected = {name: read_all(make(plain, plain)) for name, make in SOURCES.items() if name not in READ_A_GLOBAL}
        cluster.ready()
        for name, value in json.loads(Path("server.json").read_text()).items():
            cluster.command("SET", name, bytes.fromhex(value))
        for name, values in expected.items():
            assert loads_of(SOURCES[name](cached, memoize, remote=cluster.url), values) == 0, name


@pytest.mark.parametrize("name", UNCUT)
def test_whole_samples_of_a_dataset_that_could_be_cut_still_hit(name, samples):
    assert loads_of(cached(UNCUT[name](), directory="uncut"), read_all(UNCUT[name]())) == 0


@pytest.mark.parametrize("name", READ_A_GLOBAL)
def test_entries_that_do_not_record_their_globals_are_checked_once_and_then_hit(name, where, monkeypatch):  # noqa: F811
    def run():
        return loads_of(SOURCES[name](cached, memoize, **where), read_all(SOURCES[name](plain, plain)))

    with pytest.warns(EpochlessWarning, match="without recording SCALE") as caught:
        assert run() == 4
    assert (count_ours(caught), run()) == (1, 0)
    monkeypatch.setattr(programs, "SCALE", 4)
    assert (run(), run()) == (12, 0)
    monkeypatch.setattr(programs, "SCALE", 3)
    assert run() == 0


@pytest.mark.parametrize("name", READ_A_GLOBAL)
def test_such_entries_are_not_used_if_a_global_has_changed(name, samples, monkeypatch):
    monkeypatch.setattr(programs, "SCALE", 5)
    assert read_all(SOURCES[name](cached, memoize, directory="folder")) == list(range(0, 60, 5))


def test_invalidate_reaches_entries_under_an_earlier_identity(samples):
    source = SOURCES["holds a method"](cached, memoize, directory="folder")
    source.invalidate([1, 2])
    assert loads_of(source, list(range(0, 24, 2))) == 2


def test_nothing_that_is_stored_now_names_an_internal_module(samples):
    loader = LOADERS["cached"]()
    next(iter(loader))
    caches = [make(cached, memoize, directory="folder") for make in SOURCES.values()]
    values = [codec.encode(value) for value in (programs.Own()[0], programs.photos().loader("photos/0/0.png"), Calls)]
    others = loader, loader.stats(), loader.state_dict(), loader.dataset.stats(), SharedDict(), SharedList([1])
    for data in *values, *map(cloudpickle.dumps, (*caches, *others)):
        assert b"epochless._" not in data
    twin = pickle.loads(pickle.dumps(loader))
    assert_same(twin.state_dict(), loader.state_dict())


@pytest.mark.parametrize("name", LOADERS)
def test_checkpoints_and_pickled_loaders_go_on(name, samples):
    stored = torch.load("pickles.pt", weights_only=True)[name]
    loader = LOADERS[name]()
    loader.load_state_dict(stored["state"])
    assert_same(list(loader.steps(9)), stored["rest"])
    resumed = pickle.loads(stored["resumed"])
    assert (type(resumed), resumed.step, resumed.epoch) == (DataLoader, 8, 1)
    assert_same(list(resumed.steps(9)), stored["rest"])
    running = pickle.loads(stored["loader"])
    assert (running.step, running.stats().batches, pickle.loads(stored["stats"]).batches) == (8, 8, 8)
    assert (running.seed, running.max_restarts, running.unwatched) == (
        loader.seed,
        loader.max_restarts,
        loader.unwatched,
    )
    loader.load_state_dict(stored["state"])
    assert_same(*(each.state_dict()["details"][0]["current"] for each in (running, loader)))
    assert (len(list(running)), running.epoch) == (6, 2)


def test_pickled_caches_keep_their_options(samples):
    stored = torch.load("pickles.pt", weights_only=True)
    folder, remote, stats = map(pickle.loads, stored["caches"])
    kept = pickle.loads(stored["kept"].replace(programs.HERE, bytes(samples)))
    assert (isinstance(kept, CachedDataset), stats.misses, len(remote)) == (True, 12, 12)
    kept.handle = "ignored"
    assert loads_of(kept, list(map(programs.double, read_all(programs.Own())))) == 0
    assert_same(read_all(folder), read_all(programs.photos()))
