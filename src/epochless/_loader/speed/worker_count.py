"""Which number of workers suits the times that were measured. No process is started here."""

import math
from dataclasses import dataclass

from epochless._loader.speed.account import Account

HARDLY = 0.05  # a share of waiting that is not worth acting on
_MOST_ASLEEP = 32  # workers, where they outnumber the cores
_RECEIVING = 100e-6  # seconds that the trainer spends on a batch from a worker
_HEADROOM = 1.25  # batches differ, and workers that only just keep up on average do not
_WORTH_A_CHANGE = 0.9  # of the time
_AS_GOOD = 1.03


def most_useful(account: Account, cores: int) -> int:
    """Workers beyond the cores help only as far as they sleep."""
    return max(cores, min(_MOST_ASLEEP, math.floor(cores / max(account.computing_share, 1e-3))))


@dataclass(frozen=True)
class Limits:
    """What the choice must keep to."""

    cores: int
    least: int
    most: int
    start_cost: float  # seconds that one more worker adds to each batch, if workers are started for every epoch
    slowdown: float = 1.0  # how much longer batches from workers have taken than was predicted


def slowdown_of(account: Account, workers: int, cores: int) -> float:
    """Waking a process costs far more on some machines, and two cores may be halves of one."""
    return max(1.0, account.seconds / account.batches / _predicted(account, workers, Limits(cores, 0, workers, 0.0)))


def choose(account: Account, workers: int, limits: Limits) -> int:
    """`account` was measured with `workers`. They get more only if the loop waited, and fewer only if that is faster
    or half of them are spare."""
    most = max(limits.least, min(limits.most, most_useful(account, limits.cores)))
    times = {count: _predicted(account, count, limits) for count in (*range(limits.least, most + 1), workers)}
    allowed = [count for count in times if count <= most]
    fastest = min(times[count] for count in allowed)
    best = min(count for count in allowed if times[count] <= fastest * _AS_GOOD)
    gains = times[best] < times[workers] * _WORTH_A_CHANGE
    if best > workers:
        return best if gains and account.wait_share >= HARDLY else workers
    if gains or workers > most:
        return best
    # A spare worker costs little. It is kept for the epoch that needs it, and the last one always.
    return max(2, best) if 2 * max(2, best) <= workers else workers


def _predicted(account: Account, count: int, limits: Limits) -> float:
    """Seconds from one batch to the next."""
    step = max(0.0, account.seconds - account.waited) / account.batches
    not_queued = min(1.0, (account.computing + account.asleep) / account.examined) if account.examined else 1.0
    making = account.making / account.batches * not_queued
    if not count:
        return step + making - account.transport / account.batches * not_queued
    computing = (making * account.computing_share + _RECEIVING) / limits.cores
    return limits.slowdown * max(step + _RECEIVING, computing, _HEADROOM * making / count) + count * limits.start_cost
