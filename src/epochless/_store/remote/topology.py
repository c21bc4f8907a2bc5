"""What a cluster says of itself: which node serves each slot, and which slots are on their way to another.

Each name falls in one of 16,384 slots, and each slot belongs to one primary. Nothing here does I/O.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from epochless._store.remote.address import Endpoint

SLOTS = 16_384


@dataclass(frozen=True)
class SlotMap:
    """Where to send the commands for each slot. It may be out of date, which the nodes' redirections put right."""

    owners: list[Endpoint | None]
    nodes: dict[str, Endpoint]  # by id, with the replicas

    @classmethod
    def parse(cls, reply: Any, asked: Endpoint) -> "SlotMap":
        """From the reply to CLUSTER SLOTS: for each range its ends, its primary and its replicas."""
        owners: list[Endpoint | None] = [None] * SLOTS
        nodes = {}
        for first, last, *servers in reply:
            endpoints = [Endpoint(_host(server, asked), int(server[1])) for server in servers]
            for server, endpoint in zip(servers, endpoints, strict=True):
                nodes[server[2].decode() if len(server) > 2 else str(endpoint)] = endpoint
            if not 0 <= first <= last < SLOTS:
                raise ValueError(f"There are no slots {first} to {last}.")
            owners[first : last + 1] = endpoints[:1] * (last + 1 - first)
        return cls(owners, nodes)


def _host(server: list[Any], asked: Endpoint) -> str:
    """A node that announces no host is where the one that was asked is. `?` is for a host name that it lacks."""
    host = bytes(server[0] or b"").decode()
    if host == "?":
        more = server[3] if len(server) > 3 else []
        host = dict(zip(more[::2], more[1::2], strict=True)).get(b"ip", b"").decode()
    return host or asked.host


@dataclass(frozen=True)
class Member:
    """One line of CLUSTER NODES. Only a node's line about itself is sure to be current, and has its open slots."""

    id: str
    endpoint: Endpoint
    hostname: str
    is_myself: bool
    epoch: int  # rises when a node takes over slots
    slots: frozenset[int]
    open_slots: frozenset[tuple[int, str]]  # those that it is giving or taking, each with the other node's id


def members(reply: bytes, asked: Endpoint) -> Iterator[Member]:
    for line in reply.decode().splitlines():
        node, where, flags, _, _, _, epoch, _, *ranges = line.split()
        place, _, names = where.partition(",")
        host, _, port = place.partition("@")[0].rpartition(":")
        slots: set[int] = set()
        open_slots = set()
        for text in ranges:  # 7, 0-5460, [93->-id] or [93-<-id]
            parts = text.strip("[]").split("-")
            if text.startswith("["):
                open_slots.add((int(parts[0]), parts[-1]))
            else:
                slots.update(range(int(parts[0]), int(parts[-1]) + 1))
        endpoint, is_myself = Endpoint(host or asked.host, int(port)), "myself" in flags.split(",")
        owned = frozenset(slots if "master" in flags.split(",") else ())
        yield Member(node, endpoint, names.partition(",")[0], is_myself, int(epoch), owned, frozenset(open_slots))
