"""Run by test_with_timm_and_monai.py."""

import albumentations
import monai
import numpy as np
import torch
from monai.data import MetaTensor, list_data_collate
from PIL import Image
from ranks import same
from timm.data import ImageDataset, create_loader
from torch.utils import data

from epochless import DataLoader, cached


def images(folder):
    for number in range(8):
        (folder / "images" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(number).integers(256, size=(24, 24, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / "images" / str(number % 2) / f"{number}.png")
    return str(folder / "images")


def jitter(image):
    return torch.tensor(np.array(image)) + torch.rand(())


def timm_transform_is_lifted(folder):
    plain = ImageDataset(images(folder), transform=jitter, target_transform=lambda target: target + 10)
    plain.reader.samples[0] = plain.reader.samples[0][0], None
    ours, passes = cached(plain), []
    for seed in range(2):
        torch.manual_seed(seed)
        expected = [plain[index] for index in range(8)]
        torch.manual_seed(seed)
        passes.append([ours[index] for index in range(8)])
        torch.testing.assert_close(passes[-1], expected, rtol=0, atol=0)
    assert not torch.equal(passes[0][0][0], passes[1][0][0])
    assert plain.transform is jitter
    ours.transform = lambda image: image.size
    same(ours[0], ((24, 24), -1))
    same((ours.stats().misses, ours.stats().hits), (8, 9))


def timm_loader_is_taken_over(folder, prefetcher):
    def make(dataset):
        options = {"is_training": True, "num_workers": 1, "use_prefetcher": prefetcher, "device": torch.device("cpu")}
        return create_loader(dataset, (3, 16, 16), batch_size=4, **options)

    def two_passes(loader):
        torch.manual_seed(0)
        return [batch for _ in range(2) for batch in loader]

    expected = two_passes(make(ImageDataset(images(folder))))
    dataset = cached(ImageDataset(images(folder)))
    loader = make(dataset)
    if prefetcher:
        loader.loader = DataLoader.from_loader(loader.loader)
    else:
        loader = DataLoader.from_loader(loader)
    torch.testing.assert_close(two_passes(loader), expected, rtol=0, atol=0)
    create_loader(
        dataset, (3, 8, 8), batch_size=4, num_workers=1, use_prefetcher=prefetcher, device=torch.device("cpu")
    )
    same([batch[0].shape[-1] for batch in loader], [8, 8])
    same(dataset.stats().misses, 8)


class Scans(data.Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        affine = torch.diag(torch.tensor([index + 1.0, 2, 3, 1], dtype=torch.float64))
        image = MetaTensor(torch.rand(1, 32, 32, 32, generator=torch.Generator().manual_seed(index)), affine)
        image.meta["filename_or_obj"] = f"{index}.nii"
        return {"image": monai.transforms.Flip(0)(image), "label": index}


def described(sample):
    image = sample["image"]
    operations = image.applied_operations[0] if image.is_batch else image.applied_operations
    meta = image.affine.tolist(), image.meta["filename_or_obj"], [operation["class"] for operation in operations]
    return type(image), image.is_batch, *meta, image.as_tensor().sum().item()


def meta_tensors_keep_their_metadata(folder):
    plain = Scans()
    ours = cached(plain, directory=folder / "cache")
    for _ in range(2):
        same(described(ours[3]), described(plain[3]))
        ours[3]["image"].meta["filename_or_obj"] = "edited"
    for collate in None, list_data_collate:
        expected = list(map(described, data.DataLoader(plain, batch_size=8, collate_fn=collate)))
        for dataset, workers in (plain, 1), (ours, 1), (ours, 1), (ours, 0):
            loader = DataLoader(dataset, batch_size=8, collate_fn=collate, num_workers=workers)
            same(list(map(described, loader)), expected)
    same(ours.stats().misses, 16)


class Augmented(data.Dataset):
    def __init__(self):
        self.noise = monai.transforms.Compose([monai.transforms.RandGaussianNoise(prob=1)])
        self.crop = albumentations.Compose([albumentations.RandomCrop(1, 1)])

    def __len__(self):
        return 8

    def __getitem__(self, index):
        crop = self.crop(image=np.arange(10**6, dtype=np.float32).reshape(1000, 1000, 1))["image"]
        return self.noise(torch.zeros(1, 1)).item(), crop.item()


def seed_reaches_their_transforms(folder):
    runs = [list(DataLoader(Augmented(), collate_fn=list, seed=1, num_workers=workers)) for workers in (0, 2)]
    same(runs[0], runs[1])
    same([len({batch[0][field] for batch in runs[0]}) for field in (0, 1)], [8, 8])


PIPELINE = albumentations.Compose([albumentations.RandomCrop(1, 1)])


def crop_with_the_scripts_pipeline(image):
    return PIPELINE(image=image)["image"].item()


def seed_reaches_a_script_level_pipeline(folder):
    def run(**workers):
        cache = cached(
            [np.arange(10**6, dtype=np.float32).reshape(1000, 1000, 1)] * 4, after=crop_with_the_scripts_pipeline
        )
        with DataLoader(cache, None, seed=0, **workers) as loader:
            return list(loader.steps(12))

    expected = run()
    same(len(set(expected)), 12)
    same(run(num_workers=2, multiprocessing_context="fork"), expected)
    same(run(num_workers=1, multiprocessing_context="spawn"), expected)


def monais_loader_takes_a_cache(folder):
    def run(dataset, workers):
        torch.manual_seed(0)
        loader = monai.data.DataLoader(dataset, batch_size=2, num_workers=workers)
        return [batch.tolist() for _ in range(2) for batch in loader]

    items, steps = [torch.arange(4.0).reshape(1, 2, 2) * n for n in range(1, 5)], monai.transforms
    for workers in 0, 1:
        fixed = monai.data.Dataset(items, steps.Compose([steps.ScaleIntensity()]))
        cache = cached(fixed)
        same((run(cache, workers), cache.stats().misses), (run(fixed, workers), 4))
        noise = steps.Compose([steps.RandGaussianNoise(1.0)])
        same(run(cached(items, after=noise), workers), run(monai.data.Dataset(items, noise), workers))
