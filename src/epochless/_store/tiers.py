"""The tiers behind memory, as one: a read tries the disk, then the server, and fills the disk on its way back."""

import contextlib
import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from epochless._store.backoff import WarnOnce
from epochless._store.disk import index, layout
from epochless._store.disk.tier import Disk
from epochless._store.remote import signing
from epochless._store.remote.address import Address
from epochless._store.remote.tier import Remote
from epochless._system.sizes import Size, parse_size


class Busy(enum.Enum):
    """Someone else holds the key's lease on the server and is loading it."""

    BUSY = 1


BUSY = Busy.BUSY

# Of a server's values, and the keys among them that were stored with a record of files: what to keep, in this order.
Vet = Callable[[dict[bytes, bytes], set[bytes]], dict[bytes, bytes]]


@dataclass(frozen=True)
class TierOptions:
    """`directory=`, `disk=` and `remote=`, validated. A pickle of it holds the URL and the signing key."""

    directory: str | None = None
    disk: int | None = None
    remote: Address | None = None
    signing_key: bytes | None = field(default=None, repr=False, compare=False)

    @classmethod
    def parse(cls, directory: layout.Directory | None, disk: Size | None, remote: str | None) -> "TierOptions | None":
        """Check what the user typed, without writing or connecting. None if no tier is asked for."""
        path = budget = address = key = None
        if directory is not None:
            path = resolved = layout.resolve(directory)
            layout.check(path)
            index.require_sqlite()
            if disk is not None:
                budget = parse_size(disk, "disk", lambda: layout.file_system(resolved)[0])
        elif disk is not None:
            raise ValueError(f"disk={disk!r} is the budget of a folder, and none is given. Add directory=.")
        if remote is not None:
            address = Address.parse(remote)
            key = signing.signing_key()
            if key is None and not signing.worker_is_starting():
                raise ValueError(signing.MISSING)
        return None if path is None and address is None else cls(path, budget, address, key)


class Tiers:
    """One source's entries on disk and on a server. Safe for threads and across forks.

    A tier's fault costs misses and a call of `warn_once(cause, message)`, made in the calling thread with
    no lock held. Only `forget` raises for one.
    """

    def __init__(self, options: TierOptions, identity: bytes, label: str, warn_once: WarnOnce) -> None:
        if len(identity) != 16:
            raise ValueError(f"An identity has 16 bytes, not {len(identity)}.")
        self.disk = self._remote = None
        if options.directory is not None:
            self.disk = Disk(options.directory, options.disk, identity, label, warn_once)
        if options.remote is not None:
            self._remote = Remote(options.remote, options.signing_key, identity, warn_once)

    def fetch(self, keys: Sequence[bytes], vet: Vet | None = None) -> list[bytes | Busy | None]:
        """For each key its value, BUSY (ask again later), or None, which must lead to `save` or `abandon`.
        `vet` chooses among the server's values before they reach the disk."""
        found = self.disk.get(keys) if self.disk and keys else {}
        if self._remote is None or not (missing := [key for key in dict.fromkeys(keys) if key not in found]):
            return [found.get(key) for key in keys]
        try:
            served, recorded, busy = self._remote.get(missing)
            served = vet(served, recorded) if vet and served else served
            if self.disk and served:
                self.disk.put(list(served.items()))
        except BaseException:  # An interrupt, or a warning turned into an error: nobody will load these.
            with contextlib.suppress(Exception):
                self._remote.release(missing)
            raise
        found.update(served)
        return [BUSY if key in busy else found.get(key) for key in keys]

    def ask_server(self, keys: Sequence[bytes]) -> dict[bytes, bytes | None]:
        """None where it says that it has no value, and nothing where it does not answer. This takes no lease."""
        return self._remote.peek(keys) if self._remote and keys else {}

    def save(self, items: Sequence[tuple[bytes, bytes]]) -> None:
        """Store in both tiers and end the keys' leases."""
        try:
            if self._remote and items:  # First, because other machines may be waiting.
                self._remote.put(items)
        finally:
            if self.disk and items:
                self.disk.put(items)

    def abandon(self, keys: Sequence[bytes]) -> None:
        """End leases without a value, so that the next to ask loads it."""
        if self._remote:
            self._remote.release(keys)

    def forget(self, keys: Sequence[bytes] | None) -> None:
        """Remove these keys, or all of the source's, from both tiers. Raises OSError if either may keep one.

        It does not reach other machines' disks, nor a value that someone is loading and saves afterwards.
        """
        if keys is not None and not keys:
            return
        try:
            if self._remote:  # First, or a concurrent read would copy the old value back to disk.
                self._remote.forget(keys)
        finally:
            if self.disk:
                self.disk.forget(keys)
