"""All that the loader knows of a cached dataset."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from epochless._codec.batch.gather import Allocate
from epochless._watch.paths import Excluded


class Access(Protocol):
    """What a cached dataset's `_epochless_access_()` returns."""

    source: Any
    threads: int
    ignore: Excluded
    looks_ahead: bool  # it has a use for `load_ahead`

    def saves_nothing(self) -> bool:
        """Whether it has dropped to the plain level."""

    def saves_only_decoding(self) -> bool:
        """Whether all of the dataset's code runs on every read, at the level *calls*."""

    def sees_the_batch(self) -> bool:
        """Whether the user's code is handed several samples at once."""

    def batch(self, indices: Sequence[Any], collate: Callable[[Any], Any], allocate: Allocate) -> tuple[Any, bool]:
        """For when `collate` is torch's default: gathers the batch directly if it can. Also tells whether it did so
        from memory, in which case none of the user's code has run."""

    def load_ahead(self, indices: Sequence[Any], later: Callable[[], list[Any]]) -> None:
        """A worker's way to say what it will read after `indices`."""

    def around(self, dataset: Any, indices: Iterable[Any]) -> list[Any]:
        """The samples of a dataset that holds this cache, with the fast forms in its own code too."""

    def fill(self, indices: Sequence[int]) -> bool:
        """Load these into the cache. False once it takes no more."""


def access_to(dataset: Any) -> Access | None:
    """By its real class: a user's wrapper that forwards attributes must not be bypassed."""
    method = getattr(type(dataset), "_epochless_access_", None)
    return None if method is None else method(dataset)
