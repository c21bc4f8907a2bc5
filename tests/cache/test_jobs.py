"""Which `worker_init_fn` keeps a rank's samples out of the job's cache."""

import functools
import os
import random

import numpy as np
import pytest
import torch

from epochless._cache import jobs

OFFSET, TABLE = 0, []


class CFG:
    offset = 0


def seeds(worker, rank=0):
    seed = torch.initial_seed() % 2**32 + rank
    random.seed(seed), np.random.seed(seed), torch.set_num_threads(1)


def assigns_a_global(worker):
    global OFFSET
    OFFSET = worker


def assigns_a_setting(worker):
    CFG.offset = worker


def fills_a_table(worker):
    TABLE.append(worker)


def sets_the_environment(worker):
    os.environ.update(OFFSET=str(worker))


def calls_the_dataset(worker):
    torch.utils.data.get_worker_info().dataset.choose(worker)


@pytest.mark.parametrize(
    "function", [assigns_a_global, assigns_a_setting, fills_a_table, sets_the_environment, calls_the_dataset]
)
def test_one_that_may_edit_does(function):
    assert jobs.may_edit_the_dataset(function)
    assert jobs.may_edit_the_dataset(lambda worker: function(worker))


def test_one_that_only_seeds_does_not():
    assert not jobs.may_edit_the_dataset(functools.partial(seeds, rank=1))


def test_nor_do_those_of_the_frameworks():
    lightning = pytest.importorskip("lightning.fabric.utilities.seed")
    trainer, timm = pytest.importorskip("transformers.trainer_utils"), pytest.importorskip("timm.data.loader")
    for function in lightning.pl_worker_init_function, trainer.seed_worker, timm._worker_init:
        assert not jobs.may_edit_the_dataset(functools.partial(function, rank=1)), function
