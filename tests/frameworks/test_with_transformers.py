"""The Trainer mixin, by training a tiny model."""

import pytest
from ranks import needs, server_fixture

pytestmark = needs("transformers", "accelerate")
run = server_fixture("transformers_cases")


@pytest.mark.parametrize("world", [1, 2])
def test_training_keeps_trainers_order_and_gains_edits_and_recovery(run, tmp_path, world):
    run("training", tmp_path, world=world)


@pytest.mark.parametrize(
    ("kind", "workers", "step", "world"),
    [("map", 1, 4, 1), ("map", 1, 3, 1), ("map", 0, 5, 1), ("stream", 1, 2, 1), ("map", 1, 4, 2), ("stream", 1, 2, 2)],
)
def test_a_resumed_run_ends_with_the_same_weights(run, tmp_path, kind, workers, step, world):
    run("resume", tmp_path, kind, workers, step, world=world)


def test_the_mixin_must_come_first(run, tmp_path):
    run("wrong_order", tmp_path)


def test_a_resume_whose_steps_have_other_samples_is_warned_of(run, tmp_path):
    run("resume_with_other_steps", tmp_path)
