"""The server tier: signed values, and leases that let one machine load a key while the others wait.

    get   ->  lease the keys that have no value; read the values     (one round trip to each node)
              ... the caller loads, and a thread renews the leases ...
    put   ->  write the values; end the leases                       (one round trip to each node)

Leases only save work. Losing one means that a sample is loaded twice, never that it is wrong.
"""

import contextlib
import functools
import hashlib
import hmac
import secrets
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any

from epochless._store.backoff import WarnOnce
from epochless._store.remote import signing, sweep
from epochless._store.remote.address import Address
from epochless._store.remote.client import Command, Refusal, Unreachable
from epochless._store.remote.router import Answer, Lost, Request, Router
from epochless._system.sizes import format_size

FORMAT = 1
LARGEST_VALUE = 500_000_000  # Servers refuse strings over 512 MiB unless told otherwise.
LEASE_SECONDS = 4.0
RECORD_KEYS = (9, 17)  # the lengths of the keys of records, which are an entry's key and a letter
_RENEWALS_PER_LEASE = 4
_SIGNATURE = 32
_FORGOTTEN_AT_ONCE = 10_000

_MINE, _THEIRS = -1, -2
# KEYS holds a value's name and its lease's name for each key. The answer is a size, _MINE or _THEIRS.
_CLAIM = """
local states = {}
for i = 1, #KEYS, 2 do
  local state = redis.pcall('STRLEN', KEYS[i])
  if type(state) ~= 'number' or state == 0 then
    local holder = redis.call('GET', KEYS[i + 1])
    if holder and holder ~= ARGV[1] then
      state = -2
    else
      redis.call('SET', KEYS[i + 1], ARGV[1], 'PX', ARGV[2])
      state = -1
    end
  end
  states[#states + 1] = state
end
return states
"""
# Sets the time left on the leases that are still ours. Zero ends them.
_EXPIRE = """
for _, lease in ipairs(KEYS) do
  if redis.call('GET', lease) == ARGV[1] then redis.call('PEXPIRE', lease, ARGV[2]) end
end
"""


class Remote:
    """One source's entries on a server or a cluster. Only `forget` raises for a fault of the server."""

    def __init__(self, address: Address, key: bytes | None, identity: bytes, warn_once: WarnOnce) -> None:
        self._shown = address.shown
        self._router = Router(address)
        self._key = key
        self._identity = identity
        self._prefix = f"epochless:{FORMAT}:{identity.hex()}:"
        self._warn_once = warn_once
        self._hold_nothing()
        _instances.add(self)

    def _hold_nothing(self) -> None:
        self._holder = secrets.token_hex(16)
        self._held: set[bytes] = set()
        self._lock = threading.Lock()
        self._renewing = False

    def get(self, keys: Sequence[bytes]) -> tuple[dict[bytes, bytes], set[bytes], set[bytes]]:
        """The values found, those of their keys that were stored with a record of files, and the keys that someone
        else is loading. The rest are now leased to us."""
        found: dict[bytes, bytes] = {}
        recorded: set[bytes] = set()
        busy: set[bytes] = set()
        if not self._can_sign():
            return found, recorded, busy
        answers = self._router.send(functools.partial(self._reads, keys), _announced_bytes)
        states: dict[bytes, Any] = {}
        values: dict[bytes, Any] = {}
        for request, reply in answers:
            if isinstance(reply, list) and len(reply) == len(request.keys):
                (values if request.command[0] == "MGET" else states).update(zip(request.keys, reply, strict=True))
        leased, forged = [], False
        for key in keys:
            state, stored = states.get(key), values.get(key)
            if isinstance(stored, bytes):
                value = stored[_SIGNATURE:]
                if hmac.compare_digest(stored[:_SIGNATURE], signature := self._sign(key, value)):
                    found[key] = value
                elif hmac.compare_digest(stored[:_SIGNATURE], self._marked(signature)):
                    found[key] = value
                    recorded.add(key)
                else:
                    forged = True
            elif state == _THEIRS:
                busy.add(key)
            elif state == _MINE:
                leased.append(key)
        self._hold(leased)
        self._report(answers)
        if forged:
            self._warn_once(
                "remote-signature",
                f"A value on {self._shown} has a wrong signature, so it is loaded again and replaced. "
                f"Check that every machine has the same {signing.VARIABLE}, and who else can write to the server.",
            )
        return found, recorded, busy

    def peek(self, keys: Sequence[bytes]) -> dict[bytes, bytes | None]:
        """Without leases. None where there is no value; a key is left out if no true answer came."""

        def reads(is_cluster: bool) -> list[Request]:
            return [each for each in self._reads(keys, is_cluster) if each.command[0] == "MGET"]

        found: dict[bytes, bytes | None] = {}
        answers = self._router.send(reads) if self._can_sign() else []
        for request, reply in answers:
            for key, stored in zip(request.keys, reply, strict=False) if isinstance(reply, list) else ():
                if stored is None:
                    found[key] = None
                elif hmac.compare_digest(stored[:_SIGNATURE], self._sign(key, stored[_SIGNATURE:])):
                    found[key] = stored[_SIGNATURE:]
        self._report(answers)
        return found

    def put(self, items: Sequence[tuple[bytes, bytes]]) -> None:
        """An entry that comes with its record of files is marked, since the server may refuse or evict that alone."""
        try:
            writes, recorded = [], {key[:-1] for key, _ in items if _is_record_of_files(key)}
            for key, value in items if self._can_sign() else ():
                if len(value) <= LARGEST_VALUE and not self._router.is_paused(name := self._value_name(key)):
                    signature = self._marked(self._sign(key, value)) if key in recorded else self._sign(key, value)
                    writes.append(Request(name, ["SET", name, signature + value]))
            # The leases are renewed until this returns, since large values take a while to arrive.
            held = [key for key, _ in items if key in self._held]
            self._report(self._router.send(lambda is_cluster: writes + self._expiries(held, 0, is_cluster)))
        finally:
            self._let_go([key for key, _ in items])
        if any(len(value) > LARGEST_VALUE for _, value in items):
            self._warn_once(
                "remote-too-large",
                f"Values over {format_size(LARGEST_VALUE)} are not kept on {self._shown}, "
                "so each machine loads them itself. Cache smaller pieces to avoid that.",
            )

    def release(self, keys: Sequence[bytes]) -> None:
        if held := self._let_go(keys):
            self._report(self._router.send(functools.partial(self._expiries, held, 0)))

    def forget(self, keys: Sequence[bytes] | None) -> None:
        try:
            if keys is None:
                sweep.remove_matching(self._router, self._prefix + "[vf]:*")
            else:
                for at in range(0, len(keys), _FORGOTTEN_AT_ONCE):
                    sweep.remove(self._router, list(map(self._value_name, keys[at : at + _FORGOTTEN_AT_ONCE])))
        except Unreachable as error:
            raise ConnectionError(
                f"The entries on {self._shown} could not be invalidated ({error}), and would be read again. "
                "Repeat the call when the server is back, or change version=."
            ) from None

    def _value_name(self, key: bytes) -> str:
        """A cluster places a name by what it has in braces. So the record of an entry's files lies in the entry's
        slot, and no dead node leaves an entry that cannot be checked."""
        if _is_record_of_files(key):
            return f"{self._prefix}f:{{{self._value_name(key[:-1])}}}"
        return f"{self._prefix}v:{key.hex()}"

    def _lease_name(self, key: bytes, is_cluster: bool) -> str:
        """In a cluster it lies in its value's slot. On a single server it is where the first release looks for it."""
        if not is_cluster:
            return f"{self._prefix}l:{key.hex()}"
        if _is_record_of_files(key):
            return f"{{{self._value_name(key[:-1])}}}:fl"
        return f"{{{self._value_name(key)}}}:l"

    def _reads(self, keys: Sequence[bytes], is_cluster: bool) -> list[Request]:
        """Values do not pass through the script, which would copy them and fail on a full server."""
        claims, reads = [], []
        for some in _groups(keys, is_cluster):
            names = list(map(self._value_name, some))
            leases = [self._lease_name(key, is_cluster) for key in some]
            pairs = [name for pair in zip(names, leases, strict=True) for name in pair]
            claim: Command = ["EVAL", _CLAIM, len(pairs), *pairs, self._holder, int(LEASE_SECONDS * 1000)]
            claims.append(Request(names[0], claim, some))
            reads.append(Request(names[0], ["MGET", *names], some))
        return claims + reads

    def _expiries(self, keys: Sequence[bytes], seconds: float, is_cluster: bool) -> list[Request]:
        groups = [[self._lease_name(key, is_cluster) for key in some] for some in _groups(keys, is_cluster)]
        return [
            Request(leases[0], ["EVAL", _EXPIRE, len(leases), *leases, self._holder, int(seconds * 1000)])
            for leases in groups
        ]

    def _can_sign(self) -> bool:
        self._key = self._key or signing.signing_key()
        if self._key is None:
            self._warn_once("remote-secret", f"A worker does not use {self._shown}. {signing.MISSING}")
        return self._key is not None

    def _sign(self, key: bytes, value: bytes) -> bytes:
        assert self._key is not None
        header = self._identity + len(key).to_bytes(4, "little") + key
        signature = hashlib.blake2b(header, key=self._key, digest_size=_SIGNATURE, person=b"epochless-val-1")
        signature.update(value)
        return signature.digest()

    def _marked(self, signature: bytes) -> bytes:
        assert self._key is not None
        return hashlib.blake2b(signature, key=self._key, digest_size=_SIGNATURE, person=b"epochless-rec-1").digest()

    def _report(self, answers: list[Answer]) -> None:
        """A slot that is on its way to another node is no fault: it costs a lease or a miss, and no warning."""
        refusals = [reply for _, reply in answers if isinstance(reply, Refusal) and not reply.is_passing]
        if lost := next((each for each in refusals if isinstance(each, Lost)), None):
            self._warn_once("remote-unreachable", self._loss(lost))
        if refusal := next((each for each in refusals if not isinstance(each, Lost)), None):
            if "maxmemory" in refusal.text:
                cause, trouble = "remote-full", "is full. It serves what it holds; raise its maxmemory to keep more"
            else:
                cause, trouble = "remote-refused", f"refuses a command ({refusal.text}), so more samples are loaded"
            self._warn_once(cause, f"{self._title(refusal)} {trouble}.")

    def _title(self, refusal: Refusal) -> str:
        if self._router.is_cluster:
            return f"The node {refusal.server} of the cache cluster {self._shown}"
        return f"The cache server {self._shown}"

    def _loss(self, lost: Lost) -> str:
        start = f"{self._title(lost)} cannot be used ({lost.text})."
        if not self._router.is_cluster:
            return f"{start} Samples are loaded from their source, and the server is used again when it answers."
        return (
            f"{start} Its share of the samples is loaded from their source until it, or a replica in its place, "
            "answers. Without a replica, the other nodes go on serving only under `cluster-require-full-coverage no`."
        )

    def _hold(self, keys: Sequence[bytes]) -> None:
        with self._lock:
            self._held.update(keys)
            if self._held and not self._renewing:
                with contextlib.suppress(RuntimeError):  # Without a thread the leases merely lapse.
                    threading.Thread(target=_renew, args=(weakref.ref(self),), name="epochless", daemon=True).start()
                    self._renewing = True

    def _let_go(self, keys: Sequence[bytes]) -> list[bytes]:
        with self._lock:
            held = [key for key in keys if key in self._held]
            self._held.difference_update(held)
        return held

    def _renew_once(self) -> bool:
        with self._lock:
            held = list(self._held)
            self._renewing = bool(held)
        self._router.send_aside(functools.partial(self._expiries, held, LEASE_SECONDS))
        return bool(held)


def _renew(reference: "weakref.ref[Remote]") -> None:
    """Renew until nothing is held. The reference is weak so that a dropped cache lets its leases lapse."""
    while True:
        time.sleep(LEASE_SECONDS / _RENEWALS_PER_LEASE)
        remote = reference()
        if remote is None or not remote._renew_once():
            return
        del remote


def _is_record_of_files(key: bytes) -> bool:
    return len(key) in RECORD_KEYS and key.endswith(b"f")


def _groups(keys: Sequence[bytes], is_cluster: bool) -> list[Sequence[bytes]]:
    """The keys that one command may name. In a cluster they must share a slot, which few do."""
    return [[key] for key in keys] if is_cluster else [keys] if keys else []


def _announced_bytes(reply: Any) -> int:
    return sum(size for size in reply if isinstance(size, int) and size > 0) if isinstance(reply, list) else 0


def after_fork() -> None:
    for remote in _instances:
        remote._hold_nothing()


_instances: "weakref.WeakSet[Remote]" = weakref.WeakSet()
