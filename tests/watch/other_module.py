"""A second module of the user's, whose helper reads globals of its own."""

import argparse

OFFSET = 0
options = argparse.Namespace(gain=0, learning_rate=0.1, shard=0)


def set_shard(worker_id):
    options.shard = 100


def helper():
    return OFFSET, options.gain
