"""Where the values of one read come from if no tier has them."""

import contextlib
import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from epochless._files.stamps import Files
from epochless._plan.reasons import Refusal
from epochless._store.shm.cache_store import Key
from epochless._system.posix import Buffer


class Plain(enum.Enum):
    """In place of a cached value: read this sample from the source itself, when its turn comes."""

    PLAIN = 1


PLAIN = Plain.PLAIN


@dataclass(slots=True)
class Loaded:
    """What one load has given."""

    value: Any
    data: bytes | None = None  # the entry's value, or None if it is refused
    refusal: Refusal | None = None
    files: Files = field(default_factory=Files)
    is_finished: bool = False  # `value` has been through the tail too
    asked_which_process: bool = False
    was_served: bool = False  # all that it decodes came from the cache, by file
    is_held_by_file: bool = False  # so that its refusal loses nothing


class Differs(Exception):
    """A check has ended in an error of the user's code, its cause, where the entry's load had none."""


class Origin:
    """A subclass gives `load`."""

    is_checked = is_a_dataset = False
    checks_batches = False  # a check loads all the rest of the read
    has_no_tail = False  # nothing runs behind the cache
    # Turns a value into its sample. If there is one, each sample is finished before the next is loaded.
    deliver: Callable[[Key, Any], Any] | None = None
    file_of: Callable[[Key], tuple[str, Any] | None] | None = None  # a folder's file, and what else decides its sample
    records_files = True

    def loading(self) -> contextlib.AbstractContextManager[None]:
        """Around a run of loads."""
        return contextlib.nullcontext()

    def prepare(self) -> None:
        """What a process does once, and that is no part of a check's cost."""

    def as_an_entry(self, key: Key, sample: Any) -> Any:
        """Of a sample that is as it was loaded, without the fixed steps."""
        return sample

    def load(self, key: Key, later: Sequence[Key]) -> Loaded:
        """The keys in `later` will be asked for next, so they may be loaded together with this one."""
        raise NotImplementedError

    def check(self, key: Key, later: Sequence[Key], entry: Buffer) -> Loaded | None:
        """None if the origin cannot be reached."""
        raise NotImplementedError

    def has_loaded(self, key: Key) -> bool:
        """Whether `check` has made this one too, along with another."""
        return False

    def difference(self, key: Key, entry: Buffer, fresh: bytes) -> str | None:
        """In words. None if the two stand for the same sample."""
        raise NotImplementedError

    def unfinished(self, key: Key, value: Any) -> None:
        """A value that was read before a later one's load raised, and so will never be delivered."""

    def how_to_shrink(self, row: Buffer) -> str:
        """A sentence on entries such as this one, for when they do not all fit."""
        return ""

    def refused(self, refusal: Refusal) -> None:
        """To tell the user."""
