"""Stored entries go by what the cached part reads. Each case changes one thing between two runs."""

import argparse
import dataclasses
import importlib.util
import itertools
import sys
import textwrap

import pytest
import torch
from support import assert_same

from epochless import DataLoader, EpochlessWarning, cached

SOURCE = """
import random, string

def scale(settings):
    return settings.rate

class Rows:
    def __init__(self, args):
        self.args, self.title = args, {title!r}

    def __len__(self):
        return 8

    def __getitem__(self, index):
{head}
        return value + random.random() * {strength}

    def offset(self):
        return {offset}

    def show(self):
        print({shown!r})
"""
USUAL = {
    "head": "value = sum([index * self.args.rate, self.offset()])",
    "title": "a",
    "strength": 1,
    "offset": 0,
    "shown": "",
}
NUMBERS = itertools.count()


@dataclasses.dataclass
class Settings:
    rate: int = 2
    lr: float = 0.1

    @property
    def doubled(self):
        return 2 * self.lr


@pytest.fixture
def run(tmp_path, monkeypatch):
    """The misses of a run, whose samples must be the plain program's."""

    def run(args, **changes):
        parts = USUAL | changes
        file = tmp_path / f"run{next(NUMBERS)}.py"
        file.write_text(SOURCE.format(**parts | {"head": textwrap.indent(parts["head"], " " * 8)}))
        spec = importlib.util.spec_from_file_location("rows", file)
        monkeypatch.setitem(sys.modules, "rows", module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        cache, batches = cached(module.Rows(args), directory=tmp_path / "cache"), []
        for loader in DataLoader(cache, 4), torch.utils.data.DataLoader(module.Rows(args), 4):
            module.random.seed(0)
            batches.append(list(loader))
        assert_same(*batches)
        return cache.stats().misses

    return run


@pytest.mark.parametrize("change", [{"strength": 5}, {"shown": "b"}, {"title": "b"}], ids=str)
def test_what_the_cached_part_never_runs_or_reads_may_change(change, run):
    assert [run(Settings()), run(Settings(), **change)] == [8, 0]


@pytest.mark.parametrize("change", [{"offset": 1}, {"head": "value = sum([index * self.args.rate, 1])"}], ids=str)
def test_its_own_code_may_not(change, run):
    assert [run(Settings()), run(Settings(), **change)] == [8, 8]


def nested(rate, lr):
    return argparse.Namespace(data={"rate": rate, "lr": lr}, lr=lr)


@pytest.mark.parametrize(
    ("make", "head"),
    [
        (Settings, USUAL["head"]),
        (argparse.Namespace, "args = self.args\nvalue = sum([index, args.rate])"),
        (dict, "value = sum([index, self.args['rate'], self.args.get('absent', 0)])"),
        (nested, "value = sum([index, self.args.data['rate']])"),
    ],
)
def test_a_sweep_hits_until_it_changes_a_setting_that_is_read(make, head, run):
    trials = [(2, 0.1), (2, 0.01), (3, 0.01)]
    assert [run(make(rate=rate, lr=lr), head=head) for rate, lr in trials] == [8, 0, 8]


@pytest.mark.parametrize(
    "value",
    [
        "len(str(self.args))",
        "self.args.doubled",
        "sum(self.args.__dict__.values())",
        "getattr(self.args, 'rl'[::-1])",
        "[self][0].args.lr",
        "len(string.Formatter().format('{0.args}', self))",
    ],
)
def test_settings_that_may_be_read_in_another_way_count_whole(value, run):
    head = f"value = sum([index, self.args.rate, {value}])"
    assert [run(Settings(lr=lr), head=head) for lr in (0.1, 0.01)] == [8, 8]


class Counts:
    def __init__(self, args):
        self.args = args

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index * self.args.rate


def test_within_a_run_too_only_a_setting_that_is_read_empties_the_cache():
    loader = DataLoader(cache := cached(Counts(args := Settings())), 8)
    for args.lr in 0.1, 0.01:
        list(loader)
    assert cache.stats().misses == 8
    args.rate = 3
    with pytest.warns(EpochlessWarning, match="args.rate changed"):
        assert next(iter(loader)).tolist() == list(range(0, 24, 3))


class Years:
    def __init__(self, paths):
        self.paths, self.files = paths, [None] * len(paths)

    def __len__(self):
        return 4 * len(self.paths)

    def __getitem__(self, index):
        year, step = divmod(index, 4)
        if self.files[year] is None:
            self.files[year] = open(self.paths[year], "rb")  # noqa: SIM115
        self.files[year].seek(step)
        return self.files[year].read(1)[0]


def test_handles_that_loading_opens_into_a_list_are_no_edit_but_replacing_one_is(tmp_path):
    for name in "abc":
        (tmp_path / name).write_text(name * 4)
    loader = DataLoader(cache := cached(years := Years([tmp_path / "a", tmp_path / "b"])), 8)
    assert [bytes(next(iter(loader)).tolist()) for _ in range(3)] == [b"aaaabbbb"] * 3
    assert cache.stats().misses == 8
    with years.files[0], years.files[1], open(tmp_path / "c", "rb") as years.files[0]:  # noqa: SIM117
        with pytest.warns(EpochlessWarning, match="files changed"):
            assert bytes(next(iter(loader)).tolist()) == b"ccccbbbb"
