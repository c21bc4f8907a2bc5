"""What keeps looking for edits cheap, and that it still finds them."""

import inspect
import os
import sys

import numpy as np
import pytest
from support import with_workers

import epochless
from epochless import DataLoader, cached
from epochless._code.authors import is_users
from epochless._watch.paths import Roots
from epochless._watch.walk import Graph


class Thing:
    def __init__(self, number):
        self.points = [number + at / 8 for at in range(20)]


class Scenes:
    def __init__(self):
        self.scenes = {scene: [Thing(scene + at) for at in range(50)] for scene in range(100)}

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return repr(self.scenes[70][30].points[5])


def test_records_in_short_containers_are_bulk_data_whose_edits_arrive():
    dataset = Scenes()
    assert len(Graph(Roots(dataset=dataset)).objects) < 10
    with DataLoader(dataset, None, **with_workers(1, persistent=True)) as loader:
        for value in 0.5, 0.0, -0.0, 0, np.float32(2), np.int32(0x40000000), 0.25:
            dataset.scenes[70][30].points[5] = value
            assert list(loader) == [repr(value)]


def test_but_not_beside_what_must_be_seeded():
    (dataset := Scenes()).scenes[0][0].generator = np.random.default_rng()
    assert list(Graph(Roots(dataset=dataset)).generators()) == ["dataset.scenes[0][0].generator"]


@pytest.mark.parametrize(
    ("folder", "listed", "is_a_library"), [("vendor", "{}.py", True), ("site-packages", "{}.pth", False)]
)
def test_a_library_is_told_by_its_metadata(folder, listed, is_a_library, tmp_path, monkeypatch):
    name = f"made_up_{is_a_library}"
    (tmp_path / folder / "made_up-1.dist-info").mkdir(parents=True)
    (tmp_path / folder / "made_up-1.dist-info" / "RECORD").write_text(listed.format(name) + ",,\n")
    (tmp_path / folder / f"{name}.py").write_text("class Step: pass")
    monkeypatch.syspath_prepend(tmp_path / folder)
    assert is_users(__import__(name).Step) != is_a_library
    del sys.modules[name]


class Pickled:
    def __len__(self):
        return 2

    def __getstate__(self):
        os.environ["PICKLES"] += "+"
        return {}

    def __getitem__(self, index):
        return index


def test_workers_that_are_not_forked_share_one_pickle(monkeypatch):
    monkeypatch.setenv("PICKLES", "")
    cache = cached(Pickled())
    assert list(DataLoader(cache, None, **with_workers(2, "forkserver"))) == [0, 1]
    assert (os.environ["PICKLES"], cache.stats().entries) == ("+", 2)


@pytest.mark.parametrize("name", [name for name in epochless.__all__ if callable(getattr(epochless, name))])
def test_the_source_of_every_public_name_can_be_shown(name):
    assert name in inspect.getsource(getattr(epochless, name)).partition(":")[0]
