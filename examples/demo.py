"""Compares epochless with torch's loader on a folder of images: on common recipes, then training a small CNN.

Both trainings get the same model, images, augmentation, steps and workers. Halfway, the augmentation changes: torch's
workers have to be replaced for that, and ours follow while they run.
"""

import argparse
import contextlib
import dataclasses
import importlib.util
import random
import sys
import tempfile
import time
from pathlib import Path

import demo_recipes
import psutil
import torch
from PIL import Image
from torch import nn
from torchvision import transforms
from torchvision.datasets import ImageFolder
from tqdm import tqdm

from epochless import DataLoader, cached

PHOTOGRAPHS = ("astronaut.png", "chelsea.png", "coffee.png", "ihc.png", "motorcycle_left.png", "rocket.jpg")
LAYOUT = "The folder needs one subfolder of images per class, such as cats/1.jpg and dogs/1.jpg."
WORKERS = 2
# A folder is sampled down to what one core decodes in this time, so that the demo stays under a minute.
DECODE_SECONDS = 1


class BadImages(Exception):
    pass


@dataclasses.dataclass
class Speed:
    """Samples a second."""

    training: float
    loading: float


def make_photo_crops(root, count):
    """Writes JPEG crops of the photographs that scikit-image ships, with one class per photograph."""
    package = importlib.util.find_spec("skimage")
    if package is None:
        raise BadImages("The default images need scikit-image. Install it, or name a folder of your own.")
    generator = random.Random(0)
    for name in PHOTOGRAPHS:
        photograph = Image.open(Path(package.origin).parent / "data" / name).convert("RGB")
        folder = root / Path(name).stem
        folder.mkdir()
        for number in range(count // len(PHOTOGRAPHS)):
            left, top = generator.randint(0, photograph.width - 256), generator.randint(0, photograph.height - 256)
            size = generator.randint(300, 500), generator.randint(260, 400)
            crop = photograph.resize(size, Image.Resampling.BILINEAR, (left, top, left + 256, top + 256))
            crop.save(folder / f"{number}.jpg", quality=90)


def check_readable(path):
    try:
        with Image.open(path) as image:
            image.load()
    except OSError as error:
        raise BadImages(f"{path} cannot be read as an image ({error}).") from None


def open_folder(root, most):
    if not root.is_dir():
        raise BadImages(f"{root} {'is not a folder' if root.exists() else 'does not exist'}. {LAYOUT}")
    try:
        folder = ImageFolder(root, allow_empty=True)
    except FileNotFoundError:
        raise BadImages(f"{root} has no subfolders. {LAYOUT}") from None
    except OSError as error:
        raise BadImages(f"{root} cannot be read ({error}).") from None
    if not folder.samples:
        raise BadImages(f"The subfolders of {root} hold no images. {LAYOUT}")

    # Reading each chosen file here also finds broken ones, and spares the first run a cold disk.
    chosen, found, start = [], len(folder), time.perf_counter()
    for path, label in random.Random(0).sample(folder.samples, min(most, found)):
        check_readable(path)
        chosen.append((path, label))
        if time.perf_counter() - start > DECODE_SECONDS:
            break
    folder.samples = folder.imgs = chosen
    folder.targets = [label for _, label in chosen]
    print(f"Using {len(chosen):,} of {found:,} images, in {len(set(folder.targets))} classes.")
    return folder


def augmentation(size, smallest_share):
    crop = transforms.RandomResizedCrop(size, scale=(smallest_share, 1))
    return transforms.Compose(
        [transforms.Resize(48), crop, transforms.RandomHorizontalFlip(), transforms.PILToTensor()]
    )


STRONG, GENTLE = augmentation(24, 0.3), augmentation(32, 0.8)


class Trainer:
    def __init__(self, classes):
        torch.manual_seed(0)
        self.model = nn.Sequential(
            *(nn.Conv2d(3, 16, 3, stride=2), nn.BatchNorm2d(16), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, stride=2), nn.BatchNorm2d(32), nn.ReLU()),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, classes)),
        )
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01)
        self.samples = 0

    def step(self, images, labels):
        loss = nn.functional.cross_entropy(self.model(images / 255), labels)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.samples += len(labels)
        return loss.item()

    def train(self, batches, bar):
        """Returns the width of the last batch's images."""
        for images, labels in batches:
            bar.set_postfix(loss=f"{self.step(images, labels):.2f}", refresh=False)
            bar.update()
        return images.shape[-1]


def loading_speed(loader):
    start = time.perf_counter()
    return sum(len(labels) for _, labels in loader) / (time.perf_counter() - start)


def descendants():
    return {child.pid for child in psutil.Process().children(recursive=True)}


def run_torch(folder, options, passes):
    trainer, start = Trainer(len(folder.classes)), time.perf_counter()
    with tqdm(desc="torch    ", total=passes * len(torch.utils.data.DataLoader(folder, **options))) as bar:
        for transform in (STRONG, GENTLE):
            folder.transform = transform
            loader = torch.utils.data.DataLoader(folder, **options)  # only new workers see the new transform
            for _ in range(passes // 2):
                trainer.train(loader, bar)
    return Speed(trainer.samples / (time.perf_counter() - start), loading_speed(loader))


def run_epochless(folder, options, passes):
    trainer, start = Trainer(len(folder.classes)), time.perf_counter()
    folder.transform = STRONG
    train = cached(folder)
    with DataLoader(train, **options) as loader:
        half = passes // 2 * len(loader)
        with tqdm(desc="epochless", total=2 * half) as bar:
            before, workers = trainer.train(loader.steps(half), bar), descendants()
            train.transform = GENTLE
            after = trainer.train(loader.steps(half), bar)
        training = trainer.samples / (time.perf_counter() - start)
        who = "the same" if descendants() == workers else "other"
        print(f"\nHalfway, the crops went from {before} to {after} pixels, made by {who} workers.")
        print(f"The cache decoded {train.stats().misses:,} images to deliver {trainer.samples:,}.")
        loader.reset()
        return Speed(training, loading_speed(loader))


def compare(folder, batch_size, passes):
    torch.set_num_threads(1)  # the workers need the other cores
    # torch sets itself up during its first step; neither run should pay for that.
    Trainer(2).step(torch.zeros(2, 3, 32, 32), torch.zeros(2, dtype=torch.long))
    options = {"batch_size": batch_size, "shuffle": True, "num_workers": WORKERS, "persistent_workers": True}
    demo_recipes.compare(folder, options)
    print()
    theirs, ours = run_torch(folder, options, passes), run_epochless(folder, options, passes)

    print(f"\n{'samples/s':<44}{'torch':>8}{'epochless':>12}")
    for title, their_rate, our_rate in (
        (f"training, all {passes} passes, start-up included", theirs.training, ours.training),
        ("loading alone, one more pass", theirs.loading, ours.loading),
    ):
        print(f"{title:<44}{their_rate:>8,.0f}{our_rate:>12,.0f}{our_rate / their_rate:>8.1f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", nargs="?", help="your images, one subfolder per class (default: crops of photographs)"
    )
    parser.add_argument("--tiny", action="store_true", help="a few images and steps: too few for a fair comparison")
    arguments = parser.parse_args()
    images, batch_size, passes = (48, 8, 2) if arguments.tiny else (768, 64, 8)
    try:
        with contextlib.ExitStack() as stack:
            if arguments.folder:
                root = Path(arguments.folder)
                with contextlib.suppress(RuntimeError):  # an unknown ~user is reported as a missing folder
                    root = root.expanduser()
            else:
                root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="epochless-demo-")))
                make_photo_crops(root, images)
            compare(open_folder(root, images), batch_size, passes)
    except BadImages as error:
        sys.exit(f"demo: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
