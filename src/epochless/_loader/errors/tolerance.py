"""`max_errors=` between the executor and the delivery."""

from epochless._loader.config import LoaderConfig
from epochless._loader.errors import naming, stand_ins
from epochless._loader.errors.ledger import Ledger, SampleError
from epochless._loader.errors.suspects import Suspects
from epochless._loader.execution.executor import Executor, Job
from epochless._loader.schedule.dispatch import MapDispatcher
from epochless._loader.schedule.sampler_chain import SamplerChain
from epochless._system.warnings import warn

_STANDS_IN = (
    "Every sample of a batch has failed. So that the epoch keeps its number of steps, a batch of one other sample "
    "takes its place. That sample therefore comes twice."
)


class Tolerance:
    """What one loader knows of bad samples. It outlives iterators and workers."""

    def __init__(self) -> None:
        self.ledger, self.suspects = Ledger(), Suspects()
        self.keeps_step = True  # with the other ranks, if there are any
        self.is_counted = False  # by a framework that validates and steps schedulers only after len(loader) batches
        self._latest: object = None  # the indices of the latest batch that was made
        self._has_stood_in = False

    def settle(self, dispatcher: MapDispatcher, executor: Executor, job: Job) -> bool:
        """Count what a job has left out. False if it had no sample left, and another has been handed out for it."""
        config = dispatcher.config
        if job.stand_ins is None and (failed := [*job.failed, *self.suspects.errors_of(config, job)]):
            indices = config.samples_in(job.load.indices)
            errors = [SampleError(indices[place], error) for place, error in sorted(failed, key=lambda pair: pair[0])]
            if (error := self.ledger.enter(config, dispatcher.cursor.opening, job.position, errors)) is not None:
                job.error, job.ended, job.batch, job.pinned = error, False, None, None
        if not job.ended:
            self._latest = job.load.indices
        if not (job.ended and self.keeps_step and (self.is_counted or _has_other_ranks(config))):
            return True
        left = job.stand_ins or stand_ins.candidates(config, job.load.indices, dispatcher.later(job), self._latest)
        for indices in left:
            dispatcher.substitute(executor, job, indices, left)
            if self.ledger.warns and not self._has_stood_in:
                self._has_stood_in = True
                warn(_STANDS_IN)
            return False
        job.ended, job.error = (
            False,
            RuntimeError(
                f"Every sample of a batch has failed, and so have all that could stand in for it, up to "
                f"{naming.shown(job.load.indices)}. The epoch needs this step. loader.errors has the causes."
            ),
        )
        return True


def _has_other_ranks(config: LoaderConfig) -> bool:
    return config.world > 1 or SamplerChain(config.sampler, config.dataset).splitter() is not None
