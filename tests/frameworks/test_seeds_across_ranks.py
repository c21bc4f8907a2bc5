"""seed= on two ranks: what must differ does, or is warned of, and what must be shared is."""

import pytest
from ranks import server_fixture
from torch.utils import data

from epochless import DataLoader, EpochlessWarning

run = server_fixture("seed_cases")


@pytest.mark.parametrize(
    "case",
    [
        "same_batches_are_warned_of",
        "others_are_not",
        "a_stream_that_each_rank_yields_whole_is_named",
        "a_tensor_parallel_group_shares_its_batches",
        "streams_share_a_seed_only_if_they_take_their_part",
    ],
)
def test_in_a_process_group(run, tmp_path, case):
    run(case, tmp_path, world=2)


@pytest.mark.parametrize("variable", ["WORLD_SIZE", "SLURM_STEP_NUM_TASKS"])
def test_without_a_process_group_the_environment_tells(variable, monkeypatch):
    monkeypatch.setenv(variable, "2")
    with pytest.warns(EpochlessWarning, match="shard=True"):
        list(DataLoader(range(8), sampler=data.WeightedRandomSampler([1] * 8, 8), seed=0))
    assert len(list(DataLoader(range(8), sampler=data.DistributedSampler(range(8), 2, 0), seed=0))) == 4
    assert len(list(DataLoader(range(8), shuffle=True))) == 8
