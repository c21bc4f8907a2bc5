"""Building a default batch straight from encoded samples, without making the samples."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from epochless._codec import flat
from epochless._codec.batch import gather
from epochless._codec.batch.gather import Allocate
from epochless._codec.batch.rows import Rows
from epochless._fast import pipeline as fast
from epochless._fast import pixels, presets
from epochless._plan import known
from epochless._plan.pipelines import STEPS
from epochless._plan.readers import KnownReader, Reader


@dataclass(frozen=True, slots=True)
class AsTheyAre:
    """For samples that nothing changes after the cache."""

    allocate: Allocate
    takes_large = True

    def __call__(self, rows: Rows) -> Any:
        layout = flat.layout_of(rows.first())
        first = None if layout is None else (layout.root.children or [layout.root])[0]
        is_packed = (
            first is not None and bool(first.keys) and first.keys[0] in pixels.KINDS
        )  # under an earlier transform
        return None if is_packed else gather.gather(rows, self.allocate)


@dataclass(frozen=True, slots=True)
class Transformed:
    """For small images of one size, whose steps can all be done for the batch at once.

    It returns a function, since nothing may be drawn before the copies are known to be whole.
    """

    reader: KnownReader
    pipeline: Any
    allocate: Allocate
    takes_large = False

    @classmethod
    def of(cls, reader: Reader, source: Any, allocate: Allocate) -> "Transformed | None":
        (reader, dataset), *others = reader.leaves(source)
        if (
            others
            or not isinstance(reader, KnownReader)
            or reader.encoded
            or not known.transforms_the_image_alone(dataset, reader.rule)
        ):
            return None
        pipeline = dataset.transform
        is_current = reader.steps is None or reader.steps.starts(pipeline)
        return cls(reader, pipeline, allocate) if is_current and fast.may_be_fast(pipeline) else None

    def __call__(self, rows: Rows) -> Callable[[], Any] | None:
        batch, steps = gather.gather(rows, lambda size: None), [self.pipeline]
        if type(batch) is dict and STEPS in batch:
            done, *others = batch[STEPS].unique().tolist()
            batch, steps = None if others else batch["sample"], presets.opened(self.pipeline).transforms[done:]
        if type(batch) is not list or (kind := pixels.kind_in(batch[0])) is None:
            return None
        make = fast.for_a_batch(steps, kind, batch[0][kind].numpy())
        return make and (lambda: [make(self.allocate), *batch[1:]])
