"""What a server or a cluster holds of all sources, for `epochless ls` and `epochless clear`."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from epochless._store.remote import sweep
from epochless._store.remote.address import Address, Endpoint
from epochless._store.remote.client import Command, Refusal, Unreachable
from epochless._store.remote.router import Router
from epochless._store.remote.tier import FORMAT, RECORD_KEYS

_ANY_IDENTITY = "[0-9a-f]" * 32


@dataclass
class ServedSource:
    """What the nodes hold of one source."""

    identity: str  # in hex
    entries: int = 0
    bytes: int = 0
    nodes: set[Endpoint] = field(default_factory=set)


class Inventory:
    """It reads no value, and so needs no secret. Raises `ConnectionError` if any node fails."""

    def __init__(self, url: str) -> None:
        address = Address.parse(url)
        self.shown, self._router = address.shown, Router(address)

    def sources(self) -> list[ServedSource]:
        """Largest first."""
        found: dict[str, ServedSource] = {}
        with self._explained("listed"):
            for node, names in sweep.matching(self._router, _pattern(None)):
                commands: list[Command] = [["STRLEN", name] for name in names]
                for name, size in zip(names, self._router.ask({node: commands})[node], strict=True):
                    if isinstance(size, Refusal) and not size.is_passing:
                        raise Unreachable(f"{node}: {size.text}")
                    if isinstance(size, int) and size:
                        _, _, identity, kind, key = name.split(":", 4)
                        source = found.setdefault(identity, ServedSource(identity))
                        source.entries += kind == "v" and len(key) // 2 not in RECORD_KEYS
                        source.bytes += size
                        source.nodes.add(node)
        return sorted(found.values(), key=lambda source: (-source.bytes, source.identity))

    def clear(self, identity: str | None) -> None:
        with self._explained("cleared"):
            sweep.remove_matching(self._router, _pattern(identity))

    @contextlib.contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except Unreachable as error:
            raise ConnectionError(f"{self.shown} could not be {verb} ({error}).") from None


def _pattern(identity: str | None) -> str:
    return f"epochless:{FORMAT}:{identity or _ANY_IDENTITY}:[vf]:*"
