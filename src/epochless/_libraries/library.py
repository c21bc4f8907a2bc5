"""All that can be said of one library."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Attributes = Mapping[str, Collection[str]]  # by the name of a class, whose subclasses have them too
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class SplitRule:
    """How one kind of dataset applies its transforms."""

    names: tuple[str, ...]  # attributes that are blank in the copy that loads, and no part of the identity
    used: tuple[str, ...]  # if these are all None, `finish` changes nothing; the first is the main transform
    finish: Callable[[Any, Any, Any], Any]  # (dataset, its main transform, untransformed sample) -> sample
    width: int = 1  # how many fields of a sample the main transform takes
    blanks: Mapping[str, Any] = field(default_factory=dict)  # where None will not do
    finish_batch: Callable[[Any, list[Any]], list[Any]] | None = None  # if the transform takes a batch at once
    applies: Callable[[Any], bool] = lambda dataset: not hasattr(type(dataset), "__getitems__")


def first_only(dataset: Any, transform: Any, sample: Any) -> Any:
    return sample if transform is None else (transform(sample[0]), *sample[1:])


# For datasets that do more to the target after its transform, which therefore stays in the cached part.
IMAGE_ONLY = SplitRule(("transform", "transforms"), ("transform",), first_only)


class Ending(NamedTuple):
    """The last steps of a pipeline that takes its arrays by name, if they treat each of an image's bytes alone."""

    start: int
    key: Any  # all that decides what a byte becomes
    run: Callable[[dict[str, Any]], dict[str, Any]]


class Compose:
    """How to run a library's `Compose` in two parts. This one is for those that just call each step in turn."""

    def can_be_split(self, pipeline: Any) -> bool:
        return True

    def takes(self, pipeline: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        raise NotImplementedError

    def step(self, pipeline: Any, at: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """The arguments for the step after it."""
        step = pipeline.transforms[at]
        return tuple(step(*args)) if len(args) > 1 else (step(*args),), kwargs

    def resume(self, pipeline: Any, at: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for position in range(at, len(pipeline.transforms)):
            args, kwargs = self.step(pipeline, position, args, kwargs)
        return args if len(args) > 1 else args[0]

    def ending(self, pipeline: Any) -> Ending | None:
        return None

    def with_steps(self, pipeline: Any, steps: list[Any], kwargs: dict[str, Any]) -> Any:
        """The call of one that has an ending, with those steps in the place of its own."""
        raise NotImplementedError


def named_like_a_draw(cls: type) -> bool | None:
    """For libraries that say so in their transforms' names. It only proposes where to cut."""
    return (
        True if re.search(r"Rand|Mask|Jitter|Aug|OneOf|SomeOf|Noise|Shuffle|Drop|Sampl|Perturb", cls.__name__) else None
    )


@dataclass(frozen=True)
class Library:
    """Every field may be left out."""

    package: str

    # Its objects' attributes
    inner_state: Attributes = field(default_factory=dict)  # filled or changed as the object is used
    derived: Attributes = field(default_factory=dict)  # of those, copies of the data: a worker drops them at an edit
    no_part_of_a_sample: Attributes = field(default_factory=dict)  # though workers must be told of them
    loaded_lazily: Attributes = field(default_factory=dict)  # a way to some data until the first read, then the data
    made_on_demand: tuple[str, ...] = ()  # they turn from None into an empty dict when they are first read
    # By class, plain values that stand for an object. The flag asks for ones that mean the same to another run.
    descriptions: Mapping[str, Callable[[Any, bool], Any]] = field(default_factory=dict)
    # By class, an attribute that counts by what the function says of its value.
    stand_ins: Mapping[str, Mapping[str, Callable[[Any], Any]]] = field(default_factory=dict)

    # Its handles
    is_client: bool = False  # of servers: pools, tokens and statistics change with every request
    shareable: tuple[str, ...] = ()  # by threads: classes by their names in the package, or "module.*"
    files_behind: Callable[[Any], list[str]] | None = None

    # Its functions that decode a file, by their full names. `decoding.py` says what stands in for one
    readers: Mapping[str, Callable[..., Any]] = field(default_factory=dict)

    # Its datasets, by the full name of the class that defines `__getitem__`
    datasets: Mapping[str, SplitRule] = field(default_factory=dict)
    decoders: Mapping[str, Callable[[bytes], Any]] = field(default_factory=dict)  # by the loader that they equal
    rows_depend_on_their_batch: Callable[[Any], bool] = lambda dataset: False
    formats_rows: Callable[[Any], bool] = lambda dataset: False  # so it is best asked for one at a time
    is_read_by_columns: bool = False  # by code that knows its class, which would then bypass `after=`

    # Its transforms
    is_fixed_class: Callable[[type], bool] = lambda cls: False
    is_fixed_step: Callable[[Any], bool] = lambda step: True  # of such a class
    draws: Callable[[type], bool | None] = lambda cls: None  # None: ask the next base class
    compose: Compose | None = None
    seeds: Callable[[Any, int], None] | None = None  # in the place of its `set_random_seed`
    random_functions: tuple[str, ...] = ()  # in the package's top module, with a generator that Python cannot see
    drawing_methods: tuple[str, ...] = ()
