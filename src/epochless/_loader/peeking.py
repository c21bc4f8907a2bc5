"""`peek()` between passes: a copy of the loader opens the next one, so that the loader itself does not move."""

import copy
from typing import TYPE_CHECKING, Any

from torch.utils import data

from epochless._loader.config import LoaderConfig
from epochless._loader.iterator import LoaderIterator, Runtime, generators_in_use
from epochless._loader.schedule.sampler_chain import SamplerChain
from epochless._system import rng
from epochless._system.signals import pass_on_interruption

if TYPE_CHECKING:
    from epochless._loader.dataloader import DataLoader


def peek(loader: "DataLoader[Any]") -> Any:
    runtime: Runtime = loader._runtime
    iterator = runtime.latest()
    if iterator is not None and iterator.serves(loader) and (found := iterator.peek()):
        return found[0]
    config, twin = LoaderConfig.of(loader), _copy_of(loader)
    state, position = twin._runtime.state, runtime.state.position
    if position.ahead is not None and not state.resume.queue:  # its order is drawn already
        state.resume.queue = [position.ahead]
    state.pass_over_ended_epoch()
    by_steps = iterator is not None and iterator.runs_by_steps
    probe = LoaderIterator(twin, twin._runtime, keeps_workers=False)
    probe.lasting_seed = loader._iterator.lasting_seed if isinstance(loader._iterator, LoaderIterator) else None
    twin._runtime.warned = runtime.warned
    try:
        with rng.preserved(generators_in_use(config) if config.seed is None else ()):
            if not by_steps:
                probe.begin()
            return probe.advance(by_steps)
    except StopIteration:
        raise ValueError("peek() has no batch to show, because the next epoch has none.") from None
    finally:
        probe.drop()
        probe.close()


def _copy_of(loader: "DataLoader[Any]") -> "DataLoader[Any]":
    """With copies of what opening a pass moves: the position, the samplers, and a stream that is read right here."""
    twin, dataset = copy.copy(loader), loader.dataset
    names = ["sampler", "batch_sampler", "generator"]
    members = SamplerChain(LoaderConfig.of(loader).sampler, dataset).members
    held = (value for member in members for value in getattr(member, "__dict__", {}).items())
    shared = [loader, *(value for name, value in held if name == "data_source" or isinstance(value, data.Dataset))]
    if isinstance(dataset, data.IterableDataset) and not loader.num_workers:
        names.append("dataset")
    else:
        shared.append(dataset)
    memo = {id(each): each for each in (*shared, *rng.GLOBAL)}
    for name in names:
        try:
            vars(twin)[name] = copy.deepcopy(getattr(loader, name), memo)
        except Exception as error:
            pass_on_interruption(error)
            raise TypeError(
                f"peek() cannot open an epoch without moving the {name}, which cannot be copied ({error}). "
                "Take the first batch in the loop instead."
            ) from None
    return twin
