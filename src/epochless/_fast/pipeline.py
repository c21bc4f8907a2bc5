"""Running a pipeline: each step in its fast form where it has one that takes the image, and otherwise as it is."""

import functools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from epochless._codec import arrays, images
from epochless._codec.batch import gather
from epochless._codec.batch.chunked_collate import Deferred
from epochless._codec.batch.gather import Allocate
from epochless._fast import by_name, catalogue, containers, draws, loading, pixels, presets
from epochless._fast.pixels import PIL, Pixels

if TYPE_CHECKING:
    from epochless._fast.geometry import FastStep
    from epochless._fast.picture import Picture

# Calls a step that has no fast form, and follows the image into it. The hook puts its own function here.
follow: Callable[[Any, Any], Any] = lambda step, value: step(value)  # noqa: E731

_ONE_BY_ONE = draws.Draws()
_can_be_batched = functools.cache(draws.can_be_batched)


def flattened(steps: Iterable[Any]) -> Iterator[Any]:
    """With the steps of each `Compose` in its place, if calling that does no more than to run them."""
    for given in steps:
        if catalogue.name_of_form(type(given)) is not None:
            yield given
            continue
        step = presets.opened(given)
        held = vars(step) if catalogue.is_a_compose(type(step)) else {}
        is_hooked = held.get("_forward_hooks") or held.get("_forward_pre_hooks") or "forward" in held
        if type(inside := held.get("transforms")) in (list, tuple) and inside and not is_hooked:
            yield from flattened(inside) if catalogue.is_stock(type(step)) else [step]
        else:
            yield step


def may_be_fast(pipeline: Any) -> bool:
    """By its classes alone, so that entries have one form with Numba and without."""
    pipeline = presets.opened(pipeline)
    inside = vars(pipeline).get("transforms") if catalogue.is_a_compose(type(pipeline)) else None
    if type(inside) in (list, tuple):
        return any(map(may_be_fast, inside or ()))
    return catalogue.name_of_form(type(pipeline)) is not None or by_name.ending_of(pipeline) is not None


def prepare(pipeline: Any) -> list[tuple[Any, bool]]:
    """Check its steps now, so that forked workers need not. Returns each, and whether it has a fast form."""
    catalogue.refresh()
    by_name.rest_of(pipeline, 0, False)
    for inner in filter(containers.is_one, flattened([pipeline])):
        for step in inner.transforms:
            prepare(step)
    return [(step, catalogue.fast_form(step) is not None) for step in flattened([pipeline])]


def real(value: Any) -> Any:
    return value.real() if isinstance(value, Pixels | Deferred) else value


def image_of(value: Any) -> Any:
    """Like `real`, for a variable that may hold a deferred result."""
    return value.real() if type(value) is Pixels else value


def takes(step: Any, value: Any) -> bool:
    """Whether `call` would do more than to call it."""
    if type(step) in (types.FunctionType, types.MethodType) or pixels.kind_of(value) is None:
        return False
    if catalogue.is_a_compose(type(inner := presets.opened(step))):
        return next(flattened([step])) is not inner
    return catalogue.fast_form(step) is not None


def call(pipeline: Any, value: Any, defer: bool = False, waits: bool | None = None) -> Any:
    """`pipeline(value)`. With `defer`, the result goes nowhere but into a default batch, and may be a `Deferred`."""
    return run([pipeline], value, defer, waits)


def call_by_name(pipeline: Any, defer: bool, /, **kwargs: Any) -> Any:
    """`pipeline(**kwargs)`. With `defer`, the result's image goes nowhere but into a default batch."""
    return follow(by_name.rest_of(pipeline, 0, defer) or functools.partial(_by_name, pipeline), kwargs)


def _by_name(pipeline: Any, kwargs: dict[str, Any]) -> Any:
    return pipeline(**kwargs)


def run(steps: Iterable[Any], value: Any, defer: bool, waits: bool | None = None) -> Any:
    """Each step in turn. With `waits`, the result goes to code that we follow."""
    value = begin(steps, value, defer)
    if defer and isinstance(value, Deferred) and value.may_defer:
        return value
    return _waiting(value) if (images.may_wait.get() if waits is None else waits) else real(value)


def _waiting(value: Any) -> Any:
    if isinstance(value, Deferred):
        return value.waiting()  # type: ignore[attr-defined]
    return value.real(True) if type(value) is Pixels else value


def begin(steps: Iterable[Any], value: Any, defer: bool = False) -> Any:
    """The result may be a `Deferred`, which further steps, `real` and `pack` take. One that is given is changed."""
    steps = list(flattened(steps))
    forms = list(map(catalogue.fast_form, steps))
    if type(value) is Pixels and value.made is not None:
        value = value.made
    for at, step in enumerate(steps):
        fast = forms[at]
        picture = None if fast is None else _picture_for(fast, value)
        if fast and picture and _may_take(fast, picture, forms[at + 1 :], defer) and fast.apply(picture, _ONE_BY_ONE):
            value = value if picture.is_foreign else picture
            continue
        if not loading.has_kernels():
            value = step(real(value))
        elif containers.is_one(step):
            value = containers.through(step, value, _begin_one)
        else:
            value = follow(step, _waiting(value))
        if fast is None:
            forms[at + 1 :] = map(catalogue.fast_form, steps[at + 1 :])  # it may have edited them
    return value


def _begin_one(step: Any, value: Any) -> Any:
    return begin([step], value)


def pack(value: Any) -> Any:
    """The form in which an entry holds it."""
    packed: Any = getattr(value, "packed", None) if isinstance(value, Deferred) else None
    return (packed and packed()) or pixels.pack(real(value))


def for_a_batch(steps: Iterable[Any], kind: str, array: Any) -> Callable[[Allocate], torch.Tensor] | None:
    """What makes the default batch of these images in one go, if the steps draw alike for each. This draws nothing."""
    forms = list(map(catalogue.fast_form, flattened(steps)))
    if not forms or None in forms or not _can_be_batched():
        return None
    from epochless._fast.picture import Picture

    def through(some: Any, numbers: draws.Draws) -> "Picture | None":
        picture = Picture.of(Pixels(kind, some, None))
        is_done = picture and all(fast and fast.takes(picture) and fast.apply(picture, numbers) for fast in forms)
        return picture if is_done and picture and picture.may_defer else None

    def make(allocate: Allocate) -> torch.Tensor:
        picture = through(array, draws.BatchDraws(rehearsal.limits, len(array)))
        assert picture is not None
        batch = gather.empty((len(array), *picture.shape), picture.dtype, allocate)
        picture.write(arrays.elements_of(batch))
        return batch

    return make if through(array[:1], rehearsal := draws.Rehearsal()) else None


def _picture_for(fast: "FastStep", value: Any) -> "Picture | None":
    if isinstance(value, Deferred):
        return value  # type: ignore[return-value]
    from epochless._fast.picture import Picture

    is_free = type(value) is Pixels or (images.is_image(value) and images.waiting_in(value) is not None)
    return Picture.of(value) if is_free or fast.is_worth_a_copy(value) else None


def _may_take(fast: "FastStep", picture: "Picture", later: list["FastStep | None"], defer: bool) -> bool:
    """A crop of a tensor is a view, whose strides a picture does not keep. So nothing may look at them."""
    if picture.patch is not None or not fast.takes(picture):
        return False
    if fast.keeps_layout or picture.form.kind == PIL:
        return True
    return defer and all(each is not None and not each.reads_layout for each in later)
