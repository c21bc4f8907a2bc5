"""torchvision."""

import io
from typing import Any

import torch

from epochless._libraries.decoding import encoder, is_a_path, whole
from epochless._libraries.library import IMAGE_ONLY, Compose, Library, SplitRule

FOLDER = "torchvision.datasets.folder.DatasetFolder"

_DECODERS = "read_image", "decode_image", "decode_jpeg", "decode_png", "decode_webp"
_FIXED = """Resize CenterCrop Pad Grayscale RGB ToTensor PILToTensor ToImage ToPILImage ToPureTensor ToDtype
    ConvertImageDtype Normalize""".split()  # noqa: SIM905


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


_ALL = "transform", "target_transform", "transforms"
_SEPARATE = SplitRule(_ALL, _ALL[:2], _separately)
_JOINT = SplitRule(_ALL, _ALL[2:], _jointly, width=2)
_DATASETS = [
    (
        _SEPARATE,
        """folder.DatasetFolder cifar.CIFAR10 mnist.MNIST mnist.QMNIST stanford_cars.StanfordCars stl10.STL10
        sun397.SUN397 svhn.SVHN semeion.SEMEION sbu.SBU flickr.Flickr8k flickr.Flickr30k flowers102.Flowers102
        caltech.Caltech101 caltech.Caltech256 usps.USPS inaturalist.INaturalist lfw.LFWPeople food101.Food101 dtd.DTD
        fer2013.FER2013 gtsrb.GTSRB clevr.CLEVRClassification pcam.PCAM fgvc_aircraft.FGVCAircraft
        rendered_sst2.RenderedSST2 imagenette.Imagenette lsun.LSUNClass""",
    ),
    (
        _JOINT,
        """coco.CocoDetection voc.VOCSegmentation voc.VOCDetection cityscapes.Cityscapes sbd.SBDataset
        places365.Places365 kitti.Kitti oxford_iiit_pet.OxfordIIITPet""",
    ),
    (IMAGE_ONLY, "celeba.CelebA widerface.WIDERFace omniglot.Omniglot"),
]
_WRAPPER = "torchvision.tv_tensors._dataset_wrapper.VisionDatasetTVTensorWrapper"


def _decode_with_pillow(data: bytes) -> Any:
    from PIL import Image

    return Image.open(io.BytesIO(data)).convert("RGB")


def _decode_with_torchvision(data: bytes) -> Any:
    from torchvision.io import decode_image

    return decode_image(torch.frombuffer(bytearray(data), dtype=torch.uint8))


def _is_a_file(value: Any) -> bool:
    return is_a_path(value) or (type(value) is torch.Tensor and value.dtype is torch.uint8 and value.ndim == 1)


_DECODE = whole(_is_a_file, allows=lambda *args, **kwargs: len(args) < 3 and "device" not in kwargs)


def _draws(cls: type) -> bool | None:
    is_a_step = cls.__name__ not in ("Compose", "InterpolationMode", "StandardTransform")
    return is_a_step if ".transforms" in cls.__module__ else None


class _Compose(Compose):
    def takes(self, pipeline: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        return not kwargs and (len(args) == 1 or (len(args) > 1 and isinstance(pipeline, torch.nn.Module)))


LIBRARIES = [
    Library(
        "torchvision",
        datasets={
            **{f"torchvision.datasets.{name}": rule for rule, names in _DATASETS for name in names.split()},
            _WRAPPER: SplitRule(_ALL, _ALL[2:], _jointly_v2, width=2),
        },
        decoders={
            "torchvision.datasets.folder.default_loader": _decode_with_pillow,
            "torchvision.datasets.folder.pil_loader": _decode_with_pillow,
            "torchvision.io.image.decode_image": _decode_with_torchvision,
            "torchvision.io.image.read_image": _decode_with_torchvision,
        },
        readers={
            **{f"torchvision.io.image.{name}": _DECODE for name in _DECODERS},
            **{f"torchvision.io.image.encode_{name}": encoder for name in ("jpeg", "png")},
        },
        is_fixed_class=lambda cls: cls.__name__ in _FIXED,
        draws=_draws,
        compose=_Compose(),
    )
]
