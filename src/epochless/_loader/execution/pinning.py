"""`pin_memory=True`.

Pinning copies a batch into memory from torch's own allocator, which does not reuse a block while a copy to
the device may be running. So a device never reads from our slots, and they are free once the copy is made.
"""

import contextlib
import queue
import threading
import warnings
from concurrent.futures import Future
from multiprocessing import util
from typing import Any, TypeAlias

import torch

from epochless._system.torch_compat import pin_memory

_LAST_BATCH = 5.0  # seconds for which closing waits for the batch in hand
_Tasks: TypeAlias = "queue.SimpleQueue[tuple[Future[Any], Any] | None]"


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
    """Pins in a thread, while the training step runs. Raises RuntimeError if no thread can be started.

    Making one initialises the device, so it comes after the workers' fork. It is no ThreadPoolExecutor, because that
    refuses work once the main thread has ended, and training may be going on in another.
    """

    def __init__(self) -> None:
        self._tasks: _Tasks = queue.SimpleQueue()
        arguments = self._tasks, _current_device()
        thread = threading.Thread(target=_pin_all, args=arguments, name="epochless-pin", daemon=True)
        thread.start()
        self.close = util.Finalize(self, _stop, (self._tasks, thread), exitpriority=101)

    def submit(self, batch: Any) -> "Future[Any]":
        future: Future[Any] = Future()
        self._tasks.put((future, batch))
        if not self.close.still_active():  # by another thread, or at the program's end
            future.cancel()
        return future


def _pin_all(tasks: _Tasks, device: int) -> None:
    is_prepared = False
    while (task := tasks.get()) is not None:
        future = task[0]
        if future.set_running_or_notify_cancel():
            try:
                if not is_prepared:
                    _prepare_thread(device)
                    is_prepared = True
                future.set_result(pin(task[1]))
            except BaseException as error:
                future.set_exception(error)
        del task, future  # the batch's slots are free only now


def _stop(tasks: _Tasks, thread: threading.Thread) -> None:
    with contextlib.suppress(queue.Empty):
        while (task := tasks.get_nowait()) is not None:
            task[0].cancel()
    tasks.put(None)
    if thread is not threading.current_thread():
        thread.join(_LAST_BATCH)


def _current_device() -> int:
    return (getattr(torch.accelerator, "current_device_index", None) or torch.accelerator.current_device_idx)()


def _prepare_thread(device: int) -> None:
    torch.set_num_threads(1)  # for this thread alone
    (getattr(torch.accelerator, "set_device_index", None) or torch.accelerator.set_device_idx)(device)
