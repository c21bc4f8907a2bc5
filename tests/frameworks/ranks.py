"""Runs each case of a module in fresh processes, one per rank, forked from a server that imported it once.

The frameworks take seconds to import and keep global state, so they stay out of pytest's own process.
A case is a function of a temporary folder, which all its ranks share.
"""

import contextlib
import faulthandler
import importlib
import importlib.util
import json
import multiprocessing
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

LIMIT = 100  # seconds, after which a rank prints its stacks and exits
OFFLINE = {
    **dict.fromkeys(("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "TRANSFORMERS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"), "1"),
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
}


def needs(*libraries):
    """Like `pytest.importorskip`, without the import."""
    missing = [name for name in libraries if importlib.util.find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def server_fixture(module):
    """A fixture `run(case, folder, *arguments, world=1)`, which fails with the output of the ranks."""

    @pytest.fixture(scope="module")
    def run(tmp_path_factory):
        environment = os.environ | OFFLINE | {"HF_HOME": str(tmp_path_factory.mktemp("hf"))}
        command = [sys.executable, __file__, module]
        with subprocess.Popen(command, stdin=-1, stdout=-1, text=True, env=environment) as server:

            def run(case, folder, *arguments, world=1):
                print(json.dumps([case, str(folder), arguments, world]), file=server.stdin, flush=True)
                codes = json.loads(server.stdout.readline())
                output = "\n".join(log.read_text()[-6000:] for log in sorted(folder.glob("rank*.log")))
                assert codes == [0] * world, output

            assert server.stdout.readline() == "ready\n"
            yield run

    return run


def same(found, expected):
    assert found == expected, f"\n   found {found}\nexpected {expected}"


def everyones(value):
    """The value of each rank."""
    from torch import distributed

    if not distributed.is_initialized():
        return [value]
    values = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values


def _rank(case, folder, arguments, rank, world):
    from torch import distributed

    from epochless import EpochlessWarning

    os.setpgid(0, 0)
    os.chdir(folder)
    log = os.open(f"rank{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    for stream in 1, 2:
        os.dup2(log, stream)
    faulthandler.register(signal.SIGALRM, chain=True)
    signal.alarm(LIMIT)
    warnings.simplefilter("error", EpochlessWarning)
    warnings.filterwarnings("ignore", "Looking for edits took")  # which depends on how busy the machine is
    if world > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        distributed.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=world)
    case(folder, *arguments)
    if distributed.is_initialized():
        distributed.barrier()  # and the exit ends the group: destroy_process_group() can hang in torch 2.6


def _serve(module):
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    sys.path.append(str(Path(__file__).parent.parent))
    cases, context = importlib.import_module(module), multiprocessing.get_context("fork")
    print("ready", file=answers, flush=True)
    for line in sys.stdin:
        name, folder, arguments, world = json.loads(line)
        common = getattr(cases, name), Path(folder), arguments
        ranks = [context.Process(target=_rank, args=(*common, rank, world)) for rank in range(world)]
        for process in ranks:
            process.start()
        while (alive := [rank for rank in ranks if rank.is_alive()]) and not any(rank.exitcode for rank in ranks):
            multiprocessing.connection.wait([rank.sentinel for rank in alive], timeout=1)
        for process in ranks if any(rank.exitcode for rank in ranks) else ():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()
        print(json.dumps([rank.exitcode for rank in ranks]), file=answers, flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
    os._exit(0)  # unloading the frameworks takes seconds
