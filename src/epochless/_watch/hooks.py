"""The methods by which our own classes say how a scan treats them. They are looked up on the class."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, Protocol

from epochless._watch.readings import Scan

HANDLE = "_epochless_"  # the attribute in which a cached dataset keeps all that is not its source's


class Handle(Protocol):
    """An object that counts by a name, not by what it holds."""

    def _epochless_handle_(self) -> Hashable: ...


class MutableHandle(Handle, Protocol):
    """A handle to something that any process can write to."""

    def _epochless_contents_(self) -> Hashable:
        """A cheap value that changes whenever the contents do."""


class PortableHandle(Handle, Protocol):
    """A handle that may mean the same to another run."""

    def _epochless_digest_(self) -> bytes | None: ...


class CodeHandle(Handle, Protocol):
    """A handle that runs functions of the user's, whose variables are then watched."""

    def _epochless_functions_(self) -> Iterable[Callable[..., Any]]: ...


class Wrapper(Protocol):
    """An object of which only some attributes count."""

    def _epochless_parts_(self) -> Iterable[str]: ...


class Cache(Protocol):
    """Something that keeps results, and must learn of edits before it is read again."""

    def _epochless_advance_(self, scan: Scan) -> None:
        """Compare the source with the last scan, and stop serving what an edit has outdated."""

    def _epochless_after_fork_(self, scanned: bool) -> None:
        """In the child. `scanned` tells whether the parent brought this up to date for the fork."""
