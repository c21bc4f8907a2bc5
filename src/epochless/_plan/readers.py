"""One reader for each dataset in a nest: `load` gives what is cached, and `finish` makes the sample from that.

A reader holds no dataset. It is given one with each call, so it serves an edited or copied one too.
"""

import bisect
import functools
from collections.abc import Iterator
from typing import Any

from epochless._fast import pipeline as fast
from epochless._fast import pixels
from epochless._plan import draws, known
from epochless._plan.known import SplitRule
from epochless._plan.pipelines import FixedSteps
from epochless._plan.runtime import DEFER, RESULT, CannotKeep, Split
from epochless._system.signals import pass_on_interruption

# The key of an entry that has been through some. Any other entry has been through none.
STEPS = "epochless: fixed steps"


class Failed(Exception):
    """A head has raised. The user's own `__getitem__` will handle that, or raise it."""


class Reader:
    """Caches whole samples."""

    is_split = False  # whether `finish` may do anything

    def __init__(self, strict: Split | None = None) -> None:
        """`strict` is the dataset's `__getitem__` without its handlers of failures, if it has any."""
        self.split = strict

    def load(self, dataset: Any, index: Any) -> Any:
        return dataset[index] if self.split is None else _run_head(self.split, dataset, index).get(RESULT)

    def finish(self, dataset: Any, index: Any, value: Any, defer: bool = False) -> Any:
        """With `defer`, the sample goes straight into a default batch, and its fields may be `Deferred`."""
        return value

    def is_idle(self, dataset: Any) -> bool:
        """Whether `finish` would change no sample of the dataset as it is now."""
        return not self.is_split

    def may_draw(self, dataset: Any) -> bool:
        return any(
            known.transforms_batches(leaf) or draws.may_draw(draws.attribute_of(leaf, "__getitem__"))
            for _, leaf in self.leaves(dataset)
        )

    def locate(self, dataset: Any, index: Any) -> tuple["Reader", Any, Any]:
        """The innermost reader and dataset that hold a sample, and its index there."""
        return self, dataset, index

    def leaves(self, dataset: Any) -> Iterator[tuple["Reader", Any]]:
        yield self, dataset


class SplitReader(Reader):
    """Caches the variables at a cut through `__getitem__`."""

    is_split = True
    split: Split

    def load(self, dataset: Any, index: Any) -> Any:
        return _run_head(self.split, dataset, index)

    def finish(self, dataset: Any, index: Any, value: Any, defer: bool = False) -> Any:
        return self.split.finish(value | {DEFER: True} if defer else value, dataset, index)


def _run_head(split: Split, dataset: Any, index: Any) -> dict[str, Any]:
    try:
        state: dict[str, Any] = split.head(dataset, index)
    except CannotKeep:
        raise
    except Exception as error:
        pass_on_interruption(error)
        raise Failed from None
    if RESULT in state and is_no_sample(state[RESULT]):
        raise Failed
    return state


def is_no_sample(value: Any) -> bool:
    """Whether it is what datasets return for a file that they cannot read, for `collate_fn` to drop."""
    return value is None or (type(value) is tuple and len(value) > 0 and value[0] is None)


class KnownReader(Reader):
    """Loads from a shallow copy of a library's dataset that has no transforms, and applies the original's."""

    is_split = True

    def __init__(self, rule: SplitRule, steps: FixedSteps | None, encoded: bool, strict: Split | None) -> None:
        super().__init__(strict)
        self.rule, self.steps, self.encoded = rule, steps, encoded

    def load(self, dataset: Any, index: Any) -> Any:
        if not known.is_one_row(self.rule, index):
            raise Failed
        sample = super().load(known.without_transforms(dataset, self.rule, self.encoded), index)
        if self.encoded and not known.can_decode(dataset, sample[0]):
            raise Failed
        if self.steps is None:
            is_fast = known.transforms_the_image(self.rule) and fast.may_be_fast(dataset.transform)
            return (pixels.pack(sample[0]), *sample[1:]) if is_fast else sample
        width = self.rule.width
        done, args, _ = self.steps.run(*sample[:width])
        return {STEPS: done, "sample": (*args, *sample[width:])} if done else (*args, *sample[width:])

    def finish(self, dataset: Any, index: Any, value: Any, defer: bool = False) -> Any:
        if self.encoded:
            value = known.decoder_for(dataset)(value[0]), value[1]
        transform = getattr(dataset, self.rule.used[0])
        if self.steps is not None and type(value) is dict:
            steps, pipeline, done, value = self.steps, transform, value[STEPS], value["sample"]
            return self.rule.finish(dataset, lambda *args: steps.resume(pipeline, (done, args, {}), defer), value)
        if known.transforms_the_image(self.rule):
            image, pipeline = pixels.unpack(value[0]), transform
            if pipeline is not None:
                transform = functools.partial(fast.call, pipeline, defer=defer)
            value = image if pipeline is not None else fast.real(image), *value[1:]
        return self.rule.finish(dataset, transform, value)

    def is_idle(self, dataset: Any) -> bool:
        return not (self.encoded or self.steps) and all(getattr(dataset, name) is None for name in self.rule.used)


class NestReader(Reader):
    """For a `Subset`, which has one member, or a `ConcatDataset`."""

    def __init__(self, members: list[Reader], is_subset: bool) -> None:
        super().__init__()
        self.members, self.is_subset = members, is_subset
        self.is_split = any(member.is_split for member in members)

    def load(self, dataset: Any, index: Any) -> Any:
        reader, dataset, index = self.locate(dataset, index)
        return reader.load(dataset, index)

    def finish(self, dataset: Any, index: Any, value: Any, defer: bool = False) -> Any:
        reader, dataset, index = self.locate(dataset, index)
        return reader.finish(dataset, index, value, defer)

    def is_idle(self, dataset: Any) -> bool:
        return not self.is_split or all(reader.is_idle(leaf) for reader, leaf in self.leaves(dataset))

    def locate(self, dataset: Any, index: Any) -> tuple[Reader, Any, Any]:
        if self.is_subset:
            return self.members[0].locate(dataset.dataset, dataset.indices[index])
        if not -len(dataset) <= index < len(dataset):
            return Reader(), dataset, index  # which raises as it does uncached
        ends, index = dataset.cumulative_sizes, index % len(dataset)
        member = bisect.bisect_right(ends, index)
        return self.members[member].locate(dataset.datasets[member], index - (ends[member - 1] if member else 0))

    def leaves(self, dataset: Any) -> Iterator[tuple[Reader, Any]]:
        for reader, member in zip(
            self.members, [dataset.dataset] if self.is_subset else dataset.datasets, strict=False
        ):
            yield from reader.leaves(member)
