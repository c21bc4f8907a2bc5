"""Random pipelines on random images give what torchvision gives. PIPELINES=5000 makes it a long run."""

import collections
import os
import random

import drawn
import pytest
import torch
from drawn import outcome
from torchvision import transforms
from torchvision.transforms import v2

from epochless import DataLoader, cached

PIPELINES = int(os.environ.get("PIPELINES", 120))
PARTS = 2
# Elsewhere torchvision may resize bytes as floats, and the fast form steps aside.
RESIZES_IN_INTEGERS = "AVX" in torch.backends.cpu.get_cpu_capability() and torch.__version__ >= "2.14"

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning:torch"), pytest.mark.timeout(180 + PIPELINES)]


def without_gaps(dataset, index):
    """A crop that is cached is stored without the rest of the image that it is a view of."""
    image, *rest = dataset[index]
    return image.clone(memory_format=torch.preserve_format), *rest


def compare(seed, calls):
    """Returns the kernels' calls during the warm reads."""
    plain, cache = drawn.case(seed), cached(drawn.case(seed))
    why = f"case {seed}: {type(plain).__name__} with {plain.transform}"
    for again in range(2):
        calls.clear()
        works = []
        for index in range(len(plain)):
            expected = outcome(plain.__getitem__, index, seed=again + index)
            found = outcome(cache.__getitem__, index, seed=again + index)
            if found != expected and "since all are fixed" in cache.explain():
                expected = outcome(without_gaps, plain, index, seed=again + index)
            assert found == expected, f"{why}, sample {index}"
            works += [index] * (expected[0] != "raised")
    for batch in filter(None, [works, *(works[at : at + 2] for at in range(0, len(works), 2))]):
        expected = outcome(list, torch.utils.data.DataLoader(plain, batch_sampler=[batch]))
        assert outcome(list, DataLoader(cache, batch_sampler=[batch])) == expected, f"{why}, batch {batch}"
    cache.close()
    return +calls


def test_a_pipeline_that_is_cached_up_to_its_final_crop(kernel_calls, monkeypatch):
    steps = v2.Compose([v2.PILToTensor(), v2.CenterCrop(8)])
    monkeypatch.setattr(drawn, "case", lambda seed: drawn.Known([drawn.noise(12, 14)] * 2, steps))
    compare(0, kernel_calls)


@pytest.mark.parametrize("flip", ["RandomHorizontalFlip", "RandomVerticalFlip"])
def test_a_step_of_v1_makes_a_plain_tensor_of_an_image_of_v2(flip):
    steps = v2.Compose([v2.RandomResizedCrop(8), v2.ToImage(), getattr(transforms, flip)()])
    plain = drawn.Own([drawn.noise(12, 12)], steps)
    cache = cached(plain)
    expected = [outcome(plain.__getitem__, 0, seed=seed) for seed in range(8)]
    assert len({result[0][1][0][0] for result in expected}) == 2  # both types come
    assert [outcome(cache.__getitem__, 0, seed=seed) for seed in range(8)] == expected


@pytest.mark.parametrize("part", range(PARTS))
def test_with_the_kernels(part, kernel_calls):
    seeds = range(part, PIPELINES, PARTS)
    used = collections.Counter(name for seed in seeds for name in compare(seed, kernel_calls))
    assert used["paint"] > len(seeds) / 2
    assert used["resize"] > len(seeds) / 8
    assert used["batch"] > 0
    assert used["blend"] > 0


def test_without_numba(without_numba, kernel_calls):
    assert not any(compare(seed, kernel_calls) for seed in range(PIPELINES // 8))


def test_resizing_is_pillows_at_every_shape(kernel_calls):
    """Both orders of the two passes, up and down, from each side of a flip."""
    draw = random.Random(0)
    for _ in range(PIPELINES // 20):
        size = draw.randint(1, 90), draw.randint(1, 90)
        flips = transforms.RandomHorizontalFlip(), transforms.RandomVerticalFlip()
        steps = transforms.Compose([*flips, transforms.Resize(size, draw.choice(drawn.FILTERS[:-1]))])
        images = [drawn.noise(draw.randint(1, 240), draw.randint(3, 160), draw.choice(["RGB", "L"])) for _ in range(40)]
        plain, cache = drawn.Known(images, steps), cached(drawn.Known(images, steps))
        kernel_calls.clear()
        assert outcome(list, cache) == outcome(list, plain), steps
        assert kernel_calls["resize"] >= 39 or steps.transforms[-1].interpolation.value == "bicubic"


def test_resizing_bytes_is_torchs_at_every_shape(kernel_calls):
    draw = random.Random(0)
    for _ in range(PIPELINES // 20):
        size = draw.randint(2, 90), draw.randint(2, 90)
        steps = v2.Compose([v2.PILToTensor(), v2.RandomHorizontalFlip(), v2.RandomResizedCrop(size)])
        images = [drawn.noise(draw.randint(2, 400), draw.randint(2, 400), "RGB") for _ in range(20)]
        plain, cache = drawn.Known(images, steps), cached(drawn.Known(images, steps))
        kernel_calls.clear()
        assert outcome(list, DataLoader(cache, 20)) == outcome(list, torch.utils.data.DataLoader(plain, 20)), steps
        assert kernel_calls["resize"] >= 19 or not RESIZES_IN_INTEGERS
