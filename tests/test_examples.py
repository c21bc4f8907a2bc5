"""Runs each example as a program, and checks what it prints."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

EXAMPLES = Path(__file__).parents[1] / "examples"
LAUNCHER = """
import multiprocessing, os, runpy, sys
_, method, *sys.argv = sys.argv
sys.path.insert(0, os.path.dirname(sys.argv[0]))
multiprocessing.set_start_method(method)
multiprocessing.set_forkserver_preload(["torch", "epochless"])
runpy.run_path(sys.argv[0], run_name="__main__")
"""
EXPECTED = {
    "variable_size_samples": [
        *(f"pass {epoch}: 120 samples delivered, 120 loaded so far" for epoch in range(3)),
        "the workers put 120 samples in the SharedDict, 100 to 933 long",
    ],
    "fixed_size_samples": [f"pass {epoch}: 512 samples delivered, 512 loaded so far" for epoch in range(3)],
    "downloaded_images": [f"pass {epoch}: 40 different images, 40 misses so far" for epoch in range(3)],
    "live_edits": [
        "at the start: [0, 0, 0, 0, 0, 0]",
        "after dataset.labels = ...: [1, 1, 1, 1, 1, 1]",
        "after loader.dataset.labels = ...: [2, 2, 2, 2, 2, 2]",
        "after an edit in place: [9, 2, 2, 2, 2, 2]",
        "the first batch of a pass: [9, 2]",
        "the rest, after an edit and sync(): [3, 3, 3, 3]",
        "2 worker processes made all these batches",
    ],
    "train_by_steps": [
        "a pass has 10 batches",
        "after steps(25): step 25, epoch 2",
        "after steps(until=62): step 62, epoch 6",
        "after reset() and steps(1): step 63, epoch 7",
        "learned y = 3.0 x + 1.0",
    ],
}


@pytest.fixture
def run(tmp_path):
    """Runs an example with an empty folder as its home and working directory."""

    def run(name, *arguments, start_method="fork"):
        command = [sys.executable, "-c", LAUNCHER, start_method, str(EXAMPLES / f"{name}.py"), *arguments]
        environment = {**os.environ, "HOME": str(tmp_path)}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=150)
        assert done.returncode == 0, done.stderr
        assert "Traceback" not in done.stderr
        assert "EpochlessWarning" not in done.stderr
        return done

    return run


def test_every_example_is_tested():
    assert {path.stem for path in EXAMPLES.glob("*.py")} == {*EXPECTED, "demo", "demo_recipes"}


@pytest.mark.parametrize(("name", "start_method"), [*((name, "fork") for name in EXPECTED), ("live_edits", "spawn")])
def test_example(run, name, start_method):
    lines = run(name, start_method=start_method).stdout.splitlines()
    assert [re.sub(r", \d+ ms$", "", line) for line in lines[: len(EXPECTED[name])]] == EXPECTED[name]


def test_demo(run):
    pytest.importorskip("skimage")
    done = run("demo", "--tiny", start_method="fork")
    assert "48 of 48 images, in 6 classes" in done.stdout
    assert "from 24 to 32 pixels, made by the same workers" in done.stdout
    assert "decoded 48 images to deliver 96" in done.stdout
    assert len(re.findall(r"^(?:training|loading).* [\d,]+ +[\d,]+ +[\d.]+x$", done.stdout, re.MULTILINE)) == 2
    assert len(re.findall(r"[\d.]+x +\d+ MB  the same$", done.stdout, re.MULTILINE)) == 7
    assert "epochless: 100%" in done.stderr


def test_demo_on_the_users_folder(run, tmp_path):
    for name, mode, size in [("cats/a.jpg", "RGB", 90), ("cats/b.png", "RGBA", 7), ("old dogs/c.jpg", "L", 300)]:
        path = tmp_path / "my photos" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new(mode, (size, 50)).save(path)
    (tmp_path / "my photos" / ".ipynb_checkpoints").mkdir()
    output = run("demo", "~/my photos", "--tiny").stdout
    assert "3 of 3 images, in 2 classes" in output
    assert "decoded 3 images to deliver 6" in output


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("elsewhere", "does not exist"),
        ("photos", "is not a folder"),
        ("photos/a.jpg", "has no subfolders"),
        ("photos/cats/notes.txt", "hold no images"),
        ("photos/cats/a.jpg", "a.jpg cannot be read as an image"),
    ],
)
def test_demo_explains_a_bad_folder(tmp_path, file, message, monkeypatch):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text("not an image")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", ["demo.py", "photos"])
    monkeypatch.setattr("torch.set_num_threads", lambda count: None)
    with pytest.raises(SystemExit, match=message):
        runpy.run_path(str(EXAMPLES / "demo.py"), run_name="__main__")
