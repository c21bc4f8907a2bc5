"""Edits anywhere in a random object graph give what new workers and no cache give."""

import contextlib
import os
import random
import sys

import graphs
import pytest
import torch
from support import with_workers

from epochless import DataLoader, cached


@pytest.mark.timeout(400)
@pytest.mark.filterwarnings("ignore:.*starts again empty")
@pytest.mark.parametrize("seed", range(int(os.environ.get("GRAPHS", "2"))))
def test_random_edits_of_random_graphs(seed):
    """A deep graph cannot be pickled, so only a fork can have it, under torch's loader too."""
    chance, method = random.Random(seed), {0: "spawn", 4: "forkserver"}.get(seed % 8, "fork")
    dataset = graphs.Graphed(graphs.make(chance, deep=method == "fork"))
    workers = with_workers(1, method, True)
    with contextlib.ExitStack() as stack:
        if method != "fork":
            stack.callback(sys.setrecursionlimit, sys.getrecursionlimit())
            sys.setrecursionlimit(5000)  # for the pickle of linked records
        options = [(cached(dataset), workers), (cached(dataset), {}), *[(dataset, workers)] * (method != "spawn")]
        loaders = [stack.enter_context(DataLoader(source, None, **more)) for source, more in options]
        for _ in range(5):
            expected = list(torch.utils.data.DataLoader(dataset, None, **with_workers(1)))
            assert [list(loader) for loader in loaders] == [expected] * len(loaders)
            for _ in range(chance.choice([1, 1, 3])):
                graphs.edit(chance, dataset.root)
        for _ in range(3):  # a cache whose source has changed in every pass fills again once it holds still
            before = loaders[0].stats().updates, loaders[1].dataset.stats().misses
            assert len({tuple(loader) for loader in loaders}) == 1
        assert before == (loaders[0].stats().updates, loaders[1].dataset.stats().misses)


def test_a_structure_that_is_too_deep_for_a_digest_is_named_briefly(tmp_path):
    with pytest.raises(TypeError, match=r'nested too deeply.*ignore=\["root"\]') as caught:
        cached(graphs.Graphed(graphs.make(random.Random(1), deep=True)), directory=tmp_path)
    assert len(str(caught.value)) < 400
