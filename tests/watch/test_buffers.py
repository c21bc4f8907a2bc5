"""An array's hash is that of its values in order, however they lie in memory."""

import numpy as np
import pytest

from epochless._watch import buffers

LAYOUTS = {
    "as CIFAR10's": lambda array: array.transpose(0, 2, 3, 1),
    "Fortran": np.asfortranarray,
    "reversed": lambda array: array[::-1],
    "with gaps": lambda array: array[:, :, ::2],
    "long rows": lambda array: array.reshape(-1, 2).T,
}


@pytest.mark.parametrize("lay_out", LAYOUTS.values(), ids=LAYOUTS)
def test_the_layout_does_not_show_and_every_edit_does(lay_out, monkeypatch):
    monkeypatch.setattr(buffers, "_BLOCK", 2**16)
    array = lay_out(np.random.default_rng(0).integers(9, size=(200, 3, 32, 32), dtype=np.int16))
    seen = set()
    for _ in range(3):
        found = {buffers.content_hash(each) for each in (array, array, array.copy("C"))}
        assert len(found) == 1
        seen |= found
        array.flat[54_321] += 1
    assert len(seen) == 3


def test_a_transposed_array_is_put_in_order_once(monkeypatch):
    array = np.random.default_rng(1).integers(9, size=(400, 3, 32, 32), dtype=np.uint8).transpose(0, 2, 3, 1)
    expected = buffers.content_hash(array)
    monkeypatch.delattr(buffers, "_hash_in_order")
    assert buffers.content_hash(array) == expected
