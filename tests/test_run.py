"""`epochless run`: the program is Python's as ever, and its batches are the plain run's."""

import importlib.util
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from support import environment, write_script
from torch.utils import data

from epochless import cli
from epochless._run import loaders

RUN = "-m", "epochless", "run"

PHOTOS = """
import os, sys, torch
from PIL import Image
from torchvision import transforms

class Photos(torch.utils.data.Dataset):
    steps = transforms.RandomResizedCrop(16), transforms.ColorJitter(0.4), transforms.ToTensor()
    transform = transforms.Compose(steps)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        image = Image.open(f"photos/{index % 2}/{index}.png").convert("RGB")
        return self.transform(image), index % 2

def model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(768, 2))

def train(loader, epochs=4):
    net, losses = model(), []
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    for epoch in range(epochs):
        getattr(loader.sampler, "set_epoch", int)(epoch)
        for images, labels in loader:
            optimizer.zero_grad()
            (loss := torch.nn.functional.cross_entropy(net(images), labels)).backward()
            optimizer.step()
            losses.append(loss.item())
    return losses
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index in range(12):
        (tmp_path / "photos" / str(index % 2)).mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(index).integers(256, size=(70, 80, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(f"photos/{index % 2}/{index}.png")
    write_script(tmp_path, PHOTOS, "common.py")


def python(*arguments, **variables):
    settings = environment(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", **variables)
    return subprocess.run([sys.executable, *arguments], env=settings, capture_output=True, text=True, timeout=170)


def both(*arguments, options=()):
    """Our lines at the exit, once the output has been the same."""
    plain, ours = python(*arguments), python(*RUN, *options, *arguments)
    assert (plain.returncode, bool(plain.stdout)) == (0, True), plain.stderr
    assert (ours.returncode, sorted(ours.stdout.splitlines())) == (0, sorted(plain.stdout.splitlines())), ours.stderr
    return [line.removeprefix("epochless: ") for line in ours.stderr.splitlines() if line.startswith("epochless: ")]


def test_it_is_run_as_python_would(tmp_path):
    (tmp_path / "site").mkdir()
    write_script(tmp_path / "site", "import builtins; builtins.own = 'their own'", "sitecustomize.py")
    script = "import sys; print(own, __name__, sys.argv, sys.path, 'torch' in sys.modules); sys.exit(int(sys.argv[1]))"
    write_script(tmp_path, script, "show.py")
    for command in ["show.py", "7", "--memory", "-m"], ["-m", "show", "0", "--help"]:
        paths = os.pathsep.join(["site", environment()["PYTHONPATH"]]).rstrip(os.pathsep)
        plain, ours = (python(*start, *command, PYTHONPATH=paths) for start in ((), (*RUN, "--threads=2")))
        assert (ours.returncode, ours.stdout, ours.stderr) == (plain.returncode, plain.stdout, plain.stderr)
        assert plain.stdout.startswith("their own __main__")
    assert python(*RUN, "-c", "import os; os.kill(os.getpid(), 15)").returncode == -signal.SIGTERM


@pytest.mark.parametrize(
    ("words", "message"), [(["--memory", "lots", "a.py"], "memory="), (["--threads", "-1", "a.py"], "threads=")]
)
def test_a_bad_option_is_refused_before_the_program_starts(words, message, capsys):
    assert cli.main(["run", *words]) == 1
    assert message in capsys.readouterr().err


def test_plain_loaders_subclasses_and_what_cannot_be_cached(tmp_path):
    script = """
        import threading, warnings
        from common import *
        from torch.utils.data import DataLoader, TensorDataset

        class Doubled(DataLoader):
            def __iter__(self):
                return ((2 * images, labels) for images, labels in super().__iter__())

        class Endless(DataLoader):
            def __iter__(self):
                return self._get_iterator()

        class Locked(Photos):
            def __init__(self):
                self.lock = threading.Lock()

        if __name__ == "__main__":
            warnings.simplefilter("error", UserWarning)
            warnings.filterwarnings("ignore", "This DataLoader will create")
            torch.manual_seed(0)
            loader = DataLoader(photos := Photos(), 4, True, num_workers=2, persistent_workers=True)
            print(train(loader), type(loader), loader.dataset is photos)
            loader._iterator._shutdown_workers()
            print(train(DataLoader(photos, 4, True, num_workers=1, multiprocessing_context="spawn"), 1))
            print(train(Doubled(Locked(), 4, True)), train(Endless(Photos(), 6, num_workers=1)))
            print(train(DataLoader(TensorDataset(torch.rand(4, 768), torch.zeros(4).long()), 2)))
    """
    lines = both(write_script(tmp_path, script), options=["--directory", "cache"])
    assert lines[0].startswith("DataLoader over Photos: 15 batches, waited ")
    assert "cached: 48 hits and 12 misses" in lines[0]
    assert "Doubled over Locked: 12 batches" in lines[1]
    assert "36 hits" in lines[1]
    assert lines[2].startswith("Endless over Photos, on torch's loader: 8 batches")
    assert "48 hits and 0 misses" in lines[2]
    assert lines[3].endswith("not cached, because it is in memory already")
    assert "--directory is not used" in lines[4]
    assert lines[-1].startswith("Next: ")


def test_properties_patches_edits_in_place_and_what_the_program_drops(tmp_path):
    script = """
        import copy, gc, pickle, time, weakref
        import psutil, torch
        from torch.utils.data import DataLoader, _utils

        class Labelled:
            def __init__(self):
                self.labels = [0] * 40

            def __len__(self):
                return 40

            def __getitem__(self, index):
                time.sleep(0.001)
                return self.labels[index]

        class Summed(DataLoader):
            collate_fn = property(lambda self: sum, lambda self, given: None)
            __hash__ = None

        class Trainer:
            def __init__(self):
                self.loader = DataLoader(Labelled(), 20, num_workers=1, persistent_workers=True, collate_fn=self.count)

            def count(self, batch):
                return len(batch)

        def delivered(loader):
            next(iterator := iter(loader))
            return iterator._num_yielded

        def relabel(worker):
            assert type(dataset := torch.utils.data.get_worker_info().dataset) is Labelled
            vars(dataset).update(labels=[worker] * 40)

        def show(loader, label=None):
            for batch in loader:
                if label is not None:
                    loader.dataset.labels[33] = label
                print(batch)

        loader = Summed(labelled := Labelled(), 20)
        for label in 0, 0, 1:
            show(loader, label)
        show(copy.copy(loader)), show(pickle.loads(pickle.dumps(loader))), print(delivered(loader))
        show(Summed(Labelled(), 20, num_workers=2, worker_init_fn=relabel))
        show((trainer := Trainer()).loader)
        trainer = weakref.ref(trainer)
        gc.collect()
        print(trainer(), psutil.wait_procs(psutil.Process().children(), 20)[1])
        _utils.fetch._MapDatasetFetcher.fetch = lambda self, indices: indices[0]
        show(DataLoader(labelled, 20))
    """
    assert both(write_script(tmp_path, script))[1].startswith("Summed over Labelled: 2 batches")


def test_what_counts_as_relying_on_torchs_insides():
    class Own(data.DataLoader):
        def __len__(self):
            return self._length

    class Peeks(data.DataLoader):
        def __iter__(self):
            return (each for each in super().__iter__()._workers)

    assert [loaders.relies_on_torchs_insides(cls) for cls in (data.DataLoader, Own, Peeks)] == [False, False, True]


def test_two_ranks_under_torchrun_share_one_cache(tmp_path):
    script = """
        from common import *
        torch.distributed.init_process_group("gloo")
        photos = Photos()
        sampler = torch.utils.data.DistributedSampler(photos)
        loader = torch.utils.data.DataLoader(photos, 3, sampler=sampler, num_workers=1)
        os.write(1, f"{train(loader)}\\n".encode())
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
    """
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    assert "36 hits and 12 misses" in both(*launcher, write_script(tmp_path, script))[0]


@pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("timm", "lightning", "transformers"))), reason="not installed"
)
def test_timm_lightning_and_transformers(tmp_path):
    script = """
        import lightning, timm.data, transformers
        from common import *

        class Module(lightning.LightningModule):
            def training_step(self, batch):
                print((loss := torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])).item())
                return loss

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.01)

        class Rows(Photos):
            def __getitem__(self, index):
                return dict(zip(("images", "labels"), super().__getitem__(index)))

        class Net(torch.nn.Sequential):
            def forward(self, images, labels):
                print((loss := torch.nn.functional.cross_entropy(super().forward(images), labels)).item())
                return {"loss": loss}

        lightning.seed_everything(0)
        options = {"use_prefetcher": False, "num_workers": 2, "auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.5}
        print(train(timm.data.create_loader(timm.data.ImageDataset("photos"), (3, 16, 16), 4, True, **options)))
        (module := Module()).net = model()
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        loader = torch.utils.data.DataLoader(Photos(), 4, True, num_workers=2, persistent_workers=True)
        lightning.Trainer(accelerator="cpu", max_epochs=3, **quiet).fit(module, loader)
        quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
        sizes = {"per_device_train_batch_size": 4, "dataloader_num_workers": 2}
        arguments = transformers.TrainingArguments("out", **sizes, **quiet)
        trainer = transformers.Trainer(Net(*model()), arguments, train_dataset=Rows())
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    """
    lines = both(write_script(tmp_path, script))
    assert [int(line.partition("cached: ")[2].split()[0]) >= 12 for line in lines[:3]] == [True] * 3, lines
