"""Lightning's Trainer and Fabric, alone and under DDP."""

import pytest
from ranks import needs, server_fixture

pytestmark = needs("lightning")
worlds = pytest.mark.parametrize("world", [1, 2])
run = server_fixture("lightning_cases")


@pytest.mark.parametrize("in_hook", [False, True])
@worlds
def test_options_survive_and_each_epoch_sees_its_edit(run, tmp_path, world, in_hook):
    run("edits_and_options", tmp_path, in_hook, world=world)


@pytest.mark.parametrize(
    ("when", "limit", "seed", "workers"),
    [
        ("mid-epoch", "max_epochs", 7, 1),
        ("mid-epoch", "max_epochs", None, 1),
        ("mid-epoch", "max_steps", 7, 0),
        ("last batch", "max_epochs", None, 1),
        ("last batch", "max_steps", 7, 1),
        ("epoch end", "max_epochs", 7, 1),
    ],
)
@worlds
def test_a_checkpoint_resumes_with_the_batches_that_were_left(run, tmp_path, world, when, limit, seed, workers):
    run("resume", tmp_path, when, limit, seed, workers, world=world)


@worlds
def test_so_it_does_when_estimated_stepping_batches_is_read(run, tmp_path, world):
    setups = [("mid-epoch", 7), ("mid-epoch", None), ("last batch", 7), ("epoch end", 7)]
    run("resume_with_estimated_steps", tmp_path, *setups, world=world)


def test_a_pass_that_lightnings_epoch_has_left_is_not_taken_up_again(run, tmp_path):
    run("resume_where_an_epoch_cut_a_pass_short", tmp_path)


def test_a_stream_that_cannot_resume_exactly_then_says_what_to_do(run, tmp_path):
    run("stream_with_estimated_steps", tmp_path)


@worlds
def test_an_end_of_epoch_checkpoint_with_max_steps_opens_the_next_epochs_order(run, tmp_path, world):
    run("resume_at_epoch_end_by_steps", tmp_path, world=world)


@pytest.mark.parametrize("seed", [7, None])
@worlds
def test_fabric_keeps_options_edits_and_resume(run, tmp_path, world, seed):
    run("fabric", tmp_path, seed, world=world)


def test_a_sharded_loader_is_not_sharded_again(run, tmp_path):
    run("sharded_once", tmp_path, world=2)


def test_other_ranks_get_the_samples_that_were_left_and_larger_steps_are_warned_of(run, tmp_path):
    for case, arguments, world in (
        ("until_preempted", (), 2),
        ("resumed_on_other_ranks", (True,), 1),
        ("resumed_on_other_ranks", (False,), 4),
    ):
        (tmp_path / str(world)).mkdir()
        run(case, tmp_path / str(world), *arguments, world=world)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_data_modules_methods_keep_the_workers_and_the_cache(run, tmp_path, method):
    run("methods_of_a_data_module", tmp_path, method)


def test_validation_runs_when_a_whole_batch_has_failed(run, tmp_path):
    run("validation_after_a_failed_batch", tmp_path)


def test_a_subclass_keeps_our_options_when_it_is_rebuilt(run, tmp_path):
    run("options_of_a_subclass", tmp_path, world=2)
