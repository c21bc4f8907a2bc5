"""Recycled shared buffers for batches.

Each large field of a batch has a slot of its own, a nameless file that both sides keep mapped, so keeping one
field keeps only that field. Whoever uses a slot holds a lease: an array that every tensor and view on it keeps
alive. The worker reuses a slot once its own lease and the trainer's have both died.
"""

import collections
import functools
import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from epochless._codec import arrays, pickled
from epochless._loader.execution.executor import DEEP
from epochless._loader.ipc.messages import DropSlot, NewSlot, Packed
from epochless._system import posix as system
from epochless._system import ulimits
from epochless._system.posix import Buffer, Bytes
from epochless._system.warnings import warn
from epochless._transfer import batches

LARGE = 2**15  # bytes from which a slot is cheaper than copying through the socket
_MOST_SLOTS = 1024  # for each worker; past that, fields are copied
_IDLE_BATCHES = 64  # after which an unused slot is dropped
_MOST_KEPT = 8  # batches of each worker that the program may keep on slots; later ones are copied

_forks = 0


@dataclass
class _Slot:
    """A worker's record of one piece of shared memory."""

    number: int
    memory: Bytes
    lease: "weakref.ref[Bytes] | None" = None
    lent: bool = False
    used_at: int = 0


class WorkerSlots:
    """A worker's side of its slots: lends them to batches, and takes them back."""

    def __init__(self, send: Callable[[Any, int | None], None]) -> None:
        self._send = send
        self._slots: dict[int, _Slot] = {}
        self._by_address: dict[int, _Slot] = {}
        self._made = self._batches = 0
        self._mutex = threading.Lock()  # a dataset may collate in threads
        self._shared: batches.SharedTensors | None = None
        self._warned = False

    def note_shared_tensors(self) -> None:
        """Once the dataset has arrived."""
        self._shared = batches.SharedTensors(self._hand_over)

    def _hand_over(self, fd: int, size: int) -> None:
        with self._mutex:
            self._send(NewSlot(~self._made, size), fd)
            self._made += 1

    def allocate(self, size: int) -> Bytes | None:
        leased = self._lease(size) if size >= LARGE else None
        return None if leased is None else leased[1]

    def pack(self, batch: Any) -> Packed:
        stream, buffers = batches.dumps(batch, self._shared)
        small: list[Buffer] = [stream]
        parts: list[tuple[int | None, int]] = [(None, len(stream))]
        for buffer in buffers:
            slot = self._lend(buffer) if len(buffer) >= LARGE else None
            parts.append((slot, len(buffer)))
            if slot is None:
                small.append(buffer)
        joined = b"".join(small)
        slot = self._lend(memoryview(joined)) if len(joined) >= LARGE else None
        self._batches += 1
        if not self._batches % _IDLE_BATCHES:
            self._drop_idle()
        return joined if slot is None else slot, parts

    def take_back(self, numbers: list[int]) -> None:
        for number in numbers:
            if number < 0:
                self._drop(self._slots[~number])
            else:
                self._slots[number].lent = False

    def _lend(self, buffer: memoryview) -> int | None:
        slot = self._by_address.get(arrays.address_of(np.frombuffer(buffer, np.uint8)))
        if slot is None or slot.lent or not _fits(len(buffer), slot):
            if (leased := self._lease(len(buffer))) is None:
                return None
            slot, lease = leased
            lease.data[:] = buffer
        slot.lent = True
        return slot.number

    def _lease(self, size: int) -> tuple[_Slot, Bytes] | None:
        with self._mutex:
            fitting = (slot for slot in self._slots.values() if not slot.lent and _fits(size, slot) and _unleased(slot))
            slot = next(fitting, None) or self._make(size)
            if slot is None:
                return None
            lease = np.frombuffer(slot.memory.data, np.uint8, size)
            slot.lease, slot.used_at = weakref.ref(lease), self._batches
            return slot, lease

    def _make(self, size: int) -> _Slot | None:
        if len(self._slots) >= _MOST_SLOTS:
            return None
        step = 1 << (size.bit_length() - 3)  # four sizes to each doubling
        size = max(size, min(-(-size // step) * step, ulimits.largest_file()))
        try:
            fd = system.nameless_file("batch")
            try:
                system.grow(fd, size, claim_from=0)
                slot = _Slot(self._made, system.map_file(fd, size))
                self._send(NewSlot(slot.number, size), fd)
            finally:
                os.close(fd)
        except OSError as error:
            if not self._warned:
                self._warned = True
                warn(
                    f"Workers cannot put a batch in shared memory ({ulimits.cause_of(error.errno)}), so they send it "
                    "through a socket, which is slower."
                )
            return None
        self._made += 1
        self._slots[slot.number] = self._by_address[arrays.address_of(slot.memory)] = slot
        return slot

    def _drop_idle(self) -> None:
        for slot in list(self._slots.values()):
            if not slot.lent and slot.used_at < self._batches - _IDLE_BATCHES and _unleased(slot):
                self._drop(slot)

    def _drop(self, slot: _Slot) -> None:
        with self._mutex:
            del self._slots[slot.number], self._by_address[arrays.address_of(slot.memory)]
        self._send(DropSlot(slot.number), None)


def _fits(size: int, slot: _Slot) -> bool:
    return size <= len(slot.memory) <= size * 1.5


def _unleased(slot: _Slot) -> bool:
    return slot.lease is None or slot.lease() is None


class TrainerSlots:
    """The trainer's side of one worker's slots. A batch outlives this object, and the worker."""

    def __init__(self, prefetch: int) -> None:
        self._most_batches = max(prefetch, DEEP) + _MOST_KEPT
        self._memory: dict[int, Bytes] = {}
        self._leases: dict[int, weakref.ref[Bytes]] = {}
        self._freed: collections.deque[int] = collections.deque()

    def add(self, message: NewSlot, fd: int) -> None:
        try:
            memory = system.map_file(fd, message.size)
            is_slot = message.slot >= 0
            self._memory[message.slot] = memory if is_slot else batches.mapped.setdefault(system.file_id(fd), memory)
        finally:
            os.close(fd)

    def drop(self, message: DropSlot) -> None:
        del self._memory[message.slot]

    def freed(self) -> list[int]:
        numbers = [self._freed.popleft() for _ in range(len(self._freed))]
        for number in numbers:
            self._leases.pop(max(number, ~number), None)
        return numbers

    def free_again(self, numbers: list[int]) -> None:
        self._freed += numbers

    def discard(self, packed: Packed) -> None:
        where, parts = packed
        self._freed += [slot for slot, _ in parts if slot is not None]
        if isinstance(where, int):
            self._freed.append(where)

    def unpack(self, packed: Packed) -> Any:
        where, parts = packed
        small = self._memory[where].data if isinstance(where, int) else memoryview(where)
        large = len([slot for slot, _ in parts if slot is not None])
        adopt = len(self._leases) - len(self._freed) < self._most_batches * large
        start = parts[0][1]
        buffers: list[Any] = [small[:start]]
        for slot, size in parts[1:]:
            if slot is None:
                buffers.append(_copy(small[start : start + size]))
                start += size
            elif adopt:
                buffers.append(lease := np.frombuffer(self._memory[slot].data, np.uint8, size))
                self._leases[slot] = weakref.ref(lease, functools.partial(_release, self._freed, slot, _forks))
            else:
                buffers.append(_copy(self._memory[slot].data[:size]))
        try:
            return pickled.loads(buffers[0], buffers[1:])
        finally:
            self.discard((where, [] if adopt else parts))

    def clear(self) -> None:
        self._memory.clear()
        self._leases.clear()


def _copy(data: memoryview) -> Bytes | memoryview:
    """As an array, to be adopted like a slot: such a tensor keeps its views valid through share_memory_()."""
    return np.array(data) if len(data) else data


def _release(freed: collections.deque[int], slot: int, forks: int, _: object) -> None:
    """A process that was forked while the lease lived may still be reading the slot."""
    freed.append(slot if forks == _forks else ~slot)


def count_fork() -> None:
    global _forks
    _forks += 1
