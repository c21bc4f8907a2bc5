"""The options of `cached`, `memoize` and the containers, validated."""

import os
from dataclasses import dataclass
from typing import Any

import xxhash

from epochless._plan.plan import Choices, Plan, make_plan
from epochless._store.remote.address import Address
from epochless._store.shm.budget import Budget
from epochless._store.shm.segment import Segment
from epochless._store.tiers import TierOptions
from epochless._system.sizes import Size
from epochless._watch.paths import Excluded

NAMED = "named"  # starts the label of each segment that has a `name=`

Directory = str | os.PathLike[str]


@dataclass(frozen=True)
class Storage:
    """Where entries are kept."""

    budget: Budget
    name: str | None
    tiers: TierOptions | None
    watches_files: bool = True

    @classmethod
    def parse(
        cls,
        memory: Size | None,
        name: str | None,
        directory: Directory | None,
        disk: Size | None,
        remote: str | None,
        watch_files: bool,
    ) -> "Storage":
        if watch_files not in (True, False):
            raise ValueError(f"watch_files={watch_files!r} must be True or False.")
        return cls(
            Budget.parse(memory), parse_name(name), TierOptions.parse(directory, disk, remote), bool(watch_files)
        )

    @property
    def portable(self) -> bool:
        """Whether unrelated processes see the entries, so that the identity must mean the same to them."""
        return self.name is not None or self.tiers is not None

    @property
    def keeps_files(self) -> bool:
        """Whether a folder dataset's entries go by their files' contents. Other machines would have to read them."""
        return self.tiers is not None and self.tiers.remote is None

    def __reduce__(self) -> tuple[Any, ...]:
        tiers, plain = self.tiers, None
        if tiers is not None:
            remote = tiers.remote and (tiers.remote.shown, tiers.remote.url)
            plain = {
                "directory": tiers.directory,
                "disk": tiers.disk,
                "remote": remote,
                "signing_key": tiers.signing_key,
            }
        return restore_storage, (self.budget.limit, self.name, plain, self.watches_files)


def restore_storage(
    memory: int | None, name: str | None, tiers: dict[str, Any] | None, watches: bool = True
) -> Storage:
    """What a pickle calls."""
    if tiers is None:
        return Storage(Budget(memory), name, None, watches)
    remote = tiers["remote"] and Address(*tiers["remote"])
    options = TierOptions(tiers["directory"], tiers["disk"], remote, tiers["signing_key"])
    return Storage(Budget(memory), name, options, watches)


@dataclass(frozen=True)
class Options:
    """What `cached` was given, but for the source and `after`."""

    storage: Storage
    ignore: Excluded
    version: Any
    encoded: bool
    with_index: bool
    allow_random: bool
    threads: int = 0

    def plan(self, source: Any, earlier: Choices, has_entries: bool = False) -> Plan:
        return make_plan(source, earlier, has_entries, self.encoded, self.allow_random)

    def __reduce__(self) -> tuple[Any, ...]:
        flags = self.encoded, self.with_index, self.allow_random, self.threads
        return restore_options, (self.storage, sorted(self.ignore.names), self.version, *flags)


def restore_options(storage: Storage, ignore: list[tuple[str, ...]], version: Any, *flags: Any) -> Options:
    """What a pickle calls."""
    return Options(storage, Excluded(frozenset(ignore)), version, *flags)


def parse_threads(threads: Any) -> int:
    """Text is taken too, as it comes from the environment."""
    text = str(threads if threads is not None else 0).strip().removesuffix(".0")
    if not text.isdecimal():
        raise ValueError(
            f"threads={threads!r} is not a number of threads. Give one, such as threads=32, or 0 for none."
        )
    return int(text)


def parse_name(name: "str | os.PathLike[str] | None") -> str | None:
    text = os.fspath(name) if isinstance(name, os.PathLike) else name
    if text is not None and not (isinstance(text, str) and text.strip()):
        raise ValueError(f'name={name!r} is not a name. Give some text, such as name="imagenet-train".')
    return text


def open_segment(kind: str, name: str | None, identity: bytes = b"") -> Segment:
    """A new segment, or the one that this user's processes share under that name and identity."""
    if name is None:
        return Segment.create()
    segment = Segment.share(NAMED + xxhash.xxh3_128_hexdigest(identity + ascii((kind, name)).encode()))
    segment.title = f"{kind}\t{name}"
    return segment
