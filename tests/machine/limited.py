"""Runs a check in a forked process, whose limits, user and modules can be changed without harm to the tests' own."""

import contextlib
import multiprocessing
import os
import resource
import traceback
import warnings

import psutil
import torch

from epochless import EpochlessWarning

fork = multiprocessing.get_context("fork")


def in_a_child(check, *arguments):
    """Fails with the child's traceback. A pipe carries it, since a file might be over the child's limit."""

    def run():
        torch.set_num_threads(1)  # torch's threads do not survive a fork
        try:
            check(*arguments)
        except BaseException:
            theirs.send(traceback.format_exc())
        else:
            theirs.send(None)

    ours, theirs = fork.Pipe(duplex=False)
    with ours:
        with theirs:
            child = fork.Process(target=run)
            child.start()
        try:
            failure = ours.recv()
        finally:
            child.join(60)
            child.kill()
    assert failure is None, failure


def limit(kind, value):
    assert multiprocessing.parent_process() is not None, "only in a child"
    resource.setrlimit(kind, (value, resource.getrlimit(kind)[1]))


def leave_addresses(size):
    limit(resource.RLIMIT_AS, psutil.Process().memory_info().vms + size)


def become_a_user_without_processes():
    """root is exempt from ulimit -u. Anyone else stays who they are, with whatever else they are running."""
    if os.geteuid() == 0:
        os.setuid(3_000_000 + os.getpid())


@contextlib.contextmanager
def warnings_of_ours():
    """A list that has their texts once the block has ended."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += [str(warning.message) for warning in caught if warning.category is EpochlessWarning]
