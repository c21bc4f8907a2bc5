"""Threads that read, edit and scan at once."""

import threading
import time

import pytest
from support import Images

from epochless import cached, memoize
from epochless._cache.source_tracker import SourceTracker

pytestmark = pytest.mark.filterwarnings("ignore:.*starts again empty")


def test_caches_that_reach_each_other_do_not_deadlock(monkeypatch):
    weight = memoize(lambda index: train.labels[index])

    class Weighted(Images):
        def __getitem__(self, index):
            return weight(index)

    train, results = cached(Weighted(4)), []
    assert train[3] == 3
    advance = SourceTracker.advance
    monkeypatch.setattr(SourceTracker, "advance", lambda *arguments: time.sleep(0.05) or advance(*arguments))
    train.labels = [7] * 4
    threads = [
        threading.Thread(target=lambda read=read: results.append(read(3)), daemon=True)
        for read in (weight, train.__getitem__)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(30)
    assert results == [7, 7]


@pytest.mark.parametrize("kind", ["cached", "memoize"])
def test_a_result_that_was_made_while_the_source_was_edited_is_not_kept(kind, tmp_path):
    inside, resume = threading.Event(), threading.Event()

    class Scaled:
        scale = 1

        def __getitem__(self, index):
            inside.set()
            resume.wait()
            return index * Scaled.scale

    if kind == "cached":
        read = cached(Scaled(), directory=tmp_path / "cache").__getitem__
    else:
        read = memoize(lambda index: Scaled()[index])
    thread = threading.Thread(target=read, args=(3,))
    thread.start()
    inside.wait()
    Scaled.scale = 2
    resume.set()
    thread.join()
    Scaled.scale = 1
    assert read(3) == 3
