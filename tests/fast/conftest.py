import collections
import math

import pytest

from epochless._calls import following
from epochless._fast import area_kernels, catalogue, colour_kernels, kernels, loading, tensor_kernels

OF_OPERATIONS = {
    area_kernels: "smooth blur warp warp_nearest",
    colour_kernels: "grey blend histogram turn_hue",
    tensor_kernels: "turn_hue blur normalize mix",
}


@pytest.fixture(autouse=True)
def checks_are_not_rationed(monkeypatch):
    monkeypatch.setattr(catalogue, "_LOOKUPS_PER_CHECK", 0)


@pytest.fixture(autouse=True)
def every_image_is_followed(monkeypatch):
    """However small, and whatever earlier tests have found."""
    monkeypatch.setattr(following, "_LEAST_PIXELS", 1)
    monkeypatch.setattr(following, "_tries", collections.Counter())
    monkeypatch.setattr(following, "_hopeless", set())


@pytest.fixture
def without_numba(monkeypatch):
    monkeypatch.setattr(loading, "_state", loading._State())
    monkeypatch.setattr(loading._state, "next_try", math.inf)
    monkeypatch.setattr(catalogue, "_known", catalogue._Catalogue())


@pytest.fixture
def kernel_calls(monkeypatch):
    """How often each kernel has run, and "batch" for the images that were painted together."""
    calls = collections.Counter()

    def counted(name, kernel):
        def call(*arguments):
            calls[name] += 1
            calls["batch"] += name == "paint" and len(arguments[1]) > 1
            return kernel(*arguments)

        return call

    for name in "paint", "resize":
        monkeypatch.setattr(kernels, name, counted(name, getattr(kernels, name)))
    monkeypatch.setattr(colour_kernels, "look_up_pixels", counted("paint pixels", colour_kernels.look_up_pixels))
    for module, names in OF_OPERATIONS.items():
        for name in names.split():
            title = f"tensor {name}" if module is tensor_kernels else name
            monkeypatch.setattr(module, name, counted(title, getattr(module, name)))
    return calls
