"""Finding and removing names on every node. Unlike a read, this raises `Unreachable` unless it is complete.

A cluster may be moving slots meanwhile, and a name that goes from a node not yet scanned to one already scanned is
missed. So the nodes are asked what they hold before and after, and are scanned again until each slot has stayed put.
"""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any

from epochless._store.remote.address import Endpoint
from epochless._store.remote.client import Command, Refusal, Unreachable
from epochless._store.remote.router import Request, Router
from epochless._store.remote.topology import SLOTS, Member, members

_STEP = 10_000  # names that a node looks at for one SCAN
_MOST_SWEEPS = 8
_NAPS = (0.01, 0.1, 0.5, 2.0)  # seconds for nodes to agree on whose a slot is

Holders = dict[Endpoint, Member]  # the nodes that may hold names, each in its own words


def remove(router: Router, names: Sequence[str]) -> None:
    def plan(is_cluster: bool) -> list[Request]:
        groups = [[name] for name in names] if is_cluster else [names]
        return [Request(some[0], ["UNLINK", *some]) for some in groups]

    for nap in _NAPS if names else ():
        refusals = [reply for _, reply in router.insist(plan) if isinstance(reply, Refusal)]
        if not refusals:
            return
        if (lasting := next((each for each in refusals if not each.is_passing), None)) or nap == _NAPS[-1]:
            raise _failure(router, lasting or refusals[0])
        time.sleep(nap)


def remove_matching(router: Router, pattern: str) -> None:
    if not _is_cluster(router, pattern):
        return _sweep(router, [router.entrance], pattern)
    history, unsure = [_holders(router)], set(range(SLOTS))
    for _ in range(_MOST_SWEEPS):
        _sweep(router, list(history[-1]), pattern)
        history.append(_holders(router))
        unsure &= _unsettled(history)
        # A second sweep is for a slot that went away and came back, which shows only in the nodes' epochs.
        if not unsure and (history[0] == history[1] or len(history) > 2):
            return None
    raise Unreachable("the cluster keeps moving the same slots between its nodes")


def matching(router: Router, pattern: str) -> Iterator[tuple[Endpoint, list[str]]]:
    """Names with their node, some at a time. One that is being moved may come twice or not at all."""
    return _scan(router, list(_holders(router)) if _is_cluster(router, pattern) else [router.entrance], pattern)


def _sweep(router: Router, nodes: list[Endpoint], pattern: str) -> None:
    for _, names in _scan(router, nodes, pattern):
        remove(router, names)


def _scan(router: Router, nodes: list[Endpoint], pattern: str) -> Iterator[tuple[Endpoint, list[str]]]:
    cursors = dict.fromkeys(nodes, b"0")
    while cursors:
        replies = _ask(router, {node: ["SCAN", at, "MATCH", pattern, "COUNT", _STEP] for node, at in cursors.items()})
        cursors = {node: at for node, (at, _) in replies.items() if at != b"0"}
        for node, (_, names) in replies.items():
            yield node, [name.decode() for name in names if name.isascii()]


def _is_cluster(router: Router, pattern: str) -> bool:
    """A node answers SCAN as a single server does, but not a command with names of two slots."""
    probe = Request(pattern, ["MGET", pattern + "0", pattern + "1"])
    for _, reply in router.insist(lambda is_cluster: [] if is_cluster else [probe]):
        if isinstance(reply, Refusal):
            raise _failure(router, reply)
    return router.is_cluster


def _holders(router: Router) -> Holders:
    """Those with slots, and those that are being given their first, which no slot map lists."""
    router.update_map()
    assert router.map is not None
    addresses, holders = dict(router.map.nodes), Holders()
    waiting = {owner for owner in router.map.owners if owner is not None}
    while waiting:
        replies = _ask(router, dict.fromkeys(waiting, ("CLUSTER", "NODES")))
        found = set()
        for node, reply in replies.items():
            myself, others = _view(reply, node)
            holders[node], partners = myself, {partner for _, partner in myself.open_slots}
            for other in others:
                if other.slots or other.id in partners:
                    by_name = node.host == myself.hostname and other.hostname  # as its certificate may demand
                    endpoint = other.endpoint._replace(host=by_name or other.endpoint.host)
                    found.add(addresses.setdefault(other.id, endpoint))
        waiting = found - holders.keys()
    return holders


def _view(reply: Any, node: Endpoint) -> tuple[Member, list[Member]]:
    with contextlib.suppress(AttributeError, ValueError):
        listed = list(members(reply, node))
        (myself,) = (member for member in listed if member.is_myself)
        return myself, [member for member in listed if member is not myself]
    raise Unreachable(f"{node}: its answer to CLUSTER NODES has an unknown form")


def _unsettled(history: list[Holders]) -> set[int]:
    """The slots of which the latest sweep may have missed a name. In a slot that stays open between the same two
    nodes a name moves once at most, so it cannot escape two sweeps."""
    before, after = history[-2:]
    open_slots = {slot for member in after.values() for slot, _ in member.open_slots}
    earlier = _changed(history[-3], before) if len(history) > 2 else open_slots
    return _changed(before, after) | (open_slots & earlier)


def _changed(before: Holders, after: Holders) -> set[int]:
    changed: set[int] = set()
    for node in before.keys() | after.keys():
        old, new = (each[node].slots if node in each else frozenset() for each in (before, after))
        was_open, is_open = (each[node].open_slots if node in each else frozenset() for each in (before, after))
        changed |= (old ^ new) | {slot for slot, _ in was_open ^ is_open}
    return changed


def _ask(router: Router, commands: dict[Endpoint, Command]) -> dict[Endpoint, Any]:
    replies = {node: reply for node, (reply,) in router.ask({n: [each] for n, each in commands.items()}).items()}
    for reply in replies.values():
        if isinstance(reply, Refusal):
            raise _failure(router, reply)
    return replies


def _failure(router: Router, refusal: Refusal) -> Unreachable:
    return Unreachable(f"node {refusal.server}: {refusal.text}" if router.is_cluster else refusal.text)
