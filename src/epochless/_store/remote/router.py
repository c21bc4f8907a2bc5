"""Brings each command to the server that has its name: the one in the URL, or a node of its cluster.

    requests -> by the slot map, one pipeline for each node, all at once -> MOVED or ASK: those again, elsewhere

The URL is taken for a single server until it answers as only a cluster does, so a single server is never asked
about clusters. The client library's own cluster class is not used: it waits for nodes in turn and without a deadline,
fails a pipeline for one dead node, and has locks that a fork can leave held. There is no lock here.
"""

import contextlib
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from epochless._store.backoff import Backoff
from epochless._store.remote.address import Address, Endpoint, library
from epochless._store.remote.client import Announced, Client, Command, Refusal, Unreachable
from epochless._store.remote.roster import Roster
from epochless._store.remote.topology import SlotMap

_HOPS = 4  # a redirection is one hop, and a slot that moves meanwhile adds two
_OF_A_CLUSTER = ("MOVED", "ASK", "TRYAGAIN", "CROSSSLOT", "CLUSTERDOWN")


class Request(NamedTuple):
    """A command, and a name that decides its node."""

    name: str
    command: Command
    keys: Sequence[bytes] = ()  # for the sender to match the reply with


class Lost(Refusal):
    """Stands for the reply to a command that no server could take."""


Answer = tuple[Request, Any]
Plan = Callable[[bool], list[Request]]  # the requests for a single server, or with True for a cluster


@dataclass
class _Node:
    """One server, and how it has fared."""

    client: Client
    backoff: Backoff = field(default_factory=Backoff)
    lost: Lost | None = None  # its latest round trip, if that failed


class _Manner(NamedTuple):
    """How a call treats nodes that fail."""

    skips_paused: bool
    pauses: bool


_USUAL, _ASIDE, _INSISTENT = _Manner(True, True), _Manner(True, False), _Manner(False, True)


class Router:
    """Each node fails and pauses on its own. Safe for threads and across forks."""

    def __init__(self, address: Address) -> None:
        self._address, self.entrance = address, address.endpoint
        self._slot_of: Callable[[bytes], int] = library().crc.key_slot
        self._roster = Roster(address)
        self._nodes: dict[Endpoint, _Node] = {}
        self.map: SlotMap | None = None
        self._is_stale = False
        self._between_maps = Backoff()

    @property
    def is_cluster(self) -> bool:
        return self.map is not None

    def is_paused(self, name: str) -> bool:
        endpoint = self._owner(name)
        return endpoint is not None and self._node(endpoint).backoff.active

    def send(self, plan: Plan, announced: Announced | None = None) -> list[Answer]:
        """Each request with its reply, which may be a `Refusal`."""
        if self._is_stale and not self._between_maps.active:
            self._learn_map(_USUAL)
        return self._send(plan, announced, _USUAL)

    def send_aside(self, plan: Plan) -> None:
        """For a background thread. It pauses no node, since a busy interpreter may be why it missed a deadline."""
        self._deliver(plan(self.is_cluster), None, _ASIDE)

    def insist(self, plan: Plan) -> list[Answer]:
        """Like `send`, but paused nodes are tried too, and so is a replica that has replaced a dead one."""
        answers = self._send(plan, None, _INSISTENT)
        if self.is_cluster and any(isinstance(reply, Lost) for _, reply in answers):
            before = [self._owner(request.name) for request, _ in answers]
            self._learn_map(_USUAL)
            if before != [self._owner(request.name) for request, _ in answers]:
                return self._send(plan, None, _INSISTENT)
        return answers

    def ask(self, commands: dict[Endpoint, list[Command]]) -> dict[Endpoint, list[Any]]:
        """The replies of these very nodes, paused or not."""
        return self._exchange(commands, None, _INSISTENT)

    def update_map(self) -> None:
        if (lost := self._learn_map(_INSISTENT)) is not None:
            raise Unreachable(f"{lost.server}: {lost.text}")

    def _send(self, plan: Plan, announced: Announced | None, manner: _Manner) -> list[Answer]:
        was_cluster = self.is_cluster
        answers = self._deliver(plan(was_cluster), announced, manner)
        refusals = [] if was_cluster else [reply for _, reply in answers if isinstance(reply, Refusal)]
        if any(each.code in _OF_A_CLUSTER for each in refusals):
            if (lost := self._learn_map(manner)) is not None:
                return [(request, lost) for request, _ in answers]
        elif refusals and isinstance(refusals[0], Lost) and self._roster.read():
            self._learn_map(_USUAL)
        if refusals and self.is_cluster:
            return self._deliver(plan(True), announced, manner)
        return answers

    def _deliver(self, requests: list[Request], announced: Announced | None, manner: _Manner) -> list[Answer]:
        replies: list[Any] = [None] * len(requests)
        routes = {at: (self._owner(request.name), False) for at, request in enumerate(requests)}
        for _ in range(_HOPS):
            pipelines: dict[Endpoint, list[Command]] = {}
            places = {}
            for at, (endpoint, is_invited) in routes.items():
                if endpoint is None:
                    replies[at] = Lost("the cluster has slots that no node serves", self.entrance)
                    self._is_stale = True
                    continue
                pipeline = pipelines.setdefault(endpoint, [])
                pipeline += [["ASKING"], requests[at].command] if is_invited else [requests[at].command]
                places[at] = endpoint, len(pipeline) - 1
            received, routes = self._exchange(pipelines, announced, manner), {}
            for at, (endpoint, place) in places.items():
                reply = replies[at] = received[endpoint][place]
                if isinstance(reply, Refusal) and self.map is not None:
                    self._is_stale |= reply.code in ("MOVED", "CLUSTERDOWN") or isinstance(reply, Lost)
                    if reply.target is not None:
                        routes[at] = reply.target, reply.code == "ASK"  # which holds for this one command
                    if reply.code == "MOVED":
                        self.map.owners[self._slot_of(requests[at].name.encode())] = reply.target
                    elif reply.code == "CLUSTERDOWN":
                        replies[at] = Lost(reply.text, reply.server)
            if not routes:
                break
        return list(zip(requests, replies, strict=True))

    def _exchange(
        self, commands: dict[Endpoint, list[Command]], announced: Announced | None, manner: _Manner
    ) -> dict[Endpoint, list[Any]]:
        started, trips = time.monotonic(), {}
        replies: dict[Endpoint, list[Any]] = {}
        for endpoint, pipeline in commands.items():
            node = self._node(endpoint)
            if manner.skips_paused and (lost := node.lost) and node.backoff.active:
                replies[endpoint] = [lost] * len(pipeline)
            else:
                trips[endpoint] = node.client.start(pipeline, announced)
        for endpoint, trip in trips.items():
            node = self._node(endpoint)
            try:
                replies[endpoint] = node.client.finish(trip)
                node.lost = None
                node.backoff.succeeded()
            except Unreachable as error:
                replies[endpoint] = [lost := Lost(str(error), endpoint)] * len(trip.commands)
                if manner.pauses:
                    self._pause(lost, started)
        return replies

    def _pause(self, lost: Lost, started: float) -> None:
        node = self._node(lost.server)
        node.lost = lost
        node.backoff.failed(started)

    def _learn_map(self, manner: _Manner) -> Lost | None:
        """Ask one node, and then all the others at once, so that any number of dead ones costs two waits."""
        started = time.monotonic()
        known = self._roster.read() if self.map is None else self.map.nodes.values()
        first, *others = self._best_first([self.entrance, *known])
        lost = None
        for endpoints in [first], others:
            answers = self._exchange({each: [["CLUSTER", "SLOTS"]] for each in endpoints}, None, manner)
            for endpoint, (reply,) in answers.items():
                if (found := _slot_map(reply, endpoint)) is not None:
                    self.map, self._is_stale = found, False
                    self._between_maps.failed(started)  # A dead node keeps the map stale, and this spaces the asking.
                    self._roster.write(found.nodes.values())
                    return None
                if not isinstance(reply, Lost):
                    why = reply.text if isinstance(reply, Refusal) else "its answer has an unknown form"
                    reply = Lost(f"it is a cluster, but CLUSTER SLOTS fails: {why}", endpoint)
                    self._pause(reply, started)
                lost = lost or reply
        self._between_maps.failed(started)
        return lost

    def _best_first(self, endpoints: Iterable[Endpoint]) -> list[Endpoint]:
        """Those that have answered, then those not tried yet, then those that failed."""

        def rank(endpoint: Endpoint) -> int:
            return 1 if (node := self._nodes.get(endpoint)) is None else 2 if node.lost else 0

        return sorted(dict.fromkeys(endpoints), key=rank)

    def _owner(self, name: str) -> Endpoint | None:
        return self.entrance if self.map is None else self.map.owners[self._slot_of(name.encode())]

    def _node(self, endpoint: Endpoint) -> _Node:
        return self._nodes.get(endpoint) or self._nodes.setdefault(endpoint, _Node(Client(self._address, endpoint)))


def _slot_map(reply: Any, asked: Endpoint) -> SlotMap | None:
    with contextlib.suppress(AttributeError, IndexError, TypeError, ValueError):
        return SlotMap.parse(reply, asked)
    return None
