"""Pickling a batch for the trainer. Whatever torch's workers can return passes, and arrives as it does there.

The cache's codec keeps values. A batch must also keep what only lives in a running program: the reducers of
`ForkingPickler`, memory that the trainer shares, and devices. Unlike torch's, such a pickle never needs the worker
again, which may be dead or stopped by the time that the batch is read.
"""

import contextlib
import io
import os
import weakref
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from epochless._codec import arrays, classes, images, pickled
from epochless._system import posix as system
from epochless._system.posix import Bytes
from epochless._system.signals import ignoring_failure
from epochless._system.torch_compat import shared_descriptor, shared_name

FileId = tuple[int, int]
_BY_TORCH = "torch.multiprocessing.reductions"

mapped: "weakref.WeakValueDictionary[FileId, Bytes]" = weakref.WeakValueDictionary()  # in the trainer


class SharedTensors:
    """Tells which of a worker's tensors lie in memory that it shares with the trainer, and hands that memory over.

    A collate function may put each batch in new shared memory. That is copied, so that /dev/shm gets it back at once.
    """

    def __init__(self, hand_over: Callable[[int, int], None]) -> None:
        """Make it once the dataset has arrived. `hand_over(fd, size)` must get the file into the trainer's `mapped`."""
        self._hand_over = hand_over
        self._inherited = _open_files()
        self._handed_over: set[FileId] = set()

    def reduce(self, tensor: torch.Tensor, storage: torch.UntypedStorage) -> Any:
        """None if it is to be copied."""
        if (fd := shared_descriptor(storage)) is None:
            name = shared_name(storage)
            is_inherited = name is not None and f"_{os.getpid()}_" not in name
            return torch.multiprocessing.reductions.reduce_tensor(tensor) if is_inherited else None
        if (file := system.file_id(fd)) not in self._inherited:
            return None
        if file not in self._handed_over:
            self._hand_over(fd, storage.nbytes())
            self._handed_over.add(file)
        return _on_shared_file, (file, tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.storage_offset())


class _BatchPickler(ForkingPickler):
    """Takes tensors, arrays and images out of band, and leaves registered types to their reducers."""

    bulk: pickled.Bulk
    shared: SharedTensors | None

    def reducer_override(self, value: Any) -> Any:
        cls = type(value)
        if cls is torch.Tensor:
            return self._reduce_tensor(value)
        if isinstance(value, type):
            return classes.reduce(value)
        if (reducer := self.dispatch_table.get(cls)) is not None:
            if getattr(reducer, "__module__", None) != _BY_TORCH:
                return NotImplemented
            if cls is torch.UntypedStorage:  # its own pickle cannot be loaded
                return torch.Tensor.untyped_storage, (
                    torch.empty(0, dtype=torch.uint8, device=value.device).set_(value),
                )
            # torch's reducers would move these to /dev/shm.
            return value.__reduce_ex__(5) if isinstance(value, torch.Tensor | torch.TypedStorage) else NotImplemented
        if not images.is_image(value):
            return self.bulk.reduce(value)
        with ignoring_failure():
            if not images.has_more_frames(value):
                return self.bulk.reduce(value)
        return NotImplemented  # Pillow's own pickle has the current frame, which is all that torch delivers

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        if arrays.traits_of(tensor) != arrays.PLAIN or vars(tensor):
            return self._reduce_unusual(tensor)
        storage = tensor.untyped_storage()
        if self.shared and storage.is_shared() and tensor.numel() and not (tensor.is_conj() or tensor.is_neg()):
            with contextlib.suppress(OSError):  # no more descriptors can be sent
                if (reduced := self.shared.reduce(tensor, storage)) is not None:
                    return reduced
        return (not tensor.is_contiguous() and _reduce_repeating(tensor)) or self.bulk.reduce(tensor)

    def _reduce_unusual(self, tensor: torch.Tensor) -> Any:
        if arrays.is_dense(tensor):
            return self.bulk.reduce(tensor)
        if tensor.is_cpu or tensor.is_meta:
            return tensor.__reduce_ex__(5)
        return _on_device, (tensor.detach().cpu(), tensor.device, tensor.requires_grad, vars(tensor))


def dumps(batch: Any, shared: SharedTensors | None) -> tuple[bytes, list[memoryview]]:
    """Like `pickled.dumps`, and read by `pickled.loads`."""
    file, bulk = io.BytesIO(), pickled.Bulk()
    pickler = _BatchPickler(file, 5, True, bulk.take)
    pickler.bulk, pickler.shared = bulk, shared
    pickler.dump(batch)
    return file.getvalue(), bulk.buffers


def _reduce_repeating(tensor: torch.Tensor) -> Any:
    """A view that shows elements several times, as `expand` and `unfold` make, travels with each of them once."""
    shape, strides = tuple(tensor.shape), tensor.stride()
    once = tuple(min(size, 1) if stride == 0 else size for size, stride in zip(shape, strides, strict=True))
    if once != shape:
        return torch.Tensor.expand, (tensor.as_strided(once, strides), shape)
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return (
        (torch.Tensor.as_strided, (tensor.as_strided((span,), (1,)), shape, strides)) if span < tensor.numel() else None
    )


def _on_shared_file(file: FileId, dtype: torch.dtype, shape: arrays.Shape, strides: arrays.Shape, offset: int) -> Any:
    memory = mapped[file]
    whole = arrays.tensor_over(memory, dtype, (len(memory) // dtype.itemsize,))
    return whole.as_strided_(shape, strides, offset)


def _on_device(tensor: torch.Tensor, device: torch.device, requires_grad: bool, attributes: dict[str, Any]) -> Any:
    return arrays.rebuild_tensor_as(tensor.to(device), torch.Tensor, requires_grad, attributes)


def _open_files() -> set[FileId]:
    files = set()
    with contextlib.suppress(OSError):
        for entry in os.listdir("/dev/fd"):
            with contextlib.suppress(OSError):  # the listing's own descriptor
                files.add(system.file_id(int(entry)))
    return files
