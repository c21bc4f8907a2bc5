"""The kernels are compiled once, wherever the package is installed."""

import shutil

from support import ROOT, run_python, write_script

PROGRAM = """
import sys, numba, torch
from torchvision import datasets, transforms
from epochless import DataLoader, cached

class Digits(datasets.MNIST):
    def __init__(self):
        datasets.VisionDataset.__init__(self, "", transform=transforms.ToTensor())
        self.data, self.targets = torch.randint(256, (8, 9, 9), dtype=torch.uint8), range(8)

plain = Digits()
(images, _), = DataLoader(cached(plain), 8)
assert torch.equal(images[3], plain[3][0])
kernels = sys.modules["epochless._fast.kernels"]
compiled = [each for each in vars(kernels).values() if isinstance(each, numba.core.dispatcher.Dispatcher)]
print(kernels.__file__, sum(sum(each.stats.cache_misses.values()) for each in compiled))
"""


def test_a_read_only_install_compiles_once(tmp_path):
    package = shutil.copytree(
        ROOT / "src" / "epochless", tmp_path / "site" / "epochless", ignore=shutil.ignore_patterns("*.nb?")
    )
    shutil.rmtree(package / "_fast" / "__pycache__", ignore_errors=True)
    (package / "_fast" / "__pycache__").touch()  # a file in the folder's place, which stops root too
    script, settings = (
        write_script(tmp_path, PROGRAM),
        {"PYTHONPATH": str(package.parent), "XDG_CACHE_HOME": str(tmp_path)},
    )
    (file, first), (_, second) = (run_python(script, NUMBA_CACHE_DIR="", **settings).stdout.split() for _ in range(2))
    assert file.startswith(str(package))
    assert int(first) > 0
    assert int(second) == 0
    next(tmp_path.rglob("*interleaved*.nbc")).write_bytes(b"")
    assert run_python(script, NUMBA_CACHE_DIR="", **settings).stdout.split()[1] == "1"  # a damaged file costs that much
