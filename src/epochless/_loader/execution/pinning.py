"""`pin_memory=True`.

Pinning copies a batch into memory from torch's own allocator, which does not reuse a block while a copy to
the device may be running. So a device never reads from our slots, and they are free once the copy is made.
"""

import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from epochless._torch_compat import pin_memory


def can_pin() -> bool:
    """Warns as torch does if not."""
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if accelerator is None or accelerator.type == "mps":
        why = "no accelerator is found" if accelerator is None else "MPS does not support it"
        warnings.warn(f"'pin_memory' argument is set as true but {why}, so memory is not pinned.", stacklevel=2)
        return False
    return True


def pin(batch: Any) -> Any:
    return pin_memory(batch)


class Pinner:
    """Pins in a thread, while the training step runs."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "epochless-pin", _prepare_thread, (_current_device(),))

    def submit(self, batch: Any) -> "Future[Any]":
        return self._thread.submit(pin, batch)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)


def _current_device() -> int:
    return (getattr(torch.accelerator, "current_device_index", None) or torch.accelerator.current_device_idx)()


def _prepare_thread(device: int) -> None:
    torch.set_num_threads(1)  # for this thread alone
    (getattr(torch.accelerator, "set_device_index", None) or torch.accelerator.set_device_idx)(device)
