"""`epochless.integrations.accelerate.prepare`, with one process and two."""

import subprocess
import sys

import pytest
from ranks import needs, server_fixture

pytestmark = needs("accelerate")
run = server_fixture("accelerate_cases")

BASIC = [(kind, world) for kind in ("map", "stream") for world in (1, 2)]
SETUPS = BASIC + [(kind, 2) for kind in ("map, seedable", "map, dispatched", "stream, split", "stream, sharded")]
setups = pytest.mark.parametrize(("kind", "world"), SETUPS)
basic_setups = pytest.mark.parametrize(("kind", "world"), BASIC)


@setups
def test_edits_arrive_at_the_next_pass_or_the_batch_after_sync(run, tmp_path, kind, world):
    run("edits", tmp_path, kind, world=world)


@basic_setups
def test_a_dead_worker_is_replaced(run, tmp_path, kind, world):
    run("recovery", tmp_path, kind, world=world)


@pytest.mark.parametrize(
    ("kind", "world", "seed"),
    [
        *((*setup, 7) for setup in SETUPS if setup[0] != "map, seedable"),
        ("map", 1, None),
        ("map", 2, None),
        ("map, seedable", 2, None),
    ],
)
def test_load_state_resumes(run, tmp_path, kind, world, seed):
    run("resume", tmp_path, kind, seed, world=world)


@basic_setups
def test_steps_are_the_passes_end_to_end(run, tmp_path, kind, world):
    run("steps", tmp_path, kind, world=world)


@pytest.mark.parametrize("kind", ["map", "stream"])
def test_steps_places_batches_on_the_device(run, tmp_path, kind):
    run("placement", tmp_path, kind)


@pytest.mark.parametrize("world", [1, 2])
def test_seed_decides_the_order(run, tmp_path, world):
    run("seeded_order", tmp_path, world=world)


def test_seed_is_shared_by_a_sharded_stream_and_a_tensor_parallel_group_and_by_no_others(run, tmp_path):
    run("shared_seeds", tmp_path, world=2)


def test_a_sharded_loader_is_not_sharded_again(run, tmp_path):
    run("sharded_once", tmp_path, world=2)


def test_max_errors_survives_the_split(run, tmp_path):
    run("bad_sample", tmp_path, world=2)


def test_misuse_is_refused_and_leaves_the_loader_usable(run, tmp_path):
    run("misuse", tmp_path)


def test_importing_epochless_imports_no_framework():
    frameworks = {"accelerate", "transformers", "lightning", "datasets", "timm", "monai", "pyarrow"}
    program = f"import sys, epochless.integrations; print(sys.modules.keys() & {frameworks})"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_what_it_returns_is_a_torch_loader_and_is_not_prepared_twice(run, tmp_path):
    run("is_a_torch_loader", tmp_path)
