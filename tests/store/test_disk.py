"""The disk tier, on real files and with real processes."""

import contextlib
import ctypes
import multiprocessing
import os
import pickle
import random
import resource
import shutil
import signal
import sqlite3
import stat
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from tiers_support import IDENTITY, OTHER, Watched, child, eventually, in_child, items, keys, read_through, values

from epochless import memoize
from epochless._store import backoff
from epochless._store.disk import index
from epochless._store.disk import tier as disk
from epochless._store.disk.layout import clear_folder, list_folder
from epochless._store.tiers import TierOptions

NOBODY = 65534
KEYS = keys(200)
FORK = multiprocessing.get_context("fork")


def file_of(directory, name, identity=IDENTITY):
    return Path(directory, "epochless-v1", identity.hex(), name)


def snapshot(directory):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in directory.rglob("*")}


def stored_bytes(directory):
    return sum(path.stat().st_size for path in Path(directory).rglob("*") if path.is_file())


@pytest.fixture
def filled(tmp_path):
    Watched(tmp_path).save(items(KEYS))
    return tmp_path


def test_values_of_any_size_come_back_in_the_order_asked(tmp_path):
    stored = {bytes([size % 251]) * 17: os.urandom(size) for size in (0, 50, 150_000, 20_000_000)}
    stored.update(items(keys(2500), 50))  # more than one query or one write takes
    Watched(tmp_path).save(list(stored.items()))
    tiers = Watched(tmp_path)
    asked = [*reversed(stored), b"not there", KEYS[0], KEYS[0]]
    assert tiers.fetch(asked) == [stored.get(key) for key in asked]
    assert tiers.fetch([]) == []
    assert not tiers.warnings


def test_the_stored_sample_of_format_1_opens(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "samples" / "disk-v1", tmp_path / "copy")
    for path in tmp_path.rglob("*"):
        path.chmod(0o700)
    tiers = Watched(tmp_path / "copy")
    assert tiers.fetch(keys(4)) == [*values(keys(3), 100), None]
    assert [(s.identity, s.label, s.entries) for s in list_folder(tmp_path / "copy")] == [(IDENTITY, "Numbers", 3)]
    assert not tiers.warnings


def test_a_later_save_replaces_a_value_and_an_equal_one_takes_no_room(filled):
    tiers, before = Watched(filled), stored_bytes(filled)
    tiers.save(items(KEYS))
    assert stored_bytes(filled) == before
    tiers.save([(KEYS[0], b"new")])
    assert tiers.fetch(KEYS[:1]) == [b"new"]


def test_many_sources_share_a_folder_and_few_descriptors(tmp_path):
    before = psutil.Process().num_fds()
    sources = [Watched(tmp_path, identity=bytes([number]) * 16) for number in range(50)]
    for number, tiers in enumerate(sources):
        tiers.save([(KEYS[0], bytes([number]))])
    assert [tiers.fetch(KEYS[:1]) for tiers in sources] == [[bytes([number])] for number in range(50)]
    assert psutil.Process().num_fds() <= before + 16


# Options and privacy


def test_no_tier_gives_no_options_and_options_can_be_pickled(tmp_path):
    assert TierOptions.parse(None, None, None) is None
    options = TierOptions.parse(tmp_path / "new", "50%", None)
    assert options.disk == pytest.approx(shutil.disk_usage(tmp_path).total / 2)
    assert pickle.loads(pickle.dumps(options)) == options


@pytest.mark.parametrize(
    ("directory", "budget", "error", "words"),
    [
        (None, "1GB", ValueError, "Add directory="),
        ("cache", "lots", ValueError, "disk='lots' is not a size"),
        ("", None, ValueError, "not a path"),
        ("redis://host", None, ValueError, "remote="),
        (True, None, TypeError, "text or a Path"),
        ("file", None, NotADirectoryError, "is a file"),
        ("file/below", None, NotADirectoryError, "is a file"),
    ],
)
def test_bad_options_are_explained(tmp_path, monkeypatch, directory, budget, error, words):
    monkeypatch.chdir(tmp_path)
    Path("file").touch()
    with pytest.raises(error, match=words):
        TierOptions.parse(directory, budget, None)


@pytest.mark.parametrize("kind", [str, Path])
@pytest.mark.parametrize("typed", ["~/a b/größe 猫", "a b/größe 猫", "what?#%41"])
def test_paths_as_people_type_them(tmp_path, monkeypatch, kind, typed):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    tiers = Watched(kind(typed))
    monkeypatch.chdir("/")
    tiers.save(items(KEYS))
    assert Watched(tmp_path / typed.removeprefix("~/")).fetch(KEYS) == values(KEYS)


def test_a_label_never_becomes_a_path(tmp_path):
    label = "../../../x/\0猫"
    Watched(tmp_path / "cache", label=label).save(items(KEYS))
    assert {path.parent for path in tmp_path.rglob("*") if path.is_file()} == {file_of(tmp_path / "cache", "")}
    assert [(source.label, source.entries) for source in list_folder(tmp_path / "cache")] == [(label, 200)]


def test_files_are_private_whatever_the_umask(tmp_path):
    previous = os.umask(0)
    try:
        Watched(tmp_path / "a" / "b").save(items(KEYS))
    finally:
        os.umask(previous)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o700), (False, 0o600)}


@pytest.mark.parametrize("part", ["", "epochless-v1"])
@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777])
def test_a_folder_that_others_can_write_is_refused(filled, part, mode):
    options = TierOptions.parse(filled, None, None)
    (filled / part).chmod(mode)
    with pytest.raises(PermissionError, match=r"written by other users.*unpickled.*chmod go-w"):
        Watched(filled)
    late = Watched(options=options)
    assert late.fetch(KEYS) == [None] * 200
    assert list(late.warnings) == ["disk-unusable"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_what_another_user_owns_is_refused(filled):
    os.chown(file_of(filled, "values"), NOBODY, NOBODY)
    assert Watched(filled).fetch(KEYS) == [None] * 200
    os.chown(filled, NOBODY, NOBODY)
    with pytest.raises(PermissionError, match="belongs to another user"):
        Watched(filled)


@pytest.mark.parametrize("action", [Watched, list_folder, clear_folder])
def test_a_newer_format_is_refused_and_untouched(filled, action):
    (filled / "epochless-v2").mkdir()
    before = snapshot(filled)
    with pytest.raises(ValueError, match=r"format 2.*format 1.*Upgrade"):
        action(filled)
    assert snapshot(filled) == before


# Forgetting and clearing


@pytest.mark.parametrize(("which", "misses"), [(KEYS[:50], 50), (None, 200), ([], 0)])
def test_forgetting_reaches_a_process_that_has_the_index_open(filled, which, misses):
    tiers, other, opened = Watched(filled), Watched(filled, identity=OTHER), FORK.Event()
    other.save(items(KEYS))

    def forget():
        opened.wait()
        tiers.forget(which)
        tiers.save(items(keys(1000, 1010)))

    with child(forget) as process:
        assert tiers.fetch(KEYS) == values(KEYS)
        opened.set()
        process.result()
    assert [read_through(tiers, KEYS), read_through(tiers, KEYS)] == [misses, 0]
    assert other.fetch(KEYS) == values(KEYS)
    assert not tiers.warnings


def test_forgetting_with_a_damaged_index_forgets_everything(filled):
    os.truncate(file_of(filled, "index.sqlite"), 100)
    Watched(filled).forget(KEYS[:1])
    assert stored_bytes(filled) == 0


def test_clear_removes_only_what_epochless_wrote(filled):
    tiers = Watched(filled, identity=OTHER)
    tiers.save(items(KEYS))
    theirs = {filled / "values", filled / "epochless-v1" / "notes", file_of(filled, "notes")}
    (filled / "elsewhere").mkdir()
    (filled / "epochless-v1" / ("a" * 32)).symlink_to(filled / "elsewhere")
    for path in theirs | {filled / "elsewhere" / "values"}:
        path.write_text("mine")
    assert [source.entries for source in clear_folder(filled)] == [200, 200]
    left = {Path(parent, name) for parent, _, names in os.walk(filled) for name in names}
    assert left == theirs | {filled / "elsewhere" / "values"}
    assert [read_through(tiers, KEYS), read_through(tiers, KEYS)] == [200, 0]
    assert not tiers.warnings


def test_clear_leaves_an_empty_folder_and_a_missing_one_is_an_error(filled):
    clear_folder(filled)
    assert list(filled.iterdir()) == list_folder(filled) == []
    with pytest.raises(FileNotFoundError):
        list_folder(filled / "mistyped")


# Damage


def flip(path, *offsets):
    data = bytearray(path.read_bytes())
    for offset in offsets:
        data[offset] ^= 0xFF
    path.write_bytes(data)


def edit_index(statement):
    def edit(path):
        with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
            connection.execute(statement)

    return edit


DAMAGE = {
    "values cut": ("values", lambda path: os.truncate(path, 100_000)),
    "values emptied": ("values", lambda path: os.truncate(path, 0)),
    "values flipped": ("values", lambda path: flip(path, 0, 70_000, -1)),
    "values deleted": ("values", os.unlink),
    "index cut": ("index.sqlite", lambda path: os.truncate(path, 5000)),
    "index emptied": ("index.sqlite", lambda path: os.truncate(path, 0)),
    "index header flipped": ("index.sqlite", lambda path: flip(path, 3, 25)),
    "index deleted": ("index.sqlite", os.unlink),
    "huge sizes": ("index.sqlite", edit_index("UPDATE entries SET size = 1 << 60")),
    "wrong types": ("index.sqlite", edit_index("UPDATE entries SET start = 'text'")),
    "rows of another key": (
        "index.sqlite",
        edit_index("UPDATE entries SET (start, checksum) = (SELECT start, checksum FROM entries LIMIT 1)"),
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_during_a_run_costs_misses_and_one_warning_and_heals(filled, damage):
    tiers = Watched(filled)
    assert read_through(tiers, KEYS) == 0
    name, harm = DAMAGE[damage]
    harm(file_of(filled, name))
    assert read_through(tiers, KEYS) > 0
    assert read_through(tiers, KEYS) == 0
    assert list(tiers.warnings) == ["disk-damaged"]


def test_files_of_another_identity_are_misses(filled):
    file_of(filled, "").rename(file_of(filled, "", OTHER))
    assert Watched(filled, identity=OTHER).fetch(KEYS) == [None] * 200


def test_no_flipped_byte_of_the_index_gives_a_wrong_value_or_lasts(tmp_path):
    some, original = keys(300), tmp_path / "original"
    Watched(original).save(items(some, 50))
    size = file_of(original, "index.sqlite").stat().st_size
    for offset in [*range(110), *range(4096, 4116), *random.Random(0).sample(range(4116, size), 60)]:
        copy = shutil.copytree(original, tmp_path / str(offset))
        flip(file_of(copy, "index.sqlite"), offset)
        tiers = Watched(copy)
        tiers.save(items(keys(300, 301), 50))
        misses = [read_through(tiers, some, 50) for _ in range(3)]
        assert misses[-1] == 0, (offset, misses, tiers.warnings)
        assert set(tiers.warnings) <= {"disk-damaged"}, offset


# Room


def test_a_full_budget_stops_admitting_and_covers_the_whole_folder(tmp_path):
    tiers, other = Watched(tmp_path, "300kB"), Watched(tmp_path, "300kB", identity=OTHER)
    for at in range(0, 200, 10):
        tiers.save(items(KEYS[at : at + 10]))
    other.save(items(KEYS))
    assert 280_000 < stored_bytes(tmp_path) <= 300_000
    assert tiers.fetch(KEYS[:90]) == values(KEYS[:90])
    assert list(tiers.warnings) == list(other.warnings) == ["disk-full"]
    assert "disk=300 kB" in tiers.warnings["disk-full"]
    tiers.forget(None)
    assert [read_through(other, KEYS[:50]), read_through(other, KEYS[:50])] == [50, 0]


def test_a_value_that_is_too_large_is_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "LARGEST_VALUE", 10_000)
    tiers = Watched(tmp_path)
    tiers.save([(b"too large", bytes(10_001)), *items(KEYS)])
    assert tiers.fetch([b"too large", *KEYS]) == [None, *values(KEYS)]
    assert list(tiers.warnings) == ["disk-too-large"]


def mount_small_disk(path):
    """Mount 2 MiB that only this process sees, and that vanish with it."""
    libc = ctypes.CDLL(None)
    new_namespace, recursively_private = 0x20000, ctypes.c_ulong(0x44000)
    return (
        hasattr(libc, "unshare")
        and libc.unshare(new_namespace) == 0
        and libc.mount(b"none", b"/", None, recursively_private, None) == 0
        and libc.mount(b"tmpfs", bytes(path), b"tmpfs", ctypes.c_ulong(0), b"size=2m,mode=700") == 0
    )


@pytest.mark.filterwarnings("ignore::epochless.EpochlessWarning")
def test_a_replaced_file_beside_a_full_disk_never_raises(tmp_path):
    def run():
        (small := tmp_path / "small").mkdir()
        if not mount_small_disk(small):
            return False
        (path := tmp_path / "label").write_text("cat")
        read = memoize(directory=small, memory=0, disk="1GB")(lambda path: path.read_text())
        assert read(path) == read(path) == "cat" and read.cache_info().hits == 1
        with pytest.raises(OSError, match="No space"):
            (small / "ballast").write_bytes(bytes(3_000_000))
        path.write_text("mouse")
        assert read(path) == read(path) == "mouse"
        return True

    if not in_child(run):
        pytest.skip("mounting a small file system needs CAP_SYS_ADMIN")


@pytest.mark.parametrize("case", ["default", "large budget", "no notice"])
def test_a_really_full_disk(tmp_path, case):
    def run():
        if not mount_small_disk(tmp_path):
            return False
        if case == "no notice":  # as with a quota, or when someone else fills the disk at that moment
            disk.layout.file_system = lambda directory: (10**12, 10**12)
        backoff.SHORTEST_BACKOFF = 0
        (tmp_path / "ballast").write_bytes(bytes(1_000_000))
        tiers = Watched(tmp_path, None if case == "default" else "1GB")
        for at in range(0, 600, 20):
            assert read_through(tiers, keys(at, at + 20)) == 20
        assert tiers.fetch(KEYS) == values(KEYS)
        assert 0 < read_through(tiers, keys(600)) < 400
        assert case != "default" or shutil.disk_usage(tmp_path).free > 200_000
        (tmp_path / "ballast").unlink()
        assert eventually(lambda: read_through(tiers, keys(500)) == 0)
        assert list(tiers.warnings) == ["disk-full"]
        return True

    if not in_child(run):
        pytest.skip("mounting a small file system needs CAP_SYS_ADMIN")


def test_a_write_that_is_cut_short_keeps_the_whole_values(tmp_path):
    def run():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        tiers = Watched(tmp_path)
        return [read_through(tiers, KEYS) for _ in range(3)], list(tiers.warnings)

    assert in_child(run) == ([200, 167, 167], ["disk-full"])


def without_privileges(function):
    """Call it with a new folder, in a process that permissions apply to."""

    def run():
        if os.geteuid() == 0:
            os.setgid(NOBODY)
            os.setuid(NOBODY)
        with tempfile.TemporaryDirectory(dir="/tmp") as directory:
            return function(Path(directory))

    return in_child(run)


def test_a_read_only_folder_is_served_and_refuses_to_forget():
    def run(directory):
        Watched(directory).save(items(KEYS[:100]))
        for path in [directory, *directory.rglob("*")]:
            path.chmod(0o500)
        tiers = Watched(directory)
        for which in (KEYS[:1], None):
            with pytest.raises(OSError, match="could not be invalidated"):
                tiers.forget(which)
        return [read_through(tiers, KEYS) for _ in range(2)], list(tiers.warnings)

    assert without_privileges(run) == ([100, 100], ["disk-unusable"])


@pytest.mark.parametrize("mode", [0o500, 0o000])
def test_a_folder_that_cannot_be_made_costs_misses(mode):
    def run(directory):
        directory.chmod(mode)
        tiers = Watched(directory / "cache")
        return [read_through(tiers, KEYS) for _ in range(2)], list(tiers.warnings)

    assert without_privileges(run) == ([200, 200], ["disk-unusable"])


# Processes and threads


def test_processes_and_threads_write_at_once(tmp_path):
    barrier = FORK.Barrier(4)

    def run(number):
        tiers = Watched(tmp_path / "new")
        barrier.wait()
        with ThreadPoolExecutor(3) as pool:
            starts = range(number * 300, number * 300 + 600, 10)
            list(pool.map(lambda at: read_through(tiers, keys(at, at + 10)), starts))
        return tiers.warnings

    with contextlib.ExitStack() as stack:
        writers = [stack.enter_context(child(run, number)) for number in range(4)]
        assert [writer.result() for writer in writers] == [{}] * 4
    assert Watched(tmp_path / "new").fetch(keys(1500)) == values(keys(1500))


def test_forgetting_and_clearing_beside_readers_and_writers_is_no_fault(tmp_path):
    done = FORK.Event()

    def run():
        tiers = Watched(tmp_path)
        while not done.is_set():
            read_through(tiers, random.sample(KEYS, 20))
        return tiers.warnings

    with child(run) as first, child(run) as second:
        tiers = Watched(tmp_path)
        for _ in range(30):
            for undo in (lambda: tiers.forget(None), lambda: clear_folder(tmp_path)):
                read_through(tiers, KEYS)
                undo()
        done.set()
        assert [first.result(), second.result(), tiers.warnings] == [{}] * 3


def test_a_writer_killed_at_any_moment_loses_only_its_last_batch(tmp_path):
    tiers, saved = Watched(tmp_path), FORK.RawValue("q", 0)

    def write(pipe):
        while True:
            tiers.save(items(keys(saved.value, saved.value + 20), 200))
            saved.value += 20
            pipe.send_bytes(b"")

    for round_number in range(25):
        ours, theirs = FORK.Pipe()
        with ours, theirs, child(write, theirs):
            assert ours.poll(30)
            time.sleep(round_number * 0.0001)  # moves the moment of death through a save
        assert tiers.fetch(keys(saved.value)) == values(keys(saved.value), 200)
        read_through(tiers, keys(saved.value, saved.value + 20), 200)
    assert set(tiers.warnings) <= {"disk-interrupted"}


@pytest.mark.parametrize("then", ["read", "clear"])
def test_a_killed_writer_costs_one_warning_and_a_living_one_none(then, filled):
    inside, more = FORK.Event(), keys(200, 220)

    def write():
        index.Index.add = lambda *arguments, **options: (inside.set(), signal.pause())
        Watched(filled).save(items(more))

    during, first, second = (Watched(filled) for _ in range(3))
    with child(write):
        assert inside.wait(30)
        assert read_through(during, KEYS) == 0
    if then == "clear":
        clear_folder(filled)
        assert not list(filled.iterdir())
    else:
        assert [read_through(tiers, KEYS + more) for tiers in (first, second)] == [20, 0]
        assert [list(tiers.warnings) for tiers in (during, first, second)] == [[], ["disk-interrupted"], []]


def test_a_writer_stopped_and_then_killed_inside_a_commit(filled, monkeypatch):
    monkeypatch.setattr(index, "LOCK_WAIT", 0.2)
    inside = FORK.Event()

    def write():
        connection = sqlite3.connect(file_of(filled, "index.sqlite"), isolation_level=None)
        connection.execute("PRAGMA cache_size = 1")  # so that changed pages reach the file
        connection.execute("BEGIN EXCLUSIVE")
        connection.execute("DELETE FROM entries")
        connection.executemany("INSERT INTO entries VALUES (?, 0, 0, 0)", [(key,) for key in keys(5000)])
        inside.set()
        signal.pause()

    tiers = Watched(filled)
    with child(write):
        assert inside.wait(30)
        started = time.monotonic()
        assert [read_through(tiers, KEYS[:1]) for _ in range(50)] == [1] * 50
        assert time.monotonic() - started < 5
        with pytest.raises(OSError, match="locked"):
            tiers.forget(KEYS[:1])
    assert eventually(lambda: tiers.fetch(KEYS) == values(KEYS))
    assert list(tiers.warnings) == ["disk-unusable"]


def test_a_fork_while_other_threads_are_inside_calls(filled):
    tiers, done = Watched(filled), threading.Event()

    def churn(at):
        while not done.is_set():
            read_through(tiers, [*KEYS, *keys(at, at + 5)])
            at += 5

    def use(at):
        return read_through(tiers, [*KEYS, *keys(at, at + 5)]), read_through(tiers, keys(at, at + 5)), tiers.warnings

    with ThreadPoolExecutor(2) as pool:
        threads = [pool.submit(churn, at) for at in (10**6, 10**7)]
        try:
            assert [in_child(use, 1000 + 5 * number) for number in range(20)] == [(5, 0, {})] * 20
        finally:
            done.set()
    assert [thread.result() for thread in threads] == [None, None]
