"""The benchmark harness at a tiny scale. Nothing here depends on speed or on a third-party peer."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture
def module(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setenv("EPOCHLESS_BENCH_DIR", str(tmp_path))
    return lambda name: importlib.import_module(f"benchmarks.{name}")


def benchmark(folder, arguments):
    return subprocess.run(
        [sys.executable, "-m", "benchmarks", *arguments.split()],
        cwd=ROOT,
        env={**os.environ, "EPOCHLESS_BENCH_DIR": str(folder)},
        capture_output=True,
        text=True,
        timeout=150,
    )


def test_a_run_saves_results_and_judges_targets(tmp_path):
    chosen = "epochless-uncached,epochless,array"
    done = benchmark(tmp_path, f"peers --scale 0.005 --workload tokens --workers 2 --contender {chosen}")
    assert done.returncode == 0, done.stdout + done.stderr
    results = json.loads((tmp_path / "partial" / "peers.json").read_text())["results"]
    assert [(result["case"], result["contender"], result["status"]) for result in results] == 3 * [
        ("first_pass", "epochless-uncached", "ok"),
        ("passes", "epochless", "ok"),
        ("passes", "array", "ok"),
    ]
    assert "against the best peer (multiprocessing.Array)" in done.stdout
    assert ", 0 not measured" in done.stdout


def test_a_peer_that_runs_out_of_time_is_named_and_not_fatal(tmp_path):
    done = benchmark(tmp_path, "boundary --contender torch --timeout 0.5")
    assert done.returncode == 0, done.stderr
    assert "torch failed: no result after 0.5 s" in done.stdout
    assert "1 not measured" in done.stdout


def test_every_suite_has_cases_and_reports_when_all_of_them_failed(module):
    suites = module("suites")
    for suite in map(suites.load, suites.NAMES):
        results = [{"case": case.function.__name__, **case.arguments, "status": "failed"} for case in suite.cases(1)]
        assert results
        assert {target.verdict for target in suite.report(results).targets} <= {"not measured"}


def test_ratios_are_against_the_best_per_sample_peer(module):
    rates = {("epochless", 2): 600, ("array", 2): 100, ("lmdb", 2): 50, ("monai", 0): 200, ("tensordict", 2): 900}
    common = {"case": "passes", "status": "ok", "workload": "small", "first": 1}
    results = [{**common, "contender": who, "workers": workers, "warm": rate} for (who, workers), rate in rates.items()]
    peers = module("suites.peers")
    targets = peers.report(results).targets[:3]
    assert [(target.measured, target.verdict) for target in targets] == [(6, "MISSED"), (3, "holds"), (6, "holds")]

    repeated = [(case.arguments["contender"], case.arguments["workers"]) for case in peers.follow_ups(results, 1)]
    assert repeated == 2 * [("monai", 0), ("epochless", 2), ("array", 2)]
    results += [{**common, "contender": "epochless", "workers": 2, "warm": rate} for rate in (5000, 800)]
    assert peers.report(results).targets[0].measured == 8


@pytest.mark.parametrize("name", ["small", "variable", "tokens"])
def test_the_check_refuses_wrong_and_missing_data(module, name):
    if name != "tokens":
        pytest.importorskip("skimage")
    workload = module("workloads").make(name, 0.001)
    with module("contenders").prepare("torch").open(workload, 0) as loader:
        batches = list(loader)
    workload.check(batches)
    with pytest.raises(AssertionError, match="each sample once"):
        workload.check(batches[1:])
    data = batches[0] if name == "tokens" else batches[0][0]
    data[0, -1] += 1
    with pytest.raises(AssertionError, match="differs from its source"):
        workload.check(batches)


def test_a_recipe_is_measured_against_torch(tmp_path):
    pytest.importorskip("skimage")
    done = benchmark(tmp_path, "recipes --scale 0.005 --workload cifar --contender torch,epochless")
    assert done.returncode == 0, done.stdout + done.stderr
    (unmeasured,) = [line for line in done.stdout.splitlines() if "| not measured" in line]
    assert "FFCV" in unmeasured


@pytest.mark.parametrize(("name", "package"), [("dali", "nvidia.dali"), ("ffcv", "ffcv")])
def test_a_missing_peer_is_skipped_with_a_remedy(module, monkeypatch, name, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(module("harness").Skipped, match=r"run `.* install"):
        module("recipe_loaders").prepare(name)
