"""What the tests of the disk and server tiers share."""

import contextlib
import hashlib
import multiprocessing
import time
import traceback

from epochless._store.tiers import TierOptions, Tiers

IDENTITY = bytes(range(16))
OTHER = bytes(range(1, 17))


class Watched(Tiers):
    """Tiers that keep their first warning of each cause."""

    def __init__(self, directory=None, disk=None, remote=None, identity=IDENTITY, label="Numbers", options=None):
        self.warnings = {}
        options = options or TierOptions.parse(directory, disk, remote)
        super().__init__(options, identity, label, self.warnings.setdefault)


def keys(start, stop=None):
    return [number.to_bytes(8, "little") for number in (range(start) if stop is None else range(start, stop))]


def value(key, size=3000):
    return hashlib.shake_128(key).digest(size)


def values(some, size=3000):
    return [value(key, size) for key in some]


def items(some, size=3000):
    return [(key, value(key, size)) for key in some]


def read_through(tiers, some, size=3000):
    """One pass as a cache makes it, checking every hit. Returns the number of misses."""
    found = tiers.fetch(some)
    assert all(got is None or got == value(key, size) for key, got in zip(some, found, strict=True))
    missing = [key for key, got in zip(some, found, strict=True) if got is None]
    tiers.save(items(missing, size))
    return len(missing)


def eventually(condition, seconds=10):
    """For what only the passing of time brings about: the end of a lease or of a pause."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def _report(pipe, function, args):
    try:
        pipe.send((True, function(*args)))
    except BaseException:
        pipe.send((False, traceback.format_exc()))


@contextlib.contextmanager
def child(function, *args, method="fork"):
    """Run a function in a process, which has `.result()` and is killed at the end of the block."""
    context = multiprocessing.get_context(method)
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_report, args=(theirs, function, args))
    process.start()
    theirs.close()

    def result():
        assert ours.poll(60), "the child hangs"
        succeeded, outcome = ours.recv()
        assert succeeded, outcome
        return outcome

    process.result = result
    try:
        yield process
    finally:
        del process.result
        process.kill()
        process.join()
        ours.close()


def in_child(function, *args, method="fork"):
    with child(function, *args, method=method) as process:
        return process.result()
