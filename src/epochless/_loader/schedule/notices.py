"""Warnings about the order of a pass: where a resume or the ranks' shares are not what they should be."""

from epochless._loader.config import LoaderConfig
from epochless._loader.schedule.cursor import Cursor
from epochless._loader.schedule.sampler_chain import SamplerChain


def did_not_match(chain: SamplerChain, cursor: Cursor) -> str:
    return (
        f"The resume did not match: {_name(chain)} does not give the order that it gave in epoch {cursor.epoch} before "
        "the checkpoint, so the rest of that epoch may repeat some samples and skip others. Build it and apply its "
        "edits as they were. If it is random in a way of its own, seed it, or give it state_dict() and "
        "load_state_dict() that cover its order. If it draws from a global generator, pass seed= to the DataLoader."
    )


def repeated(epoch: int) -> str:
    return (
        f"The checkpoint was saved after the last batch of epoch {epoch}, but the sampler is still set to {epoch}, so "
        "one order comes twice. Call loader.set_epoch(epoch) in place of the sampler's, and a loop over "
        "range(loader.epoch, epochs) gets only what was left. If that is meant, call loader.reset() first."
    )


def replayed_unchecked(stream: object) -> str:
    return (
        f"{type(stream).__name__} is read again up to where it was, since no state says how to get there. That takes "
        "longer the further it is. If it changes itself from pass to pass, or is random in a way of its own, it may "
        "skip or repeat samples. Give it state_dict() and load_state_dict()."
    )


def replay_did_not_match(stream: object) -> str:
    return (
        f"{type(stream).__name__} is read again up to where it was, and the resume did not match: it has given other "
        "samples than before, so the rest of this epoch may repeat some and skip others. It changes itself from epoch "
        "to epoch, is random in a way of its own, or was edited. Give it state_dict() and load_state_dict()."
    )


def unequal_steps(config: LoaderConfig, left_out: int, resumed: bool) -> str:
    remedy = "a batch size of 2 or more, or drop_last=True" if config.batched else "batch_size=, and let it batch"
    skip = " loader.reset() after load_state_dict() gives up the rest of a resumed epoch." if resumed else ""
    return (
        f"With shard=, the last step has too few samples for {config.world} ranks, so {left_out} of them make a step "
        "fewer in this epoch. Each sample still comes once, but a collective call in the loop, such as DDP's backward "
        f"pass, will wait for those ranks. Give the DataLoader {remedy}.{skip}"
    )


def orders_differ(chain: SamplerChain) -> str:
    return (
        f"shard= needs one order on all ranks, but {_name(chain)} has drawn another on this rank, so some samples come "
        "twice and others never. Give every rank the same seed=, dataset and sampler, with no rank added to any seed."
    )


def cut_short(cursor: Cursor, how: str) -> str:
    return (
        f"A new epoch is starting, and gives up the rest of epoch {cursor.epoch}, which {how} and stands at batch "
        f"{cursor.position}. To look at a batch, use loader.peek() instead of next(iter(loader)). If that is meant, "
        "call loader.reset() first."
    )


def counted_apart(cursor: Cursor) -> str:
    return (
        f"Epoch {cursor.epoch} was left after one batch, so this rank goes on to epoch {cursor.epoch + 1}. Unless all "
        "ranks did that, shard= now deals out different orders. To look at a batch, use loader.peek() instead of "
        "next(iter(loader)), or number the epochs with loader.set_epoch()."
    )


def _name(chain: SamplerChain) -> str:
    return next((type(each).__name__ for each in chain.members if type(each).__name__ != "BatchSampler"), "the sampler")
