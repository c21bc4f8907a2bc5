"""Becoming the program. As a process of Python's own, it has the usual `__main__`, signals and exit status."""

import json
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from epochless._cache.options import Storage, parse_threads

SETTINGS = "EPOCHLESS_RUN"  # a variable of the environment, with the options of `cached`


def launch(command: Sequence[str], memory: str | None, directory: str | None, threads: str | None) -> NoReturn:
    """`command` is what would follow `python`."""
    options: dict[str, Any] = {
        "memory": memory,
        "directory": directory and os.path.abspath(os.path.expanduser(directory)),
    }
    Storage.parse(memory, None, options["directory"], None, None, True)
    options["threads"] = parse_threads(threads)
    paths = os.path.join(os.path.dirname(__file__), "boot"), os.environ.get("PYTHONPATH")
    added = {SETTINGS: json.dumps(options), "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    for number in signal.SIGPIPE, signal.SIGXFSZ:  # which this Python ignores, and the next would inherit so
        signal.signal(number, signal.SIG_DFL)
    os.execve(sys.executable, [sys.executable, *command], os.environ | added)
