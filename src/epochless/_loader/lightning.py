"""Resumes that Lightning gets wrong by itself.

If it sets a loader up before it has restored its own loop, as `trainer.estimated_stepping_batches` makes it do, it
never loads the loader's state. It loads the middle of a pass that its own epoch has left behind. And it counts an epoch
in batches, so it ends one too soon whose steps have grown.
"""

import types
from typing import TYPE_CHECKING, Any

from epochless._loader import diagnostics
from epochless._loader.config import LoaderConfig, length_of
from epochless._loader.schedule.batching import rules_for
from epochless._loader.schedule.remainder import has_more
from epochless._loader.schedule.sampler_chain import SamplerChain, is_stateful
from epochless._system.signals import ignoring_failure
from epochless._system.torch_compat import BaseIterator
from epochless._system.warnings import warn

if TYPE_CHECKING:
    from epochless._loader.dataloader import DataLoader

_DEPTH = 8  # frames from `iter(loader)` up to `setup_data`
_STEPS_HAVE_GROWN = (
    "The resume did not match: a step may now hold more samples than before the checkpoint. Lightning counts an epoch "
    "in steps, so it may end this one before all of its samples have come. Keep the product of the number of ranks and "
    "the batch size as it was, or resume from the end of an epoch."
)


def is_calling(caller: types.FrameType | None) -> bool:
    return caller is not None and _module_of(caller).endswith(".utilities.combined_loader")


def being_rebuilt(cls: type, caller: types.FrameType | None) -> Any:
    """The loader of that class of which Lightning or Fabric is making another, with a sampler of theirs."""
    for _ in range(_DEPTH):
        if caller is None:
            break
        if caller.f_code.co_name == "_reinstantiate_wrapped_cls" and _module_of(caller).endswith(".utilities.data"):
            return original if type(original := caller.f_locals.get("orig_object")) is cls else None
        caller = caller.f_back
    return None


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
    if _is_ended_too_soon(loader, loop):
        warn(_STEPS_HAVE_GROWN)


def _is_ended_too_soon(loader: "DataLoader[Any]", loop: Any) -> bool:
    """Whether the batches that Lightning counts as done would now hold more samples than were delivered."""
    cursor = loader._runtime.state.resume.next_cursor(None)
    if cursor is None or cursor.tally is None or not cursor.opening.regrouped or not getattr(loop, "restarting", False):
        return False
    config = LoaderConfig.of(loader)
    chain = SamplerChain(config.sampler, config.dataset)
    rules = rules_for(config, chain, cursor)
    if rules is None or not has_more(config, chain, cursor):
        return False
    size = rules.batch_size or chain.batch_size()
    return size is None or cursor.tally.samples < cursor.position * size * rules.part.world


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
