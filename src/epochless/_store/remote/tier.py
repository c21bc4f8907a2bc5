"""The server tier: signed values, and leases that let one machine load a key while the others wait.

    get   ->  lease the keys that have no value; read the values     (one round trip)
              ... the caller loads, and a thread renews the leases ...
    put   ->  write the values; end the leases                       (one round trip)

Leases only save work. Losing one means that a sample is loaded twice, never that it is wrong.
"""

import contextlib
import hashlib
import hmac
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from epochless._sizes import format_size
from epochless._store.backoff import Backoff, WarnOnce
from epochless._store.remote import signing
from epochless._store.remote.client import Address, Client, Command, Refusal, Unreachable

FORMAT = 1
LARGEST_VALUE = 500_000_000  # Servers refuse strings over 512 MiB unless told otherwise.
LEASE_SECONDS = 4.0
_RENEWALS_PER_LEASE = 4
_SIGNATURE = 32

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
    """One source's entries on a server. Only `forget` raises for a fault of the server."""

    def __init__(self, address: Address, key: bytes | None, identity: bytes, warn_once: WarnOnce) -> None:
        self._shown = address.shown
        self._client = Client(address)
        self._key = key
        self._identity = identity
        self._prefix = f"epochless:{FORMAT}:{identity.hex()}:"
        self._warn_once = warn_once
        self._backoff = Backoff()
        self._hold_nothing()
        _instances.add(self)

    def _hold_nothing(self) -> None:
        self._holder = secrets.token_hex(16)
        self._held: set[bytes] = set()
        self._lock = threading.Lock()
        self._renewing = False

    def get(self, keys: Sequence[bytes]) -> tuple[dict[bytes, bytes], set[bytes]]:
        """The values found, and the keys that someone else is loading. The rest are now leased to us."""
        found: dict[bytes, bytes] = {}
        busy: set[bytes] = set()
        if not self._can_sign():
            return found, busy
        names = [self._value_name(key) for key in keys]
        pairs = [part for key, name in zip(keys, names, strict=True) for part in (name, self._lease_name(key))]
        claim: Command = ["EVAL", _CLAIM, len(pairs), *pairs, self._holder, int(LEASE_SECONDS * 1000)]
        # Values do not pass through the script, which would copy them and fail on a full server.
        states, values = self._try([claim, ["MGET", *names]], _announced_bytes) or (None, None)
        leased, forged = [], False
        for key, state, stored in zip(keys, _column(states, len(keys)), _column(values, len(keys)), strict=True):
            if isinstance(stored, bytes):
                value = stored[_SIGNATURE:]
                if hmac.compare_digest(stored[:_SIGNATURE], self._sign(key, value)):
                    found[key] = value
                else:
                    forged = True
            elif state == _THEIRS:
                busy.add(key)
            elif state == _MINE:
                leased.append(key)
        self._hold(leased)
        if forged:
            self._warn_once(
                "remote-signature",
                f"A value on {self._shown} has a wrong signature, so it is loaded again and replaced. "
                f"Check that every machine has the same {signing.VARIABLE}, and who else can write to the server.",
            )
        return found, busy

    def put(self, items: Sequence[tuple[bytes, bytes]]) -> None:
        try:
            commands: list[Command] = []
            if self._can_sign() and not self._backoff.active:
                commands = [
                    ["SET", self._value_name(key), self._sign(key, value) + value]
                    for key, value in items
                    if len(value) <= LARGEST_VALUE
                ]
            # The leases are renewed until this returns, since large values take a while to arrive.
            if held := [key for key, _ in items if key in self._held]:
                commands.append(self._expire(held, 0))
            self._try(commands)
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
            self._try([self._expire(held, 0)])

    def forget(self, keys: Sequence[bytes] | None) -> None:
        try:
            if keys is not None:
                for at in range(0, len(keys), 10_000):
                    self._execute_or_raise(["UNLINK", *map(self._value_name, keys[at : at + 10_000])])
                return
            cursor = None
            while cursor != b"0":
                cursor, names = self._execute_or_raise(
                    ["SCAN", cursor or 0, "MATCH", self._prefix + "v:*", "COUNT", 10_000]
                )
                if names:
                    self._execute_or_raise(["UNLINK", *names])
        except Unreachable as error:
            raise ConnectionError(
                f"The entries on {self._shown} could not be invalidated ({error}), and would be read again. "
                "Repeat the call when the server is back, or change version=."
            ) from None

    def _value_name(self, key: bytes) -> str:
        return f"{self._prefix}v:{key.hex()}"

    def _lease_name(self, key: bytes) -> str:
        return f"{self._prefix}l:{key.hex()}"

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

    def _execute_or_raise(self, command: Command) -> Any:
        (reply,) = self._client.exchange([command])
        if isinstance(reply, Refusal):
            raise Unreachable(reply.text)
        return reply

    def _try(self, commands: Sequence[Command], announced: Callable[[Any], int] | None = None) -> list[Any] | None:
        if not commands or self._backoff.active:
            return None
        started = time.monotonic()
        try:
            replies = self._client.exchange(commands, announced)
        except Unreachable as error:
            self._backoff.failed(started)
            self._warn_once(
                "remote-unreachable",
                f"The cache server {self._shown} cannot be used ({error}). "
                "Samples are loaded from their source, and the server is used again when it answers.",
            )
            return None
        self._backoff.succeeded()
        if refusal := next((reply for reply in replies if isinstance(reply, Refusal)), None):
            if "maxmemory" in refusal.text:
                cause, trouble = "remote-full", "is full. It serves what it holds; raise its maxmemory to keep more"
            else:
                cause, trouble = "remote-refused", f"refuses a command ({refusal.text}), so more samples are loaded"
            self._warn_once(cause, f"The cache server {self._shown} {trouble}.")
        return replies

    def _expire(self, keys: Sequence[bytes], seconds: float) -> Command:
        return ["EVAL", _EXPIRE, len(keys), *map(self._lease_name, keys), self._holder, int(seconds * 1000)]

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
        if held and not self._backoff.active:
            with contextlib.suppress(Unreachable):  # The caller's next round trip reports it.
                self._client.exchange([self._expire(held, LEASE_SECONDS)])
        return bool(held)


def _renew(reference: "weakref.ref[Remote]") -> None:
    """Renew until nothing is held. The reference is weak so that a dropped cache lets its leases lapse."""
    while True:
        time.sleep(LEASE_SECONDS / _RENEWALS_PER_LEASE)
        remote = reference()
        if remote is None or not remote._renew_once():
            return
        del remote


def _column(reply: Any, length: int) -> list[Any]:
    return reply if isinstance(reply, list) and len(reply) == length else [None] * length


def _announced_bytes(states: Any) -> int:
    if not isinstance(states, list):
        return 30_000_000  # A full server refuses the script, and its values deserve time all the same.
    return sum(state for state in states if isinstance(state, int) and state > 0)


def after_fork() -> None:
    for remote in _instances:
        remote._hold_nothing()


_instances: "weakref.WeakSet[Remote]" = weakref.WeakSet()
