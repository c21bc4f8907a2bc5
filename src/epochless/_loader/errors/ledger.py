"""Counting failed samples against `max_errors=`, and keeping them for `loader.errors`."""

import math
import traceback
from collections.abc import Hashable
from typing import Any, NamedTuple

from epochless._loader.config import LoaderConfig, length_of
from epochless._loader.errors import naming
from epochless._loader.ipc.messages import SUMMARY
from epochless._loader.schedule.sampler_chain import SamplerChain
from epochless._system.warnings import warn

_WARNINGS = 10  # samples that get one each


class SampleError(NamedTuple):
    """A sample that was left out."""

    index: Any
    error: BaseException


class Ledger:
    """One loader's failed samples. Entering a batch twice, as after an interruption, counts it once."""

    def __init__(self) -> None:
        self.errors: dict[Hashable, SampleError] = {}  # the latest of each sample
        self.warns = True
        self._pass: object = None
        self._counts: dict[int, int] = {}  # in that pass, by the batch's position
        self._total = 0

    def enter(
        self, config: LoaderConfig, this_pass: object, position: int, failed: list[SampleError]
    ) -> BaseException | None:
        """Returns the error to raise in place of the batch, if these are too many."""
        if this_pass is not self._pass:
            self._pass, self._counts, self._total = this_pass, {}, 0
        limit, before = _limit(config), self._total - self._counts.get(position, 0)
        self._counts[position], self._total = len(failed), before + len(failed)
        if self._total > limit:
            error = failed[max(0, int(limit) - before)].error
            if self.warns:
                naming.add_note(error, _used_up(config.max_errors, int(limit)))
            return error
        for index, error in failed:
            key = naming.key_of(index)
            is_new = key not in self.errors
            self.errors[key] = SampleError(naming.plain(index), _without_frames(error))
            if is_new and self.warns and len(self.errors) <= _WARNINGS:
                warn(_left_out(error, config.max_errors, is_last=len(self.errors) == _WARNINGS))
        return None


def summary(error: BaseException) -> str:
    """In one line, which names the sample."""
    return str(vars(error).get(SUMMARY) or str(error).partition("\n")[0])


def _without_frames(error: BaseException) -> BaseException:
    """They hold the batch and the loader."""
    if error.__traceback__ is not None:
        vars(error).setdefault("__notes__", []).append("".join(traceback.format_tb(error.__traceback__)).rstrip())
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)


def _limit(config: LoaderConfig) -> float:
    share = config.max_errors
    if isinstance(share, int):
        return share
    if share >= 1:
        return math.inf
    chain = SamplerChain(config.sampler, config.dataset)
    samples = chain.samples(config.batched) or length_of(config.dataset)
    if samples is None:
        raise TypeError(f"max_errors={share} is a share, but neither sampler nor dataset has a length. Give a count.")
    return math.floor(round(share * samples / (config.shard.world if config.shard else 1), 6))


def _left_out(error: BaseException, max_errors: float, is_last: bool) -> str:
    later = " Further samples get no warning." * is_last
    return f"{summary(error)}\nIt is left out (max_errors={max_errors}), and listed in loader.errors.{later}"


def _used_up(max_errors: float, limit: int) -> str:
    allows = "" if isinstance(max_errors, int) else f", which allows {limit} in an epoch,"
    return f"max_errors={max_errors}{allows} is used up. loader.errors lists the samples that failed before."
