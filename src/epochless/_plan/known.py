"""Taking the transforms of known datasets out of the cached part, without touching the user's object.

A dataset is known by the function that is its `__getitem__`, not by its class: a subclass may apply
transforms in another way. Its samples are loaded from a shallow copy without transforms, and the transforms
are looked up on the original at each read.
"""

import io
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

from torch.utils.data import Subset

from epochless._code.code import full_name
from epochless._system.signals import ignoring_failure
from epochless._watch.kinds import per_class


@dataclass(frozen=True)
class SplitRule:
    """How one kind of dataset applies its transforms."""

    names: tuple[str, ...]  # attributes that are None in the copy, and no part of the identity
    used: tuple[str, ...]  # if these are all None, `finish` changes nothing; the first is the main transform
    finish: Callable[[Any, Any, Any], Any]  # (dataset, its main transform, untransformed sample) -> sample
    width: int = 1  # how many fields of a sample the main transform takes


def _separately(dataset: Any, transform: Any, sample: Any) -> Any:
    image, target = sample
    if transform is not None:
        image = transform(image)
    return image, target if dataset.target_transform is None else dataset.target_transform(target)


def _jointly(dataset: Any, transform: Any, sample: Any) -> Any:
    if transform is None:
        return sample
    image, target = transform(*sample)
    return image, target


def _jointly_v2(dataset: Any, transform: Any, sample: Any) -> Any:
    return sample if transform is None else transform(*sample)


def _first_only(dataset: Any, transform: Any, sample: Any) -> Any:
    return sample if transform is None else (transform(sample[0]), *sample[1:])


def _format_rows(dataset: Any, rows: list[Any]) -> list[Any]:
    """Hugging Face's `set_transform` gets the rows as one dict of columns, and may pad them alike or drop some."""
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    chosen = dataset._format_columns
    passed_by = {name: columns.pop(name) for name in list(columns) if chosen is not None and name not in chosen}
    batch = dataset._format_kwargs["transform"](columns)
    count = len(next(iter(batch.values())))
    return [{name: values[at] for name, values in {**batch, **passed_by}.items()} for at in range(count)]


def _format_row(dataset: Any, transform: Any, row: Any) -> Any:
    return _format_rows(dataset, [row])[0]


def _unchanged(columns: Any) -> Any:
    return columns


_ALL = "transform", "target_transform", "transforms"
_SEPARATE = SplitRule(_ALL, _ALL[:2], _separately)
_JOINT = SplitRule(_ALL, _ALL[2:], _jointly, width=2)
# For datasets that do more to the target after its transform, which therefore stays in the cached part.
_FIRST = SplitRule(("transform", "transforms"), _ALL[:1], _first_only)
# The fingerprint is left out because each `set_transform` changes it.
_FORMATTED = SplitRule(("_format_kwargs", "_fingerprint"), ("_format_kwargs",), _format_row, width=0)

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
    "torchvision.tv_tensors._dataset_wrapper.VisionDatasetTVTensorWrapper": SplitRule(
        _ALL, _ALL[2:], _jointly_v2, width=2
    ),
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


def acts_as(dataset: Any, cls: type) -> bool:
    return isinstance(dataset, cls) and all(
        getattr(type(dataset), name, None) is getattr(cls, name, None) for name in ("__getitem__", "__getitems__")
    )


def under_subsets(dataset: Any) -> Any:
    return under_subsets(dataset.dataset) if acts_as(dataset, Subset) else dataset


def loads_batches(dataset: Any) -> bool:
    """Whether to load misses through `__getitems__`. A Hugging Face format chooses one dtype for all the rows."""
    inner = under_subsets(dataset)
    is_formatted = _reader_of(inner) == _HUGGING_FACE and vars(inner).get("_format_type") is not None
    return bool(getattr(inner, "__getitems__", None)) and not is_formatted


def transforms_batches(dataset: Any) -> bool:
    """Whether the transform takes a batch at once. A `Subset` passes a batch on whole, a `ConcatDataset` not."""
    return rule_for(under_subsets(dataset)) is _FORMATTED


def transform_batch(dataset: Any, rows: list[Any]) -> list[Any]:
    return _format_rows(under_subsets(dataset), rows)


def transforms_the_image(rule: SplitRule) -> bool:
    """Whether `transform` is given the first field of a sample, and nothing else."""
    return rule.width == 1


def transforms_the_image_alone(dataset: Any, rule: SplitRule) -> bool:
    return transforms_the_image(rule) and all(getattr(dataset, name) is None for name in rule.used[1:])


def is_one_row(rule: SplitRule, index: Any) -> bool:
    """Hugging Face takes a column's name as an index too."""
    return rule is not _FORMATTED or isinstance(index, Integral)


def is_a_folder(dataset: Any) -> bool:
    return _reader_of(dataset) == _FOLDER and rule_for(dataset) is not None


def has_a_stock_loader(folder: Any) -> bool:
    """Whether its sample depends on nothing but the contents of the file."""
    return full_name(folder.loader) in _DECODERS


def without_transforms(dataset: Any, rule: SplitRule, encoded: bool) -> Any:
    bare = object.__new__(_without_finalizer(type(dataset)))  # copy.copy would run the class's own pickling
    vars(bare).update(vars(dataset), **dict.fromkeys(rule.names))
    if rule is _FORMATTED:
        bare._format_kwargs = {"transform": _unchanged}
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


def _decode_with_pillow(data: bytes) -> Any:
    from PIL import Image

    return Image.open(io.BytesIO(data)).convert("RGB")


def _decode_with_torchvision(data: bytes) -> Any:
    import torch
    from torchvision.io import decode_image

    return decode_image(torch.frombuffer(bytearray(data), dtype=torch.uint8))


_DECODERS = {
    "torchvision.datasets.folder.default_loader": _decode_with_pillow,
    "torchvision.datasets.folder.pil_loader": _decode_with_pillow,
    "torchvision.io.image.decode_image": _decode_with_torchvision,
    "torchvision.io.image.read_image": _decode_with_torchvision,
}
