"""Two resumes that Lightning gets wrong by itself.

If it sets a loader up before it has restored its own loop, as `trainer.estimated_stepping_batches` makes it do, it
never loads the loader's state. And it loads the middle of a pass that its own epoch has left behind.
"""

import types
from typing import TYPE_CHECKING, Any

from epochless._loader import diagnostics
from epochless._loader.config import LoaderConfig, length_of
from epochless._loader.schedule.sampler_chain import SamplerChain, is_stateful
from epochless._signals import ignoring_failure
from epochless._torch_compat import BaseIterator
from epochless._warnings import warn

if TYPE_CHECKING:
    from epochless._loader.dataloader import DataLoader

_DEPTH = 8  # frames from `iter(loader)` up to `setup_data`


def is_calling(caller: types.FrameType | None) -> bool:
    return caller is not None and _module_of(caller).endswith(".utilities.combined_loader")


def loop_setting_up(caller: types.FrameType | None) -> tuple[Any, bool]:
    """Lightning's fit loop, if that is asking for its first iterator, and whether it has yet to start running."""
    if caller is None or not is_calling(caller):
        return None, False
    for _ in range(_DEPTH):
        if (above := caller.f_back) is None:
            break
        if caller.f_code.co_name == "setup_data" and _module_of(caller).endswith(".loops.fit_loop"):
            return caller.f_locals["self"], _module_of(above) != _module_of(caller)
        caller = above
    return None, False


def follow_end_of_epoch(loader: "DataLoader[Any]", loop: Any, running: bool = False) -> None:
    """With `limit_train_batches`, or beside a loader of another length, an epoch ends in the middle of a pass.

    A loop that is `running` has already moved its counters from the saved epoch's last batch to the next one's start.
    """
    with ignoring_failure():
        progress = loop.epoch_loop.batch_progress
        ended = loop.restarting and (progress.is_last_batch or (running and progress.current.ready == 0))
        if ended and length_of(loader) != length_of(loop._combined_loader):
            loader.reset()


def _module_of(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


class AwaitsResume(BaseIterator):
    """A pass that gives way to the saved one, if Lightning turns out to be resuming."""

    def __init__(self, loader: "DataLoader[Any]", batches: Any, loop: Any) -> None:
        self._loader, self._batches, self._loop = loader, batches, loop
        self._delivered = False

    def __len__(self) -> int:
        return len(self._batches)

    def __next__(self) -> Any:
        if self._loop is not None:
            self._resume()
        self._delivered = True
        return next(self._batches)

    def _resume(self) -> None:
        loop, loader = self._loop, self._loader
        states = getattr(loop, "_combined_loader_states_to_load", None)
        if states is None and loop.trainer.ckpt_path is not None:
            self._loop = None
            warn(diagnostics.SET_UP_EARLY)
        if not (states and loop.restarting):
            return
        self._loop = None
        stateful = [each for each in loop._combined_loader.flattened if is_stateful(each)]
        place = next((at for at, each in enumerate(stateful) if each is loader), None)
        if place is None or len(stateful) != len(states) or self._delivered:
            warn(diagnostics.SET_UP_EARLY)
        if place is None or len(stateful) != len(states):
            return
        config = LoaderConfig.of(loader)
        chain = SamplerChain(config.sampler, config.dataset)
        told = chain.epoch_stamp()
        loader.load_state_dict(states[place])
        follow_end_of_epoch(loader, loop, running=True)
        self._batches = iter(loader)
        if told is not None:  # Lightning tells the epoch after it has loaded the state
            chain.set_epoch(told[0])
