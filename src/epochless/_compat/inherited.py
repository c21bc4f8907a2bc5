"""Reading the entries that format 1 stored under an identity which said less than today's does.

That identity left out the variables that loading reads, so nothing tells which values its entries were made with.
The first run that finds such entries loads a few again. If they are equal it says so, and records its own values
beside the entries, which from then on serve only runs with those values. New entries are never written there.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from epochless import _codec as codec
from epochless._store.backoff import WarnOnce
from epochless._store.tiers import TierOptions, Tiers
from epochless._system.signals import ignoring_failure
from epochless._watch.digest import digest

_CLAIM = b"variables"  # the key of that record; a sample's key has 8 or 16 bytes
_CHECKED = 4  # entries that are loaded again
_PROBED = 32
_MOST_TRIES = 8  # reads that find nothing, after which a process takes it that there are no such entries


class EarlierEntries(NamedTuple):
    """Where they are, and what they must be shown to fit."""

    identity: bytes
    claim: bytes = b""  # a digest of the variables, or nothing if none is read
    names: tuple[str, ...] = ()
    checks: bool = True  # whether loading an entry again gives the same value
    mask: int = 0  # turns a key of today into the earlier one

    @classmethod
    def of(cls, identity: bytes, read: list[tuple[str, bytes]]) -> "EarlierEntries":
        names = tuple(name.partition(" in ")[0] for name, _ in read[:3])
        return cls(identity, digest(read) if read else b"", names)


class Inheritance:
    """One process's access to them."""

    def __init__(self, earlier: EarlierEntries, options: TierOptions, label: str, warn_once: WarnOnce) -> None:
        self.earlier, self._label, self._warn_once = earlier, label, warn_once
        self._tiers = Tiers(options, earlier.identity, label, warn_once)
        self._fits = not earlier.claim
        self._to_check = _CHECKED if earlier.checks else 0
        self._tries_left: float = _MOST_TRIES

    def fetch(self, keys: Sequence[bytes], load: Callable[[list[bytes]], Iterable[Any]]) -> dict[bytes, bytes]:
        """The values found. `load` gives the source's values of some of the keys."""
        if self._tries_left <= 0 or not keys:
            return {}
        asked = [*map(self._earlier_key, keys), *[_CLAIM] * (not self._fits)]
        values = self._tiers.fetch(asked)
        self._tiers.abandon(asked)
        found = {key: value for key, value in zip(keys, values, strict=False) if isinstance(value, bytes)}
        claim = values[-1] if not self._fits and isinstance(values[-1], bytes) else None
        fits = self._fits or (claim == self.earlier.claim if claim is not None else self._check(found, load))
        self._fits |= fits and claim is not None
        if found or claim is not None:
            self._tries_left = float("inf") if fits else 0
        self._tries_left -= 1
        return found if fits else {}

    def forget(self, keys: Sequence[bytes] | None) -> None:
        self._tiers.forget(None if keys is None else list(map(self._earlier_key, keys)))

    def _earlier_key(self, key: bytes) -> bytes:
        return masked(key, self.earlier.mask)

    def _check(self, found: dict[bytes, bytes], load: Callable[[list[bytes]], Iterable[Any]]) -> bool:
        """Whether these may be served. Until enough have been checked, all of them are."""
        some = list(found)[:: max(1, len(found) // _CHECKED)][: self._to_check]
        loaded = zip(some, load(some) if some else (), strict=True)
        if not found or not all([_equal(found[key], value) for key, value in loaded]):  # noqa: C419
            return False
        self._to_check -= len(some)
        if not self._to_check:
            self._fits = True
            self._tiers.save([(_CLAIM, self.earlier.claim)])
            why = f", since {_CHECKED} that were loaded again are equal" if self.earlier.checks else ""
            self._warn_once(
                "inherited",
                f"An earlier epochless stored entries of {self._label} without recording "
                f"{', '.join(self.earlier.names)}. They are used{why}. If any of that has changed since they were "
                "stored, change version=.",
            )
        return True


def holds_entries(options: TierOptions, identity: bytes, length: int) -> bool:
    """Whether any of a spread of a dataset's indices is stored under that identity."""
    tiers = Tiers(options, identity, "", lambda cause, message: None)
    indices = {*range(min(length, _PROBED)), *range(0, length, max(1, length // _PROBED))}
    for keys in ([index.to_bytes(8, "little") for index in some] for some in ([0], sorted(indices))):
        values = tiers.fetch(keys)
        tiers.abandon(keys)
        if any(isinstance(value, bytes) for value in values):
            return True
    return False


def masked(key: bytes, mask: int) -> bytes:
    return (int.from_bytes(key, "little") ^ mask).to_bytes(len(key), "little") if mask else key


def _equal(stored: bytes, value: Any) -> bool:
    with ignoring_failure():
        return codec.encode(codec.decode(stored)) == codec.encode(codec.decode(codec.encode(value)))
    return False
