"""The kernels are compiled once, wherever the package is installed, and no batch waits for that."""

import shutil

from support import ROOT, run_python, write_script

PROGRAM = """
import sys, psutil, torch
from torchvision import datasets, transforms
from epochless import DataLoader, cached
from epochless._fast import loading

class Digits(datasets.MNIST):
    def __init__(self):
        datasets.VisionDataset.__init__(self, "", transform=transforms.ToTensor())
        self.data, self.targets = torch.randint(256, (8, 9, 9), dtype=torch.uint8), range(8)

cache = cached(plain := Digits())
(images, _), = DataLoader(cache, 8)
assert torch.equal(images[3], plain[3][0]) and not psutil.Process().children()
print(loading.is_ready(), "Fast forms" in cache.explain())
kernels = sys.modules["epochless._fast.kernels"]
misses = (each.stats.cache_misses for each in vars(kernels).values() if hasattr(each, "stats"))
print(kernels.__file__, sum(sum(each.values()) for each in misses))
"""


def test_a_read_only_install_compiles_once_and_in_the_background(tmp_path):
    package = shutil.copytree(
        ROOT / "src" / "epochless", tmp_path / "site" / "epochless", ignore=shutil.ignore_patterns("*.nb?")
    )
    shutil.rmtree(package / "_fast" / "__pycache__", ignore_errors=True)
    (package / "_fast" / "__pycache__").touch()  # a file in the folder's place, which stops root too
    with open(package / "_fast" / "loading.py", "a") as file:  # the others would only take longer
        file.write('_MODULES = ("epochless._fast.picture",)\n')
    script = write_script(tmp_path, PROGRAM)

    def run():
        settings = {"PYTHONPATH": str(package.parent), "XDG_CACHE_HOME": str(tmp_path), "NUMBA_CACHE_DIR": ""}
        was_ready, is_fast, file, compiled = run_python(script, **settings).stdout.split()
        assert (is_fast, file.startswith(str(package))) == ("True", True)
        return was_ready, int(compiled)

    assert [run(), run()] == [("False", 0), ("True", 0)]
    next(tmp_path.rglob("*interleaved*.nbc")).write_bytes(b"")
    assert run() == ("False", 1)  # a damaged file costs that much
