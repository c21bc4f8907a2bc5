"""An object that a bound method or a closure only happens to reach is no part of the dataset."""

import pytest
from support import once_each, with_workers
from workloads import Owner, Scale, Transformed

from epochless import DataLoader, cached


@pytest.mark.filterwarnings("ignore:.*starts again empty")
@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("by_closure", [False, True])
def test_only_what_its_code_reads_counts(by_closure, method, log, tmp_path):
    owner = Owner()
    transform = (lambda value: owner.transform(value)) if by_closure else owner.transform
    cache = cached(Transformed(transform, log), directory=tmp_path / "cache")
    with DataLoader(cache, 4, collate_fn=owner.collate, **with_workers(1, method, True)) as loader:
        pids = set()

        def epoch():
            owner.model.weight.data += 1
            owner.loader, owner.batches = loader, iter(loader)
            ((pid, samples),) = owner.batches
            pids.add(pid)
            return samples

        assert epoch() == epoch() == epoch() == [0, 1, 2, 3]
        assert (log.counts(), loader.stats().updates) == (once_each(4), 0)
        owner.scale = 2
        assert epoch() == [0, 2, 4, 6]
        owner.settings.factor = 1
        assert epoch() == [1, 3, 5, 7]
        owner.settings = Scale(2)
        assert epoch() == [2, 4, 6, 8]
    assert len(pids) == 1


def passed_on(owner):
    return owner.scale


class HandsItselfOn(Owner):
    def transform(self, value):
        return value * passed_on(self)


def test_an_owner_that_is_handed_on_counts_whole_but_not_its_loader(log):
    owner = HandsItselfOn()
    with DataLoader(Transformed(owner.transform, log), None, **with_workers(1, persistent=True)) as owner.loader:
        for owner.scale in 1, 1, 1, 2:
            owner.batches = iter(owner.loader)
            assert list(owner.batches) == [0, owner.scale, 2 * owner.scale, 3 * owner.scale]
        assert owner.loader.stats().updates == 1
