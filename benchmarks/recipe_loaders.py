"""Who loads a recipe. Each function takes one, and returns something that yields an epoch's images and labels."""

import copy
import functools
import importlib

import numpy as np
import torch
from torchvision import transforms

from .contenders import Passes
from .harness import Skipped, scratch_folder
from .recipes import MEAN, STD

WORKERS = 2
MEAN_255, STD_255 = 255 * np.array(MEAN), 255 * np.array(STD)
REMEDIES = {
    "nvidia.dali": "run `pip install nvidia-dali-cuda120`, which needs Linux and no GPU",
    "ffcv": "run `apt-get install g++ pkg-config libopencv-dev libturbojpeg0-dev`, then `make bench` again",
}


def options(recipe):
    return {"batch_size": recipe.batch_size, "shuffle": True, "num_workers": WORKERS, "persistent_workers": True}


def torch_loader(recipe):
    return torch.utils.data.DataLoader(recipe.dataset, **options(recipe))


def epochless_loader(recipe):
    from epochless import DataLoader, cached

    return DataLoader(cached(recipe.dataset), **options(recipe))


def dali_loader(recipe):
    """Decodes in every epoch, and crops within the decoder or the resize. Batches skip its torch iterator's copy."""
    from nvidia.dali import fn, pipeline_def

    @pipeline_def(batch_size=recipe.batch_size, num_threads=WORKERS, device_id=None)
    def graph():
        paths = [path for path, _ in recipe.dataset.samples]
        jpegs, labels = fn.readers.file(files=paths, labels=recipe.labels, shuffle_after_epoch=True)
        if recipe.name == "train":
            images = fn.decoders.image_random_crop(jpegs, random_area=[0.08, 1], random_aspect_ratio=[3 / 4, 4 / 3])
            images, mirror = fn.resize(images, size=[224, 224]), fn.random.coin_flip()
        else:
            images, mirror = fn.resize_crop_mirror(fn.decoders.image(jpegs), resize_shorter=256, crop=[224, 224]), 0
        normalise = {"mean": MEAN_255.tolist(), "std": STD_255.tolist(), "output_layout": "CHW"}
        return fn.crop_mirror_normalize(images, mirror=mirror, **normalise), labels

    pipeline = graph()
    pipeline.build()

    def one_pass():
        for _ in range(len(recipe) // recipe.batch_size):
            yield [torch.from_dlpack(output.as_tensor()) for output in pipeline.run()]

    return Passes(one_pass)


def ffcv_loader(recipe):
    """Writes raw pixels to a file, for `val` already resized and cropped. Batches stay channels-last in memory."""
    from ffcv import transforms as steps
    from ffcv.fields import IntField, RGBImageField, decoders
    from ffcv.loader import Loader, OrderOption
    from ffcv.writer import DatasetWriter

    source, path = copy.copy(recipe.dataset), str(scratch_folder() / "images.beton")
    source.transform = transforms.Compose(source.transform.transforms[:2]) if recipe.name == "val" else None
    fields = {"image": RGBImageField(write_mode="raw"), "label": IntField()}
    DatasetWriter(path, fields, num_workers=WORKERS).from_indexed_dataset(source)
    image = {
        "train": [decoders.RandomResizedCropRGBImageDecoder((224, 224)), steps.RandomHorizontalFlip()],
        "val": [decoders.SimpleRGBImageDecoder()],
        "cifar": [decoders.SimpleRGBImageDecoder(), steps.RandomTranslate(4), steps.RandomHorizontalFlip()],
    }[recipe.name]
    image += [steps.NormalizeImage(MEAN_255, STD_255, np.float32), steps.ToTensor(), steps.ToTorchImage()]
    pipelines = {"image": image, "label": [decoders.IntDecoder(), steps.ToTensor()]}
    loader = Loader(path, recipe.batch_size, WORKERS, os_cache=True, order=OrderOption.RANDOM, pipelines=pipelines)
    # It allocates its batch buffers anew in each epoch, which would count against it in epochs as short as these.
    loader.graph.allocate_memory = functools.cache(loader.graph.allocate_memory)
    return loader


LOADERS = {
    "torch": (torch_loader, "torch"),
    "epochless": (epochless_loader, "epochless"),
    "dali": (dali_loader, "nvidia.dali"),
    "ffcv": (ffcv_loader, "ffcv"),
}


def prepare(name):
    """The contender's function, with its import done, so that it is not timed."""
    function, module = LOADERS[name]
    try:
        importlib.import_module(module)
    except (ImportError, OSError) as error:
        if module not in REMEDIES:
            raise
        raise Skipped(f"{error}; {REMEDIES[module]}") from None
    return function
