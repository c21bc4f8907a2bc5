"""What the trainer and a worker say to each other."""

import traceback
from typing import Any, NamedTuple

from epochless import _codec as codec
from epochless._loader.schedule.cursor import ShardState
from epochless._system.signals import pass_on_interruption
from epochless._system.stopwatch import Timing
from epochless._transfer.payload import PayloadSpans

SUMMARY = "_epochless_summary_"  # an attribute of a sample's error: the sample and the cause, in one line


class BatchRequest(NamedTuple):
    """Make a batch of these indices, or with `indices` unset, a stream's next batch."""

    indices: Any
    seed: int | None
    epoch: int  # tells this pass from every other in the program
    tolerant: bool = False  # leave out the samples that raise
    skipped: tuple[int, ...] | None = None  # if set, leave out these places too, and announce each sample


class OpenStream(NamedTuple):
    """Start a pass over a stream, from where its shard stands."""

    base_seed: int
    seed: int | None
    shard: ShardState
    serial: int  # the same again if a pass is opened again before its end


class Task(NamedTuple):
    """A job, as it is sent to a worker."""

    id: int
    indices: Any
    seed: int | None
    epoch: int
    encoded: bool  # the indices went through the codec: pickle would send a tensor index's whole storage
    freed: list[int]  # slots that the trainer is done with; ~slot for one that must not be used again
    tolerant: bool = False
    skipped: tuple[int, ...] | None = None


class Loading(NamedTuple):
    """The worker is about to load the sample at this place of a task's batch. None after the last."""

    id: int
    place: int | None


class Cancel(NamedTuple):
    """Skip these tasks, unless they have been started."""

    ids: list[int]


class Update(NamedTuple):
    """An edit. It comes with the descriptor of the payload that holds the patch."""

    spans: PayloadSpans
    edited: list[str]  # for a warning
    base_seed: int


class NewSlot(NamedTuple):
    """Comes with the slot's descriptor. Below 0, it is the file of a shared tensor, which is never reused."""

    slot: int
    size: int


class DropSlot(NamedTuple):
    """The worker has no more use for a slot."""

    slot: int


# A batch on its way. First the pickle and the small buffers, end to end, or the slot that holds them. Then for
# the pickle and for each buffer its own slot, if it has one, and its size.
Packed = tuple[bytes | int, list[tuple[int | None, int]]]


class Failure(NamedTuple):
    """An exception in a worker."""

    cls: bytes  # encoded, since it may be a local class
    text: str
    summary: str | None

    @classmethod
    def of(cls, error: BaseException, worker_id: int) -> "Failure":
        trace = "".join(traceback.format_exception(error))
        trace += "".join(f"{note}\n" for note in vars(error).get("__notes__", ()) if note not in trace)  # Python 3.10
        return cls(
            codec.encode(type(error)),
            f"Caught {type(error).__name__} in DataLoader worker process {worker_id}.\nOriginal {trace}",
            vars(error).get(SUMMARY),
        )

    def rebuild(self) -> BaseException:
        """As torch does: the same type if it can be made from text, with the worker's traceback as that text."""
        error = self._from_text()
        if self.summary is not None:
            vars(error)[SUMMARY] = self.summary
        return error

    def _from_text(self) -> BaseException:
        try:
            cls = codec.decode(self.cls)
            text = _Verbatim(self.text) if cls is KeyError else self.text
            error: BaseException = cls(message=text) if getattr(cls, "message", None) else cls(text)
            return RuntimeError(text) if isinstance(error, StopIteration) else error
        except Exception as error:
            pass_on_interruption(error)
            return RuntimeError(self.text)


class _Verbatim(str):
    """KeyError shows the repr of its argument, which would put a traceback on one line."""

    def __repr__(self) -> str:
        return str(self)


class Done(NamedTuple):
    """The answer to a task."""

    id: int
    packed: Packed | None
    failure: Failure | None
    shard: ShardState | None  # where a stream stands now
    copy_only: bool = False  # a small batch that was only copied from the cache
    timing: Timing | None = None
    failed: tuple[tuple[int, Failure], ...] = ()  # the places that were left out
    basis: dict[str, int] | None = None  # the caches' stores that it was made from, with their counts of outdatings
    yielded: tuple[Any, ...] | None = None  # of a stream's first pass: `traps.Yielded`


class Ready(NamedTuple):
    """The worker has imported all that it needs."""


class UpdateRejected(NamedTuple):
    """An update could not be applied. The worker exits, to be started afresh."""


class Warned(NamedTuple):
    """A warning, to be given in the trainer's process."""

    message: str


# On the wire a message is a plain tuple that starts with its place here: looking up a class by name takes
# longer than all the rest of a task.
MESSAGES: tuple[Any, ...] = (
    Task,
    Done,
    OpenStream,
    Cancel,
    Update,
    NewSlot,
    DropSlot,
    Ready,
    UpdateRejected,
    Warned,
    Loading,
)
