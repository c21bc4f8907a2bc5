"""Augmentation is never frozen."""

import json
import random

import numpy as np
import pytest
import torch
from PIL import Image
from support import Images, assert_same, once_each, with_workers
from torch.utils.data import ConcatDataset, Subset
from torchvision import datasets, transforms
from torchvision.transforms import v2

from epochless import DataLoader, EpochlessWarning, cached

AUGMENT = transforms.Compose([transforms.RandomCrop(6), transforms.RandomHorizontalFlip(), transforms.ToTensor()])


def noise(seed, shape=(8, 8, 3)):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def shift(label):
    return label + torch.rand(())


def jointly(image, target):
    return AUGMENT(image), (target, torch.rand(()))


def image_folder(root, **options):
    for index in range(6):
        (root / "folder" / str(index % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(noise(index)).save(root / "folder" / str(index % 2) / f"{index}.jpg")
    return datasets.ImageFolder(root / "folder", **{"transform": AUGMENT, "target_transform": shift} | options)


def in_memory(cls, data, targets):
    """These classes check their downloads, so they are filled without their constructors."""
    dataset = cls.__new__(cls)
    datasets.VisionDataset.__init__(dataset, "unused", transform=AUGMENT, target_transform=shift)
    dataset.data, dataset.targets = data, targets
    return dataset


def voc(root, cls):
    base = root / "VOCdevkit" / "VOC2012"
    for folder in "JPEGImages", "SegmentationClass", "Annotations", "ImageSets/Segmentation", "ImageSets/Main":
        (base / folder).mkdir(parents=True)
    for index in range(6):
        Image.fromarray(noise(index)).save(base / "JPEGImages" / f"{index}.jpg")
        Image.fromarray(noise(index)).convert("P").save(base / "SegmentationClass" / f"{index}.png")
        box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>4</xmax><ymax>5</ymax></bndbox>"
        (base / "Annotations" / f"{index}.xml").write_text(
            f"<annotation><object><name>cat</name>{box}</object></annotation>"
        )
    for task in "Segmentation", "Main":
        (base / "ImageSets" / task / "train.txt").write_text("\n".join(map(str, range(6))))
    return cls(root, transforms=jointly)


def coco(root):
    pytest.importorskip("pycocotools")
    for index in range(6):
        Image.fromarray(noise(index)).save(root / f"{index}.jpg")
    images = [{"id": index, "file_name": f"{index}.jpg"} for index in range(6)]
    boxes = [{"id": index, "image_id": index, "bbox": [1, 1, 2, 3], "category_id": 1} for index in range(6)]
    (root / "coco.json").write_text(json.dumps({"images": images, "annotations": boxes}))
    return datasets.CocoDetection(root, root / "coco.json", transforms=jointly)


def wrapped_for_v2(root):
    dataset = voc(root, datasets.VOCDetection)
    dataset.transforms = v2.Compose([v2.RandomHorizontalFlip(), v2.RandomCrop(6)])
    return datasets.wrap_dataset_for_transforms_v2(dataset)


KNOWN = {
    "ImageFolder": image_folder,
    "CIFAR10": lambda root: in_memory(datasets.CIFAR10, noise(0, (6, 8, 8, 3)), list(range(6))),
    "CIFAR100": lambda root: in_memory(datasets.CIFAR100, noise(0, (6, 8, 8, 3)), list(range(6))),
    "MNIST": lambda root: in_memory(datasets.MNIST, torch.from_numpy(noise(0, (6, 8, 8))), torch.arange(6)),
    "CocoDetection": coco,
    "VOCSegmentation": lambda root: voc(root, datasets.VOCSegmentation),
    "VOCDetection": lambda root: voc(root, datasets.VOCDetection),
    "v2 wrapper": wrapped_for_v2,
}
NESTS = {
    "alone": lambda dataset: dataset,
    "nested": lambda dataset: ConcatDataset([Subset(dataset, [4, 0, -1]), Images(2), Subset(dataset, [1, 2])]),
}


def three_passes(dataset):
    torch.manual_seed(0)
    return [dataset[index] for _ in range(3) for index in range(len(dataset))]


@pytest.mark.parametrize("nest", NESTS.values(), ids=NESTS)
@pytest.mark.parametrize("make", KNOWN.values(), ids=KNOWN)
def test_known_datasets_give_what_they_give_uncached(make, nest, tmp_path):
    leaf = make(tmp_path)
    source, before = nest(leaf), dict(vars(leaf))
    cache = cached(source)
    assert_same(three_passes(cache), three_passes(source))
    assert (cache.stats().misses, cache.stats().hits) == (len(source), 2 * len(source))
    assert vars(leaf).keys() == before.keys()
    assert all(vars(leaf)[name] is before[name] for name in before)


@pytest.mark.parametrize("workers", [0, 2])
def test_an_image_folder_is_decoded_once_and_follows_a_new_transform(workers, tmp_path, log):
    def loader(path):
        log.add(path[-5])
        return datasets.folder.pil_loader(path)

    def run(dataset, loader_class):
        torch.manual_seed(1)
        batches = loader_class(dataset, 2, shuffle=True, **with_workers(workers, persistent=True))
        return batches, [*batches, *batches]

    plain, train = image_folder(tmp_path), cached(image_folder(tmp_path, loader=loader))
    ours, batches = run(train, DataLoader)
    assert_same(batches, run(plain, torch.utils.data.DataLoader)[1])
    train.transform = transforms.PILToTensor()
    assert {images.shape for images, _ in ours} == {(2, 3, 8, 8)}
    assert log.counts() == once_each(6)


@pytest.mark.parametrize("nest", [lambda dataset: dataset, lambda dataset: Subset(ConcatDataset([dataset]), [3, 1])])
def test_encoded_keeps_the_files(nest, tmp_path):
    source = nest(image_folder(tmp_path))
    cache, expected = cached(source, encoded=True), three_passes(source)
    assert_same(three_passes(cache), expected)
    files = list(tmp_path.rglob("*.jpg"))
    assert cache.stats().bytes <= (max(file.stat().st_size for file in files) + 320) * len(source)
    for file in files:
        file.unlink()
    assert_same(three_passes(cache), expected)


def test_encoded_refuses_what_it_cannot_reproduce(tmp_path):
    with pytest.raises(ValueError, match="needs a torchvision ImageFolder"):
        cached(Images(2), encoded=True)
    with pytest.raises(ValueError, match="loader="):
        cached(image_folder(tmp_path, loader=lambda path: path), encoded=True)


class Drawing:
    def __init__(self, draw, keep=True, log=None):
        self.draw, self.keep, self.log = draw, keep, log
        self.numpy, self.python, self.torch = np.random.default_rng(0), random.Random(0), torch.Generator()

    def __len__(self):
        return 40

    def __getitem__(self, index):
        drawn = self.draw(self)
        if self.log:
            self.log.add(index)
        return (index, drawn) if self.keep else index


DRAWS = [
    lambda self: torch.rand(()),
    lambda self: random.random(),
    lambda self: np.random.rand(),
    lambda self: self.numpy.random(),
    lambda self: self.python.random(),
    lambda self: torch.rand((), generator=self.torch),
    lambda self: self.python.random() < 0.5,
]


@pytest.mark.filterwarnings("ignore:Drawing draws")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("draw", DRAWS)
def test_a_source_that_is_random_throughout_is_served_uncached(draw, workers):
    def two_passes(dataset, loader_class):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        loader = loader_class(dataset, 20, **with_workers(workers))
        return [*loader, *loader]

    cache = cached(Drawing(draw))
    assert_same(two_passes(cache, DataLoader), two_passes(Drawing(draw), torch.utils.data.DataLoader))
    assert cache.stats().entries == 0


def test_allow_random_keeps_one_draw(log):
    cache = cached(Drawing(DRAWS[0], log=log), allow_random=True)
    assert_same(cache[0], cache[0])
    assert log.counts() == {"0": 1}


@pytest.mark.filterwarnings("ignore:.*changed, so its cache")
def test_the_check_starts_again_after_an_edit():
    cache = cached(Drawing(lambda self: 0))
    cache.__getitems__(range(40))
    cache.draw = DRAWS[0]
    with pytest.warns(EpochlessWarning, match="draws random numbers"):
        assert cache[0] != cache[0]
    cache.draw = lambda self: 1
    assert cache[0] == (0, 1)


class MadeOnTheGpu:
    def __init__(self, noise):
        self.noise = noise

    def __len__(self):
        return 4

    def __getitem__(self, index):
        made = torch.arange(4.0, device="cuda") * index
        return (made + torch.rand(4, device="cuda") if self.noise else made).cpu()


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::epochless.EpochlessWarning")
@pytest.mark.parametrize("noise", [False, True])
def test_loads_on_a_gpu_are_cached_but_not_their_draws(noise):
    found = []
    for dataset in MadeOnTheGpu(noise), cached(MadeOnTheGpu(noise)):
        torch.manual_seed(0)
        found.append([batch.tolist() for _ in range(3) for batch in DataLoader(dataset, 2, pin_memory=True)])
    assert found[0] == found[1]
    assert noise or dataset.stats().hits == 8
