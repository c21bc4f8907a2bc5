"""Random pipelines and images, and the datasets that hold them."""

import copy
import pickle
import random

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps
from torchvision import datasets, transforms, tv_tensors
from torchvision.transforms import InterpolationMode, v2

MODES = "1", "P", "LA", "RGBA", "CMYK", "YCbCr", "I", "F", "I;16"
FILTERS = [InterpolationMode[name] for name in ["NEAREST", "BILINEAR", "BILINEAR", "BICUBIC", "BICUBIC", "LANCZOS"]]


def noise(height, width, mode="RGB", seed=0):
    image = Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))
    image = image.convert("L").convert("I").convert(mode) if mode == "I;16" else image.convert(mode)
    image.info["seed"] = seed
    return image


def images(draw, alike):
    def side():
        return draw.choice([1, 2, 3, 12, 12, draw.randint(4, 40), draw.randint(4, 40), draw.randint(40, 200)])

    if alike:
        size, mode = (draw.choice([12, 17]), draw.choice([12, 20])), draw.choice(["RGB", "RGB", "L"])
        return [noise(*size, mode, seed) for seed in range(draw.choice([9, 10]))]
    sizes = [(side(), side()) for _ in range(7)] + [(draw.choice([199, 200, 201, 450]), 2)]
    return [noise(*size, draw.choice(["RGB"] * 5 + ["L"] * 3 + [draw.choice(MODES)]), 1) for size in sizes]


class OwnFlip(transforms.RandomHorizontalFlip):
    def forward(self, image):
        return transforms.functional.vflip(super().forward(image))


def strides_of(tensor):
    """Along a side of 1, or in an empty tensor, a stride means nothing."""
    return [step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1 and tensor.numel()]


def peek(image):
    """Its draws depend on all that an unknown step could see."""
    seen = strides_of(image) if isinstance(image, torch.Tensor) else sorted(getattr(image, "info", ()))
    torch.rand(sum(map(ord, repr((type(image).__name__, seen)))) % 7)
    return image


def geometry(draw, T, resizes):
    def size():
        return draw.choice([12, (12, 12), (12, 20), draw.randint(1, 30), [draw.randint(1, 30), draw.randint(1, 30)]])

    def sides():
        return draw.choice([2, 4, 0, [3], (1, 5), (0, 2, 3, 14), -1, (1, 2, 3, 4)])

    def border():
        mode = draw.choice(["constant"] * 3 + ["edge", "reflect", "symmetric"])
        return {"fill": draw.choice([0, 0, 0, 200, (1, 2, 3), 7.5, (9,)]), "padding_mode": mode}

    def how():
        return {"interpolation": draw.choice(FILTERS), "antialias": draw.choice([True, True, True, None, False])}

    plain = [
        lambda: T.RandomHorizontalFlip(draw.choice([0.5, 0.5, 0.3, 0, 1])),
        lambda: T.RandomVerticalFlip(),
        lambda: T.CenterCrop(size()),
        lambda: T.Pad(sides(), **border()),
        lambda: T.RandomCrop(size(), draw.choice([None, sides()]), draw.random() < 0.7, **border()),
        lambda: T.RandomCrop(12, padding=4),
    ]
    resizing = [
        lambda: T.Resize(size(), **how()),
        lambda: T.Resize(draw.randint(1, 30), max_size=draw.randint(20, 40), **how()),
        lambda: T.RandomResizedCrop(size(), **how()),
        lambda: T.RandomResizedCrop(size(), scale=(0.7, 1.2), ratio=draw.choice([(1, 1), (0.2, 0.4)]), **how()),
    ]
    return draw.choice(plain + resizing * 2 * resizes)()


def unknown(draw, T):
    choices = [T.ColorJitter(0.3, 0.3), T.RandAugment(), T.Lambda(peek), T.Lambda(peek), OwnFlip(), T.Grayscale()]
    return draw.choice(choices) if draw.random() < 0.3 else wrapped(draw, T, modern(draw, T))


def modern(draw, T):
    how = {"interpolation": draw.choice(FILTERS[:4]), "fill": draw.choice([0, 128, (1, 2, 3)])}
    choices = [
        lambda: T.ColorJitter(0.9, 0.9, 0.9, draw.choice([0.1, 0.5])),
        lambda: T.RandAugment(3, draw.randint(0, 30), **how),
        lambda: T.TrivialAugmentWide(**how),
        lambda: T.AutoAugment(**how),
        lambda: T.RandomRotation(draw.choice([30, (90, 90), (180, 180)]), expand=draw.random() < 0.5, **how),
        lambda: T.RandomAffine(40, (0.3, 0.3), (0.5, 2), 20, **how),
        lambda: T.GaussianBlur(draw.choice([3, (5, 3), 9])),
        lambda: T.RandomGrayscale(0.7),
        lambda: T.RandomChoice([T.RandomSolarize(99), T.RandomPosterize(3), T.RandomInvert(), T.RandomEqualize()]),
        lambda: T.RandomOrder([T.RandomAutocontrast(), T.RandomAdjustSharpness(1.7)]),
        lambda: by_hand,
        lambda: by_hand,
    ]
    return draw.choice(choices)()


class Preset:
    def __init__(self, step):
        self.step = step

    def __call__(self, image):
        return transforms.Compose([self.step, peek])(image)


def wrapped(draw, T, step):
    return draw.choice([step, step, T.RandomApply([step], 0.8), Preset(step), T.Lambda(lambda image: step(image))])


def by_hand(image):
    """As users write with Pillow, also in place and with bad arguments."""
    width, height = image.size
    number, choice = random.uniform(-1, 3), random.choice
    box = [random.randint(-1, side // 2) for side in image.size] + [
        random.randint(side // 2, side + 1) for side in image.size
    ]
    matrix = choice([1, number]), choice([0, number]), choice([0, 2, -number]), choice([0, 0.2]), 1, choice([0, number])
    action = random.randrange(16)
    if action == 0:
        other = image.copy()
        other.paste(7, (0, 0, 2, 2))
        return Image.blend(other, image, number)
    if action == 1:
        image = image.transpose(random.randrange(7))
        image.thumbnail((9, 9))
    elif action == 2:
        ImageDraw.Draw(image := image.crop(box)).line((0, 0, 5, 5), 200)
    elif action == 3:
        return image.filter(ImageFilter.GaussianBlur(choice([number, 0, 1, (1, 2), 4.4])))
    elif action == 4:
        return choice([ImageEnhance.Color, ImageEnhance.Contrast, ImageEnhance.Sharpness])(image).enhance(number)
    elif action == 5:
        return image.transform((height, 9), Image.AFFINE, matrix, choice([0, 1, 2, 3]), fillcolor=choice([None, "red"]))
    elif action == 6:
        return image.resize([height + 3, choice([width, 0, 7.0, 5])], choice([0, 2, 3, None])).crop((0, 0, 3, 4))
    elif action == 7:
        return Image.fromarray(choice([np.array, np.asarray])(image.convert(choice(["L", "RGB", "HSV"]))))
    elif action == 8:
        return image.point(
            [choice([at * 2, 0.4 * at]) if number < 0 else at * 2 for at in range(256)] * len(image.mode)
        )
    elif action == 9:
        return ImageOps.autocontrast(ImageOps.mirror(image), choice([0, 5]))
    elif action == 10:
        (image := image.convert("RGB").copy()).info["transparency"] = (0, 0, 0)
        return image.convert("L")
    elif action == 11:
        return pickle.loads(pickle.dumps(image.rotate(number * 30, choice([0, 2]))))
    elif action == 12:
        return image._new(image.transpose(0).im)
    elif action == 14:
        return copy.deepcopy({"image": image.transpose(1)})["image"]
    elif action == 13:
        with image.copy() as inner:
            return ImageOps.solarize(inner, choice([number * 100, 0, 300]))
    return image


def pipeline(draw, alike):
    """With `alike`, mostly of steps that can be done for a whole batch."""
    version = draw.choice([transforms, v2])

    def some(most):
        for _ in range(draw.randint(0, most)):
            T = version if draw.random() < 0.9 else draw.choice([transforms, v2])
            yield unknown(draw, T) if draw.random() < (0.04 if alike else 0.4) else geometry(draw, T, not alike)

    as_bytes = draw.choice([version.PILToTensor(), v2.ToImage()])
    dtype = draw.choice([torch.float32] * 4 + [torch.float16, torch.bfloat16, torch.float64, torch.int16])
    scaled = draw.choice([version.ConvertImageDtype(dtype), v2.ToDtype(dtype, scale=True), v2.ToDtype(dtype)])
    middle = draw.choice([[transforms.ToTensor()], [as_bytes, scaled], [as_bytes, *some(2), scaled], [as_bytes], []])
    mean, std = draw.choice([([0.5], [0.2]), ([0.5], [0.2]), ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))])
    floats = [version.Normalize(mean, std, inplace=draw.random() < 0.2)] * (bool(middle) and middle != [as_bytes])
    erasing = version.RandomErasing(0.7, value=draw.choice([0, "random", (1, 2, 3)]), inplace=draw.random() < 0.3)
    end = [erasing] * (draw.random() < (0.1 if alike else 0.3)) + [v2.ToPureTensor()] * (draw.random() < 0.2)
    same_size = [version.RandomResizedCrop((9, 11))] * (not alike and draw.random() < 0.5)
    steps = [*some(3), *same_size, *middle, *floats, *some(draw.random() < 0.3), *end] or [transforms.ToTensor()]
    if draw.random() < 0.1:
        steps[:2] = [version.Compose(steps[:2])]
    return steps[0] if len(steps) == 1 else version.Compose(steps)


class Own(torch.utils.data.Dataset):
    def __init__(self, images, transform):
        self.images, self.transform = images, transform

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = self.images[index].copy()
        if self.transform:
            image = self.transform(image)
        return image, index


class Looks(Own):
    """Uses the image before and after the transform, twice."""

    def __getitem__(self, index):
        image = self.images[index].copy()
        first = self.transform(image)
        image.paste(0, (0, 0, 1, 1))
        return {"first": peek(first), "second": self.transform(image), "width": image.width}


class Arrays(Own):
    def __getitem__(self, index):
        return self.transform(np.array(self.images[index]))


class Known(datasets.DatasetFolder):
    """A folder dataset without files."""

    def __init__(self, images, transform):
        datasets.VisionDataset.__init__(self, "", transform=transform)
        self.samples, self.loader = [(image, at) for at, image in enumerate(images)], Image.Image.copy


def case(seed):
    draw = random.Random(seed)
    alike = draw.random() < 0.35
    return draw.choice([Known] * 5 + [Own] * 3 + [Looks] * 2 + [Arrays])(images(draw, alike), pipeline(draw, alike))


def described(value):
    """All that a user could tell two values apart by."""
    if isinstance(value, torch.Tensor):
        plain = value.as_subclass(torch.Tensor) if isinstance(value, tv_tensors.TVTensor) else value
        data = plain.reshape(-1).clone(memory_format=torch.contiguous_format).as_strided((plain.numel(),), (1,))
        return type(value), value.dtype, value.shape, strides_of(value), data.view(torch.uint8).numpy().tobytes()
    if isinstance(value, Image.Image):
        return type(value), value.mode, value.size, value.info, value.tobytes()
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict | list | tuple):
        return type(value), [described(item) for item in (value.items() if isinstance(value, dict) else value)]
    return value


def outcome(read, *arguments, seed=0):
    """What `read` gives or raises, and where it leaves the generators."""
    torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
    try:
        result = described(read(*arguments))
    except Exception as error:
        return "raised", type(error), str(error).partition("\nThis happened")[0]  # Python 3.10 has our note there
    return result, torch.rand(1).item(), random.random(), np.random.rand()
