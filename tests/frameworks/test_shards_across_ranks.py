"""shard= and checkpoints on ranks that are processes in a gloo group, and the manual's program under torchrun."""

import re

import numpy as np
import pytest
from PIL import Image
from ranks import OFFLINE, server_fixture
from support import ROOT, run_python, write_script

run = server_fixture("shard_cases")


@pytest.mark.parametrize("world", [1, 2, 4])
def test_the_global_batches_do_not_depend_on_the_number_of_ranks(run, tmp_path, world):
    run("one_order", tmp_path, world=world)


@pytest.mark.parametrize("world", [2, 3, 4])
def test_evaluation_sees_401_samples_once_in_equal_steps(run, tmp_path, world):
    run("evaluation", tmp_path, world=world)


def test_a_missing_seed_is_asked_for_and_seeds_that_differ_are_warned_of(run, tmp_path):
    run("seeds_that_are_missing_or_differ", tmp_path, world=2)


def test_one_checkpoint_resumes_on_any_number_of_ranks_and_exactly_on_the_same(run, tmp_path):
    def folder(name):
        (tmp_path / name).mkdir()
        return tmp_path / name

    run("until_preempted", folder("first"), 3, world=2)
    for world, size in (2, 3), (2, 5), (4, 2), (1, 6):
        run("resumed", folder(f"{world} of {size}"), size, (world, size) == (2, 3), world=world)


def test_each_ranks_stream_comes_back_from_a_distributed_checkpoint(run, tmp_path):
    run("streams_in_a_distributed_checkpoint", tmp_path, world=2)


def test_the_manuals_program_resumes_on_fewer_ranks_under_torchrun(tmp_path, monkeypatch):
    page = (ROOT / "docs" / "ranks.md").read_text()
    script = write_script(tmp_path, re.search(r"```python\n(# train\.py\n.*?)```", page, re.DOTALL)[1])
    for part, count in ("train", 100), ("val", 41):
        for number in range(count):
            path = tmp_path / "photos" / part / str(number % 2) / f"{number}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.full((40, 48, 3), 200 * (number % 2) + number % 50, np.uint8)).save(path)
    monkeypatch.chdir(tmp_path)

    def torchrun(ranks, steps):
        options = "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"
        result = run_python("-m", "torch.distributed.run", *options, script, "photos", steps, **OFFLINE)
        assert "EpochlessWarning" not in result.stderr
        return result.stdout.splitlines()

    start, end = torchrun(2, 12)
    assert start == "world 2, from step 0" and re.fullmatch(r"step 12, epoch 2: \d+ of 41 right", end)
    assert torchrun(1, 30) == ["world 1, from step 10", "step 30, epoch 5: 41 of 41 right"]


def test_the_ranks_of_a_job_share_equal_datasets_and_no_other_job_does(run, tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        run("one_cache_for_the_job", tmp_path / name, world=2)
    assert (tmp_path / "a" / "job").read_text() != (tmp_path / "b" / "job").read_text()
