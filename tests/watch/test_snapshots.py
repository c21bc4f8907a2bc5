"""Snapshots of bulk data and arrays tell each edit, and no other."""

import numpy as np
import pytest
import torch

from epochless._watch.compare import source_changes, worker_changes
from epochless._watch.paths import Roots
from epochless._watch.readings import Scan
from epochless._watch.snapshot import Snapshot, Viewer
from epochless._watch.walk import Graph


def snapshot(roots, by_value=False, earlier=None):
    scan = Scan()
    graph = Graph(roots, scan=scan, earlier=earlier and earlier.graph, for_cache=by_value)
    return Snapshot(graph, scan, Viewer.CACHE if by_value else Viewer.FORKED)


def changes(now, earlier):
    return (source_changes if now.viewer is Viewer.CACHE else worker_changes)(now, earlier)


MANY = {
    "tensors": lambda: list(torch.zeros(5000, 2)),
    "arrays": lambda: [np.zeros(2) for _ in range(5000)],
    "both, in pairs": lambda: [(torch.zeros(2), np.zeros(2)) for _ in range(5000)],
    "strided": lambda: list(torch.zeros(2, 5000).T),
    "over numpy": lambda: list(map(torch.from_numpy, np.zeros((5000, 2)))),
}


@pytest.mark.parametrize("by_value", [False, True])
@pytest.mark.parametrize("make", MANY.values(), ids=MANY)
def test_a_look_at_many_arrays_tells_each_edit_and_no_other(make, by_value):
    roots = Roots(data=make())
    looks = [snapshot(roots, by_value)]

    def edited():
        looks.append(snapshot(roots, by_value, looks[-1]))
        return bool(changes(looks[-1], looks[-2]))

    def replace(change):
        item = roots.data[7]
        roots.data[7] = (change(item[0]), item[1]) if isinstance(item, tuple) else change(item)

    assert not edited()
    for array in torch.utils._pytree.tree_leaves(roots.data[7]):
        array[1] = 1
        assert edited()
    replace(lambda array: array.reshape(1, 2))
    assert edited()
    replace(lambda array: array.view(torch.int32 if isinstance(array, torch.Tensor) else np.int64).reshape(1, -1))
    assert edited()
    roots.data[7], roots.data[8] = roots.data[8], roots.data[7]
    assert (edited(), edited()) == (True, False)


def test_many_arrays_in_shared_or_mapped_memory(tmp_path):
    shared, mapped = torch.zeros(5000, 2), np.memmap(tmp_path / "file", "f4", "w+", shape=(5000, 2))
    roots = Roots(shared=list(shared), mapped=list(torch.from_numpy(mapped)), arrays=list(np.asarray(mapped)))
    roots.arrays[-1] = roots.arrays[-1][:0]
    private = snapshot(roots, True)
    shared.share_memory_()
    by_value, by_handle = snapshot(roots, True), snapshot(roots)
    assert not changes(by_value, private)
    shared[9] = mapped[4998] = 1
    assert not changes(snapshot(roots), by_handle)
    assert [change.name for change in changes(snapshot(roots, True), by_value).attributes] == ["shared"]


@pytest.mark.parametrize("position", [0, 500, 999])
def test_a_long_list_is_compared_item_by_item(position):
    roots = Roots(labels=[1] * 1000)
    before = snapshot(roots)
    assert not changes(snapshot(roots, earlier=before), before)
    roots.labels[position] = 1.0
    assert changes(snapshot(roots, earlier=before), before)
