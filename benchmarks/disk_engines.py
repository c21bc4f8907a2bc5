"""Compare engines for the disk tier: several writers, a warm reader, and a truncated file.

    pip install lmdb diskcache
    python benchmarks/disk_engines.py [--writers 4] [--directory DIR]

Every step runs in fresh processes. No engine waits for the disk, and all but diskcache verify an xxh3
checksum of each value that they read. Rates are values a second, the best of `--repeats`.
"""

import argparse
import multiprocessing
import os
import random
import signal
import sqlite3
import tempfile
import time
from pathlib import Path

import diskcache
import lmdb
from xxhash import xxh3_64_intdigest

from epochless._store.tiers import TierOptions, Tiers

CASES = [("3 kB", 3_100, 20_480, 256), ("150 kB", 150_600, 2_048, 64)]  # name, bytes, entries, batch
CONTEXT = multiprocessing.get_context("fork")


def seal(value):
    return value, xxh3_64_intdigest(value) >> 1


class Epochless:
    name = "SQLite index and a values file (epochless)"

    def __init__(self, directory):
        tiers = Tiers(TierOptions.parse(directory, "100%", None), bytes(16), "benchmark", lambda cause, message: None)
        self.write, self.read = tiers.save, tiers.fetch


class Lmdb:
    name = "LMDB"

    def __init__(self, directory):
        self.environment = lmdb.open(directory, map_size=1 << 34, sync=False)

    def write(self, items):
        with self.environment.begin(write=True) as transaction:
            for key, value in items:
                transaction.put(key, value)
                transaction.put(key + b"#", seal(value)[1].to_bytes(8, "little"))

    def read(self, keys):
        with self.environment.begin() as transaction:
            found = [(transaction.get(key), int.from_bytes(transaction.get(key + b"#"), "little")) for key in keys]
        return [value if seal(value)[1] == checksum else None for value, checksum in found]


class Sqlite:
    name = "SQLite, values in the table (WAL)"

    def __init__(self, directory):
        self.connection = sqlite3.connect(Path(directory, "data"), timeout=60, isolation_level="IMMEDIATE")
        for setting in ("page_size = 16384", "journal_mode = WAL", "synchronous = OFF"):
            self.connection.execute(f"PRAGMA {setting}")
        self.connection.execute("CREATE TABLE IF NOT EXISTS entries (key BLOB PRIMARY KEY, value, checksum)")

    def write(self, items):
        with self.connection:
            self.connection.executemany("INSERT INTO entries VALUES (?, ?, ?)", [(k, *seal(v)) for k, v in items])

    def read(self, keys):
        rows = self.connection.execute(f"SELECT * FROM entries WHERE key IN ({','.join('?' * len(keys))})", keys)
        found = {key: value for key, value, checksum in rows if seal(value)[1] == checksum}
        return [found.get(key) for key in keys]


class Diskcache:
    name = "diskcache"

    def __init__(self, directory):
        self.cache = diskcache.Cache(directory, eviction_policy="none", sqlite_synchronous=0)

    def write(self, items):
        with self.cache.transact(retry=True):
            for key, value in items:
                self.cache.set(key, value)

    def read(self, keys):
        return [self.cache.get(key) for key in keys]


def batches(entries, batch, seed):
    keys = [number.to_bytes(8, "little") for number in range(entries)]
    random.Random(seed).shuffle(keys)
    return [keys[at : at + batch] for at in range(0, entries, batch)]


def run(*jobs):
    """Run the jobs at once, each in a process, and return their exit codes."""
    processes = [CONTEXT.Process(target=job) for job in jobs]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def measure(engine, directory, size, entries, batch, writers):
    value, seconds = os.urandom(size), CONTEXT.RawValue("d", 0)

    def write(number):
        store = engine(directory)
        for keys in batches(entries, batch, seed=0)[number::writers]:
            store.write([(key, value) for key in keys])

    def read():
        bytes(31 << 20)  # epochless does this to make glibc reuse freed memory, so every engine gets it
        store, order = engine(directory), batches(entries, batch, seed=1)
        assert all(store.read(keys) == [value] * batch for keys in order)
        started = time.perf_counter()
        for keys in order:
            store.read(keys)
        seconds.value = time.perf_counter() - started

    def truncate():
        store, order = engine(directory), batches(entries, batch, seed=1)
        store.read(order[0])
        for path in Path(directory).rglob("*"):
            if path.is_file():
                os.truncate(path, path.stat().st_size // 2)
        try:
            for keys in order:
                store.read(keys)
        except Exception:
            os._exit(1)

    assert run(lambda: engine(directory)) == [0]
    started = time.perf_counter()
    assert run(*[lambda number=number: write(number) for number in range(writers)]) == [0] * writers
    writing = time.perf_counter() - started
    assert run(read) == [0]
    (code,) = run(truncate)
    outcome = signal.Signals(-code).name if code < 0 else ("misses", "exception")[code]
    return entries / writing, entries / seconds.value, outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--writers", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--directory", help="a folder on the disk to measure (default: the temporary one)")
    arguments = parser.parse_args()
    print(f"| Value | Engine | Writes/s, {arguments.writers} processes | Warm reads/s | Files cut in half |")
    print("|---|---|--:|--:|---|")
    for name, *case in CASES:
        for engine in (Epochless, Lmdb, Sqlite, Diskcache):
            results = []
            for _ in range(arguments.repeats):
                with tempfile.TemporaryDirectory(dir=arguments.directory) as directory:
                    results.append(measure(engine, directory, *case, arguments.writers))
            writes, reads, outcomes = zip(*results, strict=True)
            outcome = ", ".join(sorted(set(outcomes)))
            print(f"| {name} | {engine.name} | {max(writes):,.0f} | {max(reads):,.0f} | {outcome} |", flush=True)


if __name__ == "__main__":
    main()
