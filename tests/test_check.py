"""`check`: its verdicts, and that it leaves no trace."""

import os
import random
import shutil
import subprocess
import sys
import time
import types

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from support import assert_same
from torch.utils.data import DataLoader, IterableDataset
from torchvision import transforms

from epochless import cached, check
from epochless._cache import jobs
from epochless._system import rng


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr("epochless._check.trials._TIMED", 0.1)


class Costly:
    def __call__(self, image):
        end = time.perf_counter() + 0.003 + 0 * random.random()
        while time.perf_counter() < end:
            pass
        return image


class Photos:
    def __init__(self, folder, *steps):
        self.path, self.reads, self.generator = folder / "a.png", 0, np.random.default_rng(0)
        Image.new("RGB", (100, 100), 7).save(self.path)
        self.transform = transforms.Compose([transforms.RandomCrop(8), *steps, transforms.ToTensor()])

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        image = Image.open(self.path).convert("RGB").point(lambda value: value + index % 7)
        self.reads += 1
        return self.transform(image), self.generator.random()


def test_it_reports_the_gain_the_size_and_the_costliest_step_and_changes_nothing(tmp_path, capsys):
    dataset = Photos(tmp_path, Costly())
    before = rng.states([*rng.GLOBAL, dataset.generator])
    report = check(dataset, samples=8)
    assert (report.equal, report.speedup > 0, dataset.reads) == (True, True, 0)
    assert_same(rng.states([*rng.GLOBAL, dataset.generator]), before)
    rows = dict(report.rows)
    assert capsys.readouterr().out == f"{report}\n"
    assert "Costly" in str(report).partition("Time goes to")[2]  # a stall of the machine may come before it
    assert "the budget is" in rows["Full cache"]


def test_the_programs_own_caches_stay_as_they_were(tmp_path):
    live = cached(dataset := Photos(tmp_path))
    live[0]
    before = live.stats()
    check(dataset, samples=8)
    assert live.stats() == before


class Lines:
    def __init__(self, file):
        self.file = file

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.file.seek(index)
        return self.file.read(1)


def test_an_open_file_keeps_its_place_and_a_small_budget_is_pointed_out(tmp_path):
    with open(shutil.copy(__file__, tmp_path), "r+b", buffering=0) as file:
        file.seek(50)
        report = check(cached(Lines(file), memory=1))
        assert (report.equal, file.tell(), "will not all fit" in str(report)) == (True, 50, True)


class Helped(Lines):
    helper = None

    def __getitem__(self, index):
        if self.helper is None:
            self.helper = subprocess.Popen(["sleep", "100"])
            (self.file / str(self.helper.pid)).write_text(str(jobs.name_of_the_job()))
        return index


def test_the_trials_stay_out_of_the_job_and_leave_no_process(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "one")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    check(Helped(tmp_path))
    assert {path.read_text() for path in tmp_path.iterdir()} == {"None"}
    helpers = [each for each in psutil.process_iter() if (tmp_path / str(each.pid)).exists()]
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(helpers, 5)[1])


class Noise(Lines):
    def __getitem__(self, index):
        return os.urandom(8)


def test_a_dataset_that_never_repeats_itself_gets_no_verdict():
    assert check(Noise(None)).equal is None


def test_a_wrong_batch_would_be_seen(monkeypatch):
    monkeypatch.setattr("epochless._check.trials.cached", lambda dataset, **_: cached(dataset, after=lambda it: it + 1))
    assert check(torch.arange(4)).equal is False


def test_a_stream_in_a_notebook_shows_as_a_table(monkeypatch, capsys):
    def slowly(self):
        return (np.zeros(random.randrange(9)) for _ in range(30))

    shell = types.SimpleNamespace(kernel=None)
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    report = check(type("<b>", (IterableDataset,), {"__iter__": slowly})())
    assert (report.equal, capsys.readouterr().out) == (True, "")
    assert report._repr_html_().count("<tr>") == len(report.rows)
    assert "&lt;b&gt;" in type(report)(True, 1, (("a", "<b>"),))._repr_html_()


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        (Lines, TypeError, "takes a dataset object"),
        (DataLoader([1]), TypeError, "loader.dataset"),
        ([], ValueError, "is empty"),
        ("photos", TypeError, "not a path"),
        (Lines(None), RuntimeError, "'NoneType' object has no attribute 'seek'"),
    ],
)
def test_what_cannot_be_checked(given, error, message):
    with pytest.raises(error, match=message):
        check(given)
