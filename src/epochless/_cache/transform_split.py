"""Taking the transforms of known datasets out of the cached part, without touching the user's object.

A dataset is known by the function that is its `__getitem__`, not by its class: a subclass may apply
transforms in another way. Its samples are loaded from a shallow copy without transforms, and the transforms
are looked up on the original at each read.
"""

import bisect
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from epochless._watch.code import full_name
from epochless._watch.kinds import per_class


@dataclass(frozen=True)
class SplitRule:
    """How one kind of dataset applies its transforms."""

    names: tuple[str, ...]  # attributes that are None in the copy, and no part of the identity
    used: tuple[str, ...]  # if these are all None, `finish` changes nothing
    finish: Callable[[Any, Any], Any]  # (dataset, untransformed sample) -> sample


def _separately(dataset: Any, sample: Any) -> Any:
    image, target = sample
    if dataset.transform is not None:
        image = dataset.transform(image)
    return image, target if dataset.target_transform is None else dataset.target_transform(target)


def _jointly(dataset: Any, sample: Any) -> Any:
    if dataset.transforms is None:
        return sample
    image, target = dataset.transforms(*sample)
    return image, target


def _jointly_v2(dataset: Any, sample: Any) -> Any:
    return sample if dataset.transforms is None else dataset.transforms(*sample)


def _first_only(dataset: Any, sample: Any) -> Any:
    return sample if dataset.transform is None else (dataset.transform(sample[0]), *sample[1:])


def _format_rows(dataset: Any, rows: list[Any]) -> list[Any]:
    """Hugging Face's `set_transform` gets the rows as one dict of columns, and may pad them alike or drop some."""
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    chosen = dataset._format_columns
    passed_by = {name: columns.pop(name) for name in list(columns) if chosen is not None and name not in chosen}
    batch = dataset._format_kwargs["transform"](columns)
    count = len(next(iter(batch.values())))
    return [{name: values[at] for name, values in {**batch, **passed_by}.items()} for at in range(count)]


def _format_row(dataset: Any, row: Any) -> Any:
    return _format_rows(dataset, [row])[0]


def _unchanged(columns: Any) -> Any:
    return columns


_ALL = "transform", "target_transform", "transforms"
_SEPARATE = SplitRule(_ALL, _ALL[:2], _separately)
_JOINT = SplitRule(_ALL, _ALL[2:], _jointly)
# For datasets that do more to the target after its transform, which therefore stays in the cached part.
_FIRST = SplitRule(("transform", "transforms"), _ALL[:1], _first_only)
# The fingerprint is left out because each `set_transform` changes it.
_FORMATTED = SplitRule(("_format_kwargs", "_fingerprint"), ("_format_kwargs",), _format_row)

_HUGGING_FACE = "datasets.arrow_dataset.Dataset"
_FOLDER = "torchvision.datasets.folder.DatasetFolder"
_TORCHVISION = {
    _SEPARATE: """folder.DatasetFolder cifar.CIFAR10 mnist.MNIST mnist.QMNIST stanford_cars.StanfordCars stl10.STL10
        sun397.SUN397 svhn.SVHN semeion.SEMEION sbu.SBU flickr.Flickr8k flickr.Flickr30k flowers102.Flowers102
        caltech.Caltech101 caltech.Caltech256 usps.USPS inaturalist.INaturalist lfw.LFWPeople food101.Food101 dtd.DTD
        fer2013.FER2013 gtsrb.GTSRB clevr.CLEVRClassification pcam.PCAM fgvc_aircraft.FGVCAircraft
        rendered_sst2.RenderedSST2 imagenette.Imagenette lsun.LSUNClass""",
    _JOINT: """coco.CocoDetection voc.VOCSegmentation voc.VOCDetection cityscapes.Cityscapes sbd.SBDataset
        places365.Places365 kitti.Kitti oxford_iiit_pet.OxfordIIITPet""",
    _FIRST: "celeba.CelebA widerface.WIDERFace omniglot.Omniglot",
}
_KNOWN = {
    **{f"torchvision.datasets.{name}": rule for rule, names in _TORCHVISION.items() for name in names.split()},
    "torchvision.tv_tensors._dataset_wrapper.VisionDatasetTVTensorWrapper": SplitRule(_ALL, _ALL[2:], _jointly_v2),
    "timm.data.dataset.ImageDataset": _FIRST,  # a missing target skips its transform and becomes -1
}


def _reader_of(dataset: Any, method: str = "__getitem__") -> str:
    return full_name(getattr(type(dataset), method, None)).removesuffix(f".{method}")


def rule_for(dataset: Any) -> SplitRule | None:
    reader = _reader_of(dataset)
    if reader == _HUGGING_FACE:
        stock = all(_reader_of(dataset, method) == reader for method in ("__getitems__", "_getitem"))
        return _FORMATTED if stock and vars(dataset).get("_format_type") == "custom" else None
    rule = _KNOWN.get(reader)
    if rule is None or hasattr(type(dataset), "__getitems__"):
        return None
    return rule if all(name in vars(dataset) for name in rule.used) else None


def _acts_as(dataset: Any, cls: type) -> bool:
    return isinstance(dataset, cls) and all(
        getattr(type(dataset), name, None) is getattr(cls, name, None) for name in ("__getitem__", "__getitems__")
    )


def leaves(dataset: Any) -> Iterator[Any]:
    """The datasets inside any nest of `Subset` and `ConcatDataset`."""
    if _acts_as(dataset, Subset):
        yield from leaves(dataset.dataset)
    elif _acts_as(dataset, ConcatDataset):
        for member in dataset.datasets:
            yield from leaves(member)
    else:
        yield dataset


def _under_subsets(dataset: Any) -> Any:
    return _under_subsets(dataset.dataset) if _acts_as(dataset, Subset) else dataset


def transform_attributes(dataset: Any) -> dict[int, tuple[str, ...]]:
    """By the id of each dataset that has some."""
    return {id(leaf): rule.names for leaf in leaves(dataset) if (rule := rule_for(leaf))}


def locate(dataset: Any, index: Any) -> tuple[Any, Any]:
    """The leaf that holds a sample, and the sample's index there."""
    while isinstance(dataset, Subset | ConcatDataset):
        if _acts_as(dataset, Subset):
            dataset, index = dataset.dataset, dataset.indices[index]  # type: ignore[union-attr]
        elif _acts_as(dataset, ConcatDataset) and -len(dataset) <= index < len(dataset):
            ends, index = dataset.cumulative_sizes, index % len(dataset)  # type: ignore[union-attr]
            member = bisect.bisect_right(ends, index)
            dataset, index = dataset.datasets[member], index - (ends[member - 1] if member else 0)  # type: ignore[union-attr]
        else:
            break
    return dataset, index


class TransformSplitter:
    """For one read: loads untransformed samples, and finishes them."""

    def __init__(self, dataset: Any, encoded: bool) -> None:
        self._dataset, self._encoded = dataset, encoded
        self._rules: dict[int, SplitRule | None] = {}
        self._bare: dict[int, Any] = {}

    def load(self, index: Any) -> Any:
        leaf, inner = locate(self._dataset, index)
        if self._rule(leaf) is _FORMATTED and not isinstance(inner, Integral):
            return None  # a column or several rows, which `finish` reads from the source
        if id(leaf) not in self._bare:
            self._bare[id(leaf)] = self._strip(leaf)
        return self._bare[id(leaf)][inner]

    def has_no_transforms(self, indices: list[Any]) -> bool:
        """Whether `finish` would change none of these samples."""
        nested = isinstance(self._dataset, Subset | ConcatDataset)
        involved = {
            id(leaf): leaf for leaf, _ in (locate(self._dataset, index) for index in indices[: None if nested else 1])
        }
        return not self._encoded and all(
            getattr(leaf, name) is None
            for leaf in involved.values()
            if (rule := self._rule(leaf))
            for name in rule.used
        )

    def finishes_batches(self) -> bool:
        """Whether the transform takes a batch at once. A `Subset` passes a batch on whole, a `ConcatDataset` not."""
        return self._rule(_under_subsets(self._dataset)) is _FORMATTED

    def finish_batch(self, samples: list[Any]) -> list[Any]:
        return _format_rows(_under_subsets(self._dataset), samples)

    def finish(self, index: Any, sample: Any) -> Any:
        leaf, inner = locate(self._dataset, index)
        if self._rule(leaf) is _FORMATTED and not isinstance(inner, Integral):
            return leaf[inner]
        if self._encoded:
            sample = _decoder_for(leaf)(sample[0]), sample[1]
        rule = self._rule(leaf)
        return sample if rule is None else rule.finish(leaf, sample)

    def _rule(self, leaf: Any) -> SplitRule | None:
        if id(leaf) not in self._rules:
            self._rules[id(leaf)] = rule_for(leaf)
        return self._rules[id(leaf)]

    def _strip(self, leaf: Any) -> Any:
        rule = self._rule(leaf)
        if rule is None:
            return leaf
        bare = object.__new__(_without_finalizer(type(leaf)))  # copy.copy would run the class's own pickling
        vars(bare).update(vars(leaf), **dict.fromkeys(rule.names))
        if rule is _FORMATTED:
            bare._format_kwargs = {"transform": _unchanged}
        if self._encoded:
            bare.loader = _read_file
        return bare


@per_class
def _without_finalizer(cls: type) -> Any:
    """The copy's `__del__` would tidy up after the user's object while that is still in use."""
    if not hasattr(cls, "__del__"):
        return cls
    members = {"__del__": lambda self: None, "__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(cls)(cls.__name__, (cls,), members)


def check_encodable(dataset: Any) -> None:
    for leaf in leaves(dataset):
        _decoder_for(leaf)


def _decoder_for(leaf: Any) -> Callable[[bytes], Any]:
    if _reader_of(leaf) != _FOLDER or rule_for(leaf) is None:
        raise ValueError(
            f"encoded=True needs a torchvision ImageFolder, not a {type(leaf).__name__}. In a dataset of your own, "
            "return Image.open(path) without loading it: that is cached as the file's bytes."
        )
    loader = full_name(leaf.loader)
    if loader in ("torchvision.datasets.folder.default_loader", "torchvision.datasets.folder.pil_loader"):
        return _decode_with_pillow
    if loader in ("torchvision.io.image.decode_image", "torchvision.io.image.read_image"):
        return _decode_with_torchvision
    raise ValueError(
        f"encoded=True decodes the files itself, and cannot do what loader={leaf.loader!r} does with a path. "
        "Use the default loader and move the rest into the transform, or drop encoded=True."
    )


def _read_file(path: str) -> bytes:
    return Path(path).read_bytes()


def _decode_with_pillow(data: bytes) -> Any:
    from PIL import Image

    return Image.open(io.BytesIO(data)).convert("RGB")


def _decode_with_torchvision(data: bytes) -> Any:
    import torch
    from torchvision.io import decode_image

    return decode_image(torch.frombuffer(bytearray(data), dtype=torch.uint8))
