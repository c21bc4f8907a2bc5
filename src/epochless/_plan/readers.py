"""One reader for each dataset in a nest: `load` gives what is cached, and `finish` makes the sample from that.
`run` does both, as one call of the user's code.

A reader holds no dataset. It is given one with each call, so it serves an edited or copied one too.
"""

import bisect
import functools
from collections.abc import Iterator
from typing import Any

from epochless._calls import hook, serving
from epochless._fast import pipeline as fast
from epochless._fast import pixels
from epochless._libraries.library import SplitRule
from epochless._plan import draws, known
from epochless._plan.cut import DEFER, Cut, Turn
from epochless._plan.pipelines import STEPS, FixedSteps
from epochless._plan.reasons import Refusal
from epochless._watch import kinds


class NotForTheCache(Exception):
    """Only the dataset itself can say what this sample is. None of the user's code has run."""


class Reader:
    """Caches whole samples."""

    is_split = False  # whether `finish` may do anything
    has_a_lead = False  # something runs in front of the cached part

    def __init__(self, refusal: Refusal | None = None) -> None:
        """With `refusal`, it caches nothing, for that reason."""
        self.refusal = refusal

    def load(self, dataset: Any, index: Any) -> Any:
        return hook.item(dataset, index)

    def run(self, turn: Turn, dataset: Any, index: Any) -> Any:
        value = self.load(dataset, index)
        turn.reach(value)
        return self.finish(dataset, index, value)

    def finish(self, dataset: Any, index: Any, value: Any, defer: bool = False) -> Any:
        """With `defer`, the sample goes straight into a default batch, and its fields may be `Deferred`."""
        return value

    def is_idle(self, dataset: Any) -> bool:
        """Whether `finish` would change no sample of the dataset as it is now."""
        return not self.is_split

    def may_draw(self, dataset: Any) -> bool:
        return any(
            known.batch_transform(leaf) or draws.may_draw(kinds.attribute_of(leaf, "__getitem__"))
            for _, leaf in self.leaves(dataset)
        )

    def locate(self, dataset: Any, index: Any) -> tuple["Reader", Any, Any]:
        """The innermost reader and dataset that hold a sample, and its index there."""
        return self, dataset, index

    def leaves(self, dataset: Any) -> Iterator[tuple["Reader", Any]]:
        yield self, dataset


class CutReader(Reader):
    """Caches the variables at a cut through `__getitem__`."""

    is_split = True

    def __init__(self, cut: Cut) -> None:
        super().__init__()
        self.cut, self.has_a_lead = cut, bool(cut.lead_code)

    def load(self, dataset: Any, index: Any) -> Any:
        return self.cut.head(dataset, index)

    def run(self, turn: Turn, dataset: Any, index: Any) -> Any:
        return self.cut.run(turn, dataset, index)

    def finish(self, dataset: Any, index: Any, value: Any, defer: bool = False) -> Any:
        return self.cut.finish(value | {DEFER: True} if defer else value, dataset, index)


class KnownReader(Reader):
    """Loads from a shallow copy of a library's dataset that has no transforms, and applies the original's."""

    is_split = True

    def __init__(self, rule: SplitRule, steps: FixedSteps | None, encoded: bool, is_stock: bool) -> None:
        """`is_stock`: none of the user's code takes part in loading."""
        super().__init__()
        self.rule, self.steps, self.encoded, self.is_stock = rule, steps, encoded, is_stock

    def load(self, dataset: Any, index: Any) -> Any:
        if not known.is_one_row(self.rule, index):
            raise NotForTheCache
        sample = super().load(known.without_transforms(dataset, self.rule, self.encoded), index)
        if self.encoded and not known.can_decode(dataset, sample[0]):
            raise NotForTheCache
        return serving.call(self.as_an_entry, dataset, sample)

    def run(self, turn: Turn, dataset: Any, index: Any) -> Any:
        try:
            value = self.load(dataset, index)
        except NotForTheCache:
            return dataset[index]
        turn.reach(value)
        return serving.call(self.finish, dataset, index, value)

    def as_an_entry(self, dataset: Any, sample: Any) -> Any:
        if self.steps is None:
            is_fast = known.transforms_the_image(self.rule) and fast.may_be_fast(dataset.transform)
            return (pixels.pack(sample[0]), *sample[1:]) if is_fast else sample
        width = self.rule.width
        done, args, _ = self.steps.head(*sample[:width])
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
        return serving.call(self.rule.finish, dataset, transform, value)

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

    def run(self, turn: Turn, dataset: Any, index: Any) -> Any:
        reader, dataset, index = self.locate(dataset, index)
        return reader.run(turn, dataset, index)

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
