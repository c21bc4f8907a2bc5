"""Module globals and class attributes that loading reads are watched like the dataset's own attributes."""

import argparse
import collections
import contextlib
import copy
import dataclasses
import pickle
import sqlite3
import sys
import threading
import types

import other_module
import pytest
import reads_variables as script
import torch
from reads_variables import CFG, Base, Configured, Remembering, with_pid
from support import as_list, count_ours, once_each, run_python, with_workers, write_script

from epochless import DataLoader, EpochlessWarning, cached, memoize

edits_expected = pytest.mark.filterwarnings("ignore:.*starts again empty")

EDITS = {
    "CFG.size": lambda n: setattr(CFG, "size", n),
    "self.cfg = CFG": lambda n: setattr(CFG, "width", n),
    "a module-level SIZE": lambda n: setattr(script, "SIZE", n),
    "a class attribute": lambda n: setattr(Configured, "scale", n),
    "a base class's": lambda n: setattr(Base, "inherited", n),
    "a dict's item": lambda n: script.SETTINGS.update(crop=n),
    "a list in place": lambda n: script.LABELS.__setitem__(1, n),
    "an array in place": lambda n: script.TABLE.fill(n),
    "which function": lambda n: setattr(script, "READ", script.second if n else script.first),
    "another module's": lambda n: setattr(other_module, "OFFSET", n),
    "another module's object": lambda n: setattr(other_module.options, "gain", n),
    "that object replaced": lambda n: setattr(
        other_module, "options", argparse.Namespace(gain=2 * n, learning_rate=0, shard=0)
    ),
}


@pytest.fixture(autouse=True)
def as_on_import():
    yield
    for edit in EDITS.values():
        edit(0)
    script.MEMO.clear()


def test_each_reaches_persistent_workers_and_sync(start_method):
    dataset, _ = Configured(), EDITS["CFG.size"](1)  # before the workers start, where an import would not show it
    with DataLoader(dataset, 1, collate_fn=with_pid, **with_workers(1, start_method, True)) as loader:
        (pid,) = {pid for pid, _ in loader}
        assert next(iter(loader)) == (pid, [dataset[0]])
        for number, (name, edit) in enumerate(EDITS.items(), 2):
            before = dataset[0]
            edit(number)
            assert list(loader) == [(pid, [dataset[0]])] * 4 != [(pid, [before])] * 4, name
            batches = iter(loader)
            next(batches)
            edit(0)
            loader.sync()
            assert list(batches) == [(pid, [dataset[0]])] * 3, name
        assert loader.stats().updates == 2 * len(EDITS)


@edits_expected
@pytest.mark.parametrize("method", [None, "fork", "spawn"])
def test_each_reaches_the_cache_and_its_folder(method, tmp_path, log):
    plain = Configured()

    def check(loader, loads):
        log.clear()
        assert [sample for batch in (*loader, *loader) for sample in batch] == [plain[0]] * 8
        assert loads is None or len(log.events()) == loads

    def new_run():
        return DataLoader(cached(Configured(log), directory=tmp_path / "cache"), 2, collate_fn=as_list)

    cache = cached(Configured(log), directory=tmp_path / "cache")
    with DataLoader(cache, 2, collate_fn=as_list, **with_workers(method and 1, method, True)) as loader:
        check(loader, 4)
        for number, edit in enumerate(EDITS.values(), 2):
            edit(number)
            check(loader, 4)
            check(new_run(), 0)
    for edit in EDITS.values():
        edit(0)
    check(new_run(), 0)


@pytest.mark.parametrize("name", [name for name in EDITS if "in place" not in name])
def test_rebinding_is_seen_at_the_next_read_with_a_remedy_that_works(name):
    cache = cached(Configured())
    before = cache[0]
    EDITS[name](5)
    with pytest.warns(EpochlessWarning, match="starts again empty") as caught:
        assert cache[0] == Configured()[0] != before
    ignored = cached(Configured(), ignore=str(caught[0].message).partition('ignore=["')[2].partition('"')[0])
    ignored[0]
    EDITS[name](0)
    with pytest.warns(EpochlessWarning, match="A check has found" if name != "another module's" else "starts again"):
        assert (len(ignored), ignored[0]) == (4, Configured()[0])  # the name was ignored, though it does matter


def test_what_loading_does_not_read_is_no_edit(log, tmp_path, monkeypatch):
    for epoch in range(3):
        cache = cached(Configured(log), directory=tmp_path / "cache")
        with DataLoader(cache, 2, **with_workers(1, persistent=True)) as loader:
            list(loader)
            for holder in CFG, other_module.options:
                monkeypatch.setattr(holder, "learning_rate", epoch)
            monkeypatch.setitem(script.SETTINGS, "epoch", epoch + 1)
            list(loader)
            assert loader.stats().updates == 0
    assert log.counts() == once_each(4)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_global_that_loading_fills_or_counts_is_no_edit_and_is_not_sent(method):
    dataset = Remembering()
    with DataLoader(dataset, None, **with_workers(1, method, True)) as loader:
        with pytest.warns(EpochlessWarning, match="workers fill .*MEMO"):
            assert [size for _, size in loader] == [1, 2, 3, 4]
        dataset[0], dataset[9]
        assert ([size for _, size in loader], loader.stats().updates) == ([4] * 4, 0)
        script.MEMO.clear()
        script.SIZE = 10
        with pytest.warns(EpochlessWarning, match=r'Editing SIZE .* MEMO.*unwatched=\["MEMO"\]'):
            assert [value for value, _ in loader] == [10, 11, 12, 13]


def test_nor_does_it_cost_a_cache_or_its_folder(tmp_path):
    for misses in 4, 0:
        cache = cached(script.OnlyRemembering(), directory=tmp_path / "cache")
        for _ in range(3):
            list(DataLoader(cache, 2))
            cache.dataset[len(script.MEMO)]
        assert cache.stats().misses == misses


@edits_expected
def test_replacing_an_entry_of_such_a_global_is_an_edit(tmp_path):
    cache = cached(script.OnlyRemembering(), directory=tmp_path / "cache")
    for _ in range(2):
        assert [value for value, _ in DataLoader(cache, None)] == [0, 1, 2, 3]
    script.MEMO[1] = 50
    assert [value for value, _ in DataLoader(cache, None)] == [0, 50, 2, 3]


def module_of(source):
    module = types.ModuleType("typed_in")
    vars(module).update(collections=collections, dataclasses=dataclasses, threading=threading)
    exec(source, vars(module))
    return module


STYLES = {
    "a dataclass": ("@dataclasses.dataclass\nclass C:\n v: int = 1\nc = C()", "c.v", "c.v = 2"),
    "its class's default": ("class C:\n v = 1\nc = C()", "c.v", "C.v = 2"),
    "a nested class": ("class C:\n class data:\n  v = 1", "C.data.v", "C.data.v = 2"),
    "a property": ("class C:\n w = 1\n @property\n def v(self): return self.w\nc = C()", "c.v", "c.w = 2"),
    "a class method": ("class C:\n w = 1\n @classmethod\n def v(cls): return cls.w", "C.v()", "C.w = 2"),
    "slots": ("class C:\n __slots__ = 'v',\nc = C()\nc.v = 1", "c.v", "c.v = 2"),
    "__getattr__": ("class C(dict):\n __getattr__ = dict.__getitem__\nc = C(v=1)", "c.v", "c['v'] = 2"),
    "getattr": ("class C: pass", "getattr(C, 'v', 1)", "C.v = 2"),
    "a computed name": ("class C:\n v0 = 1", "getattr(C, f'v{0}')", "C.v0 = 2"),
    "dict.get": ("c = {}", "c.get('v', 1)", "c['v'] = 2"),
    "a nested dict": ("c = {'a': {'v': 1}}", "c['a']['v']", "c['a'] = {'v': 2}"),
    "passed to a helper": ("class C:\n v = 1\ndef f(cfg): return cfg.v", "f(C)", "C.v = 2"),
    "a default": ("c = [1]\ndef f(cfg=c): return cfg[0]", "f()", "c[0] = 2"),
    "a class that loading makes": ("v = 1\nclass R:\n def __init__(self): self.w = v", "R().w", "v = 2"),
    "a comprehension": ("v = 1", "[v for _ in 'x'][0]", "v = 2"),
    "either of two": ("class A:\n v = 1\nclass B:\n v = 1\nflag = True", "(A if flag else B).v", "A.v = 2"),
    "a name that ends in _": ("class C:\n v_ = [1]", "C.v_[0]", "C.v_[0] = 2"),
    "a callable object": ("class C:\n v = 1\n def __call__(self): return self.v\nc = C()", "c()", "c.v = 2"),
    "a redefined helper": ("def f(): return 1", "f()", "def f(): return 2"),
    "an EasyDict": ("class C(dict):\n def __init__(self): self.__dict__ = self\nc = C()\nc.v = 1", "c.v", "c.v = 2"),
    "a format field": ("class C:\n v = 1", "int('{c.v}'.format(c=C))", "C.v = 2"),
    "a function's attribute": ("def f(): pass\nf.v = 1", "f.v", "f.v = 2"),
    "a new override": ("class A:\n def v(self): return 1\nclass B(A): pass", "B().v()", "B.v = lambda self: 2"),
    "a lazy closure": (
        "def make():\n v = None\n def f(new=None):\n  nonlocal v\n  v = v or 1\n  return v\n return f\nf = make()",
        "f()",
        "f.__closure__[0].cell_contents = 2",
    ),
    "a removed one": ("class A:\n v = 2\nclass B(A):\n v = 1", "B().v", "del B.v"),
    "a tensor's add": ("import torch\nt = torch.ones(())", "int(t.add(0))", "t.fill_(2)"),
    "a table with defaults": ("t = {}\ndef f():\n t.setdefault('x', 0)\n return t.get(0, 1)", "f()", "t[0] = 2"),
    "one of its defaults": ("t = {}\ndef f():\n if 0 not in t: t[0] = 1\n return t[0]", "f()", "t[0] = 2"),
    "a list that loading might shorten": ("t = [1]\ndef f(): return t[0] or t.pop()", "f()", "t = [2, 3]"),
    "singledispatch": (
        "import functools\nv = 1\n@functools.singledispatch\ndef f(x): pass\n@f.register\ndef _(x: int): return v",
        "f(0)",
        "v = 2",
    ),
    "a lazy default": ("v = None\ndef f():\n global v\n v = v or 1\n return v", "f()", "v = 2"),
    "a lazy table": ("t = None\ndef f():\n global t\n t = t or [1]\n return t[0]", "f()", "t = [2]"),
    "a name that is new": ("def f():\n try: return v\n except NameError: return 1", "f()", "v = 2"),
    "a setter that loading never calls": ("v = 1\ndef grow():\n global v\n v += 1", "v", "grow()"),
}
WRITTEN_BY_THE_FIRST_CALL = (
    "a table with defaults",
    "one of its defaults",
    "a lazy closure",
)  # which the other readers take for an edit
DATASET = "\nclass D:\n def __len__(self): return 2\n def __getitem__(self, index): return {0}\ndef load(): return {0}"


@edits_expected
@pytest.mark.filterwarnings("ignore:.*its loads change `t`")
@pytest.mark.parametrize("style", STYLES)
def test_ways_to_write_a_setting(style, tmp_path, monkeypatch):
    definitions, expression, edit = STYLES[style]
    module = module_of("")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(definitions + DATASET.format(expression), vars(module))
    workers = with_workers(1, persistent=True)
    function = memoize(module.load)
    with (
        DataLoader(module.D(), None, **workers) as loader,
        DataLoader(cached(module.D(), directory=tmp_path / "cache"), None, **workers) as through_a_cache,
    ):
        readers = loader, through_a_cache, DataLoader(cached(module.D()), None)
        for value in 1, 1, 2, 2:
            assert ([list(reader) for reader in readers], function()) == ([[value] * 2] * 3, value)
            if readers[2].step == 4:
                exec(edit, vars(module))
    assert (readers[2].dataset.stats().misses, function.cache_info().misses) == (
        4,
        2,
    ) or style in WRITTEN_BY_THE_FIRST_CALL


WRITES = {
    "a list of what was loaded": ("seen = []", "seen.append(index)"),
    "a counter in a dict": ("stats = {'loads': 0}", "stats['loads'] += 1"),
    "a counter for each index": ("counts = collections.Counter()", "counts[index] += 1"),
    "the same spelled out": ("counts = {}", "counts[0] = counts.get(0, 0) + 1"),
    "a counter in a class": ("class Stats:\n loads = 0", "Stats.loads += 1"),
    "a counter in the dataset's class": ("", "type(self).loads += 1"),
    "a cache in the dataset's class": ("", "self.memo[index] = index"),
    "a helper's argument": ("memo = {}\ndef keep(into, key): into[key] = key", "keep(memo, index)"),
    "a default": ("def keep(key, memo={}): memo[key] = key", "keep(index)"),
    "a handle": ("lock = None", "global lock; lock = lock or threading.Lock()"),
    "an object's method": ("class Log:\n n = 0\n def note(self): self.n += 1\nlog = Log()", "log.note()"),
    "a nested counter": ("stats = {0: {'n': 0}, 1: {'n': 0}}", "stats[index % 2]['n'] += 1"),
    "a set of what has failed": ("bad = {-1}", "index in bad or bad.add(index)"),
    "a count that is read": ("n = 0", "global n; n += 1; assert n"),
    "a helper's list": ("log = ['start']\ndef note(into): into.append(1)", "note(log)"),
    "an iterator": ("import itertools\nticket = itertools.count()", "next(ticket)"),
}
MAY_BE_READ = (
    "a helper's argument",
    "a set of what has failed",
    "a count that is read",
    "a helper's list",
    "an iterator",
)


@pytest.mark.parametrize("style", WRITES)
def test_ways_in_which_loading_writes(style):
    definitions, statement = WRITES[style]
    dataset = "\nclass D:\n loads, memo = 0, {}\n def __len__(self): return 6\n def __getitem__(self, index):\n  "
    cache = cached(module_of(f"{definitions}{dataset}{statement}\n  return index").D())
    with pytest.warns(EpochlessWarning, match="served uncached") if style in MAY_BE_READ else contextlib.nullcontext():
        for _ in range(3):
            assert torch.cat(list(DataLoader(cache, 2))).tolist() == list(range(6))
    assert cache.stats().misses == (18 if style in MAY_BE_READ else 6)


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_two_names_for_one_object_stay_so_in_a_worker_until_the_trainer_parts_them(method, monkeypatch):
    monkeypatch.setattr(script, "options", other_module.options)
    workers = with_workers(1, method, True)
    with DataLoader(script.Sharded(), None, worker_init_fn=other_module.set_shard, **workers) as loader:
        for other_module.options.gain in 1, 2:
            assert list(loader) == [[other_module.options.gain] * 2 + [100]]
        script.options = copy.copy(script.options)
        list(loader)
        script.options.gain = 3
        assert list(loader) == [[3, 2, 0]]


def test_a_connection_in_a_global_counts_by_its_file(tmp_path):
    module = module_of(DATASET.format("db.execute('select v from t').fetchone()[0]"))
    for value, hits in (1, 0), (2, 0), (1, 1):
        with contextlib.closing(sqlite3.connect(tmp_path / f"{value}.db")) as module.db:
            module.db.execute(f"create table if not exists t as select {value} as v")
            cache = cached(module.D(), directory=tmp_path / "cache")
            assert (cache[0], cache.stats().hits) == (value, hits)


def test_globals_that_are_read_by_a_computed_name_are_unknown():
    module = module_of("v = 1" + DATASET.format("globals()['v']"))
    with DataLoader(module.D(), None, **with_workers(1, persistent=True)) as loader:
        list(loader)
        module.v = 2
        with pytest.warns(EpochlessWarning, match=r'globals is called .*unwatched=\["globals"\]'):
            assert list(loader) == [2, 2]


def test_a_copy_that_is_loaded_where_a_global_differs_does_not_use_the_old_entries():
    cache = cached(Configured())
    cache[0]
    saved = pickle.dumps(cache)
    assert copy.deepcopy(cache).stats().entries == 1
    script.SIZE = 7
    with pytest.warns(EpochlessWarning, match="SIZE changed"):
        assert pickle.loads(saved)[0] == Configured()[0]


@edits_expected
def test_workers_of_torchs_that_import_other_values_do_not_poison_the_cache():
    on_import, script.SIZE = Configured()[0], 7
    cache = cached(Configured())
    assert list(torch.utils.data.DataLoader(cache, None, **with_workers(1, "forkserver"))) == [on_import] * 4
    assert cache[0] == Configured()[0]


def test_a_global_that_cannot_reach_a_spawned_worker_is_named(monkeypatch):
    with DataLoader(Configured(), None, **with_workers(1, "forkserver", True)) as loader:
        list(loader)
        monkeypatch.setattr(script, "LOCK", threading.Lock())
        with pytest.warns(EpochlessWarning, match="LOCK has changed and cannot be pickled") as caught:
            list(loader)
    assert count_ours(caught) == 1


SCRIPT = """
import multiprocessing, sys, warnings
import numpy as np
from epochless import DataLoader, cached, memoize

class CFG:
    size = 1

RNG = np.random.default_rng()
UNSET = object()

@memoize
def load(index, factor=UNSET):
    return index * CFG.size * (1 if factor is UNSET else factor)

class Data:
    def __len__(self):
        return 4
    def __getitem__(self, index):
        return load(index)

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    multiprocessing.set_start_method(sys.argv[1])
    CFG.size = 2
    cache = cached(Data(), after=lambda value: (value + CFG.size, RNG.random()))
    cache.warm(1, progress=False)
    assert cache.stats().entries == 4
    with DataLoader(cache, None, num_workers=1, persistent_workers=True, seed=0) as loader:
        for CFG.size in 2, 3:
            batches = list(loader)
            print(*(value for value, _ in batches))
            inline = DataLoader(cache, None, seed=0)
            inline.set_epoch(loader.epoch)
            assert list(inline) == batches
"""


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_the_globals_of_a_script(method, tmp_path):
    assert run_python(write_script(tmp_path, SCRIPT), method).stdout.splitlines() == ["2 4 6 8", "3 6 9 12"]
