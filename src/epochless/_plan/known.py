"""Taking the transforms of known datasets out of the cached part, without touching the user's object.

A dataset is known by the function that is its `__getitem__`, not by its class: a subclass may apply
transforms in another way. Its samples are loaded from a shallow copy without transforms, and the transforms
are looked up on the original at each read.
"""

import functools
from collections.abc import Callable
from numbers import Integral
from pathlib import Path
from typing import Any

from torch.utils.data import Subset

from epochless import _libraries as libraries
from epochless._code.code import full_name
from epochless._libraries.library import Library, SplitRule
from epochless._libraries.torchvision import FOLDER
from epochless._system.signals import ignoring_failure
from epochless._watch.kinds import per_class

_DECODERS = {name: decode for library in libraries.ALL.values() for name, decode in library.decoders.items()}


def _reader_of(dataset: Any) -> str:
    return full_name(getattr(type(dataset), "__getitem__", None)).removesuffix(".__getitem__")


def library_behind(dataset: Any) -> Library:
    return libraries.ALL.get(_reader_of(dataset).partition(".")[0], libraries.UNKNOWN)


def rule_for(dataset: Any) -> SplitRule | None:
    rule = library_behind(dataset).datasets.get(_reader_of(dataset))
    return (
        rule
        if rule is not None and rule.applies(dataset) and all(name in vars(dataset) for name in rule.used)
        else None
    )


def acts_as(dataset: Any, cls: type) -> bool:
    return isinstance(dataset, cls) and all(
        getattr(type(dataset), name, None) is getattr(cls, name, None) for name in ("__getitem__", "__getitems__")
    )


def under_subsets(dataset: Any) -> Any:
    return under_subsets(dataset.dataset) if acts_as(dataset, Subset) else dataset


def loads_batches(dataset: Any) -> bool:
    """Whether to load misses through `__getitems__`."""
    inner = under_subsets(dataset)
    return bool(getattr(inner, "__getitems__", None)) and not library_behind(inner).formats_rows(inner)


def batch_transform(dataset: Any) -> Callable[[list[Any]], list[Any]] | None:
    """If the transform takes a batch at once. A `Subset` passes a batch on whole, a `ConcatDataset` not."""
    rule = rule_for(inner := under_subsets(dataset))
    return functools.partial(rule.finish_batch, inner) if rule and rule.finish_batch else None


def transforms_the_image(rule: SplitRule) -> bool:
    """Whether `transform` is given the first field of a sample, and nothing else."""
    return rule.width == 1


def transforms_the_image_alone(dataset: Any, rule: SplitRule) -> bool:
    return transforms_the_image(rule) and all(getattr(dataset, name) is None for name in rule.used[1:])


def is_one_row(rule: SplitRule, index: Any) -> bool:
    """Hugging Face takes a column's name as an index too."""
    return rule.finish_batch is None or isinstance(index, Integral)


def is_a_folder(dataset: Any) -> bool:
    return _reader_of(dataset) == FOLDER and rule_for(dataset) is not None


def has_a_stock_loader(folder: Any) -> bool:
    """Whether its sample depends on nothing but the contents of the file."""
    return full_name(folder.loader) in _DECODERS


def without_transforms(dataset: Any, rule: SplitRule, encoded: bool) -> Any:
    bare = object.__new__(_without_finalizer(type(dataset)))  # copy.copy would run the class's own pickling
    vars(bare).update(vars(dataset), **(dict.fromkeys(rule.names) | dict(rule.blanks)))
    if encoded:
        bare.loader = _read_file
    return bare


@per_class
def _without_finalizer(cls: type) -> Any:
    """The copy's `__del__` would tidy up after the user's object while that is still in use."""
    if not hasattr(cls, "__del__"):
        return cls
    members = {"__del__": lambda self: None, "__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(cls)(cls.__name__, (cls,), members)


def decoder_for(dataset: Any) -> Callable[[bytes], Any]:
    if not is_a_folder(dataset):
        raise ValueError(
            f"encoded=True needs a torchvision ImageFolder, not a {type(dataset).__name__}. In a dataset of your own, "
            "return Image.open(path) without loading it: that is cached as the file's bytes."
        )
    if not has_a_stock_loader(dataset):
        raise ValueError(
            f"encoded=True decodes the files itself, and cannot do what loader={dataset.loader!r} does with a path. "
            "Use the default loader and move the rest into the transform, or drop encoded=True."
        )
    return _DECODERS[full_name(dataset.loader)]


def can_decode(folder: Any, data: bytes) -> bool:
    decode = decoder_for(folder)
    with ignoring_failure():
        decode(data)
        return True
    return False


def _read_file(path: str) -> bytes:
    return Path(path).read_bytes()
