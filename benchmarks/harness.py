"""Runs one case in a fresh process, and saves and loads results.

A case's process is forked from a server that has imported torch and done nothing else, which saves seconds a case.
It leads a process group, so a time-out ends its workers too.
"""

import contextlib
import dataclasses
import importlib.metadata
import json
import multiprocessing
import os
import platform
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import wait
from pathlib import Path

import psutil

PACKAGES = (
    *("epochless", "torch", "torchvision", "numpy", "numba", "pillow"),
    *("stocaching", "diskcache", "lmdb", "monai", "tensordict", "spdl", "grain", "nvidia-dali-cuda120", "ffcv"),
)


def build_folder():
    """Where the generated data, temporary files and results go."""
    return Path(os.environ.get("EPOCHLESS_BENCH_DIR") or Path(__file__).parents[1] / "build" / "benchmarks")


class Skipped(Exception):
    """The case cannot run here; the message says why."""


@dataclasses.dataclass(frozen=True)
class Case:
    """A function that returns a dict of figures, and its arguments."""

    function: Callable[..., dict]
    arguments: dict

    def __str__(self):
        shown = (f"{name}={value}" for name, value in self.arguments.items() if name != "scale")
        return " ".join([self.function.__name__, *shown])


def run(case, timeout):
    """The case's name, arguments and figures in one dict. Its `status` is ok, skipped or failed."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "PIL.JpegImagePlugin"])
    receiver, sender = context.Pipe(duplex=False)
    log = build_folder() / "logs" / f"{str(case).replace(' ', ',')}.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    start = time.perf_counter()
    with receiver, sender, tempfile.TemporaryDirectory(prefix="scratch-", dir=build_folder()) as scratch:
        process = context.Process(target=_child, args=(case, sender, log, scratch))
        process.start()
        try:
            if not wait([receiver, process.sentinel], timeout):
                outcome = {"status": "failed", "reason": f"no result after {timeout:g} s"}
            elif receiver.poll():
                outcome = receiver.recv()
                process.join(5)
            else:
                outcome = {"status": "failed", "reason": f"its process ended with code {process.exitcode}"}
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()
    if outcome["status"] == "failed":
        outcome["log"] = str(log)
    return {"case": case.function.__name__, **case.arguments, **outcome, "wall": time.perf_counter() - start}


_scratch = None


def scratch_folder():
    """A new folder on the build folder's disk. It is removed when the case ends, however it ends."""
    return Path(tempfile.mkdtemp(dir=_scratch))


def _child(case, sender, log, scratch):
    global _scratch
    _scratch = scratch
    os.setsid()
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    # Several peers share their memory only through a fork, and every Python version should be measured alike.
    multiprocessing.set_start_method("fork", force=True)
    try:
        outcome = {"status": "ok", **case.function(**case.arguments)}
    except Skipped as reason:
        outcome = {"status": "skipped", "reason": str(reason)}
    except Exception as error:
        traceback.print_exc()
        last_line = str(error).strip().rpartition("\n")[2]
        outcome = {"status": "failed", "reason": f"{type(error).__name__}: {last_line}"}
    sender.send(outcome)


def describe_machine():
    processor = platform.machine()
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next(line for line in lines if line.startswith("model name")).partition(":")[2].strip()
    versions = {}
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {
        "processor": processor,
        "cores": len(os.sched_getaffinity(0)),
        "memory": psutil.virtual_memory().total,
        "python": platform.python_version(),
        "versions": versions,
    }


def save(folder, suite, scale, results):
    record = {
        "command": " ".join(["python -m benchmarks", *sys.argv[1:]]),
        "scale": scale,
        "machine": describe_machine(),
        "results": results,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{suite}.json").write_text(json.dumps(record, indent=1) + "\n")
    return record


def load(folder, suite):
    return json.loads((folder / f"{suite}.json").read_text())
