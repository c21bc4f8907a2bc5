"""The storage options that `cached`, `memoize` and the containers share, validated."""

import os
from dataclasses import dataclass

import xxhash

from epochless._sizes import Size
from epochless._store.shm.budget import Budget
from epochless._store.shm.segment import Segment
from epochless._store.tiers import TierOptions

NAMED = "named"  # starts the label of each segment that has a `name=`

Directory = str | os.PathLike[str]


@dataclass(frozen=True)
class Storage:
    budget: Budget
    name: str | None
    tiers: TierOptions | None

    @classmethod
    def parse(
        cls, memory: Size | None, name: str | None, directory: Directory | None, disk: Size | None, remote: str | None
    ) -> "Storage":
        return cls(Budget.parse(memory), parse_name(name), TierOptions.parse(directory, disk, remote))

    @property
    def portable(self) -> bool:
        """Whether unrelated processes see the entries, so that the identity must mean the same to them."""
        return self.name is not None or self.tiers is not None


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
