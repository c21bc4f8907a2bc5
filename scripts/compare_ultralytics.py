"""Trains a small YOLO on made-up boxes, plainly and under `epochless run`, and compares the losses."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

TRAIN = """
from ultralytics import YOLO
from ultralytics.data import utils

utils.check_font = lambda *args, **kwargs: None  # which would download one
model = YOLO("yolo11n.yaml")
model.add_callback("on_train_batch_end", lambda trainer: print("loss", trainer.loss.item()))
small = {"imgsz": 96, "batch": 8, "device": "cpu", "amp": False, "plots": False, "val": False}
model.train(data="data.yaml", epochs=4, close_mosaic=1, **small)
"""


def make_data(root):
    noise = np.random.default_rng(0)
    for kind in "images", "labels":
        (root / kind).mkdir()
    for number in range(24):
        Image.fromarray(noise.integers(256, size=(120, 160, 3), dtype=np.uint8)).save(root / "images" / f"{number}.jpg")
        (root / "labels" / f"{number}.txt").write_text(f"0 {noise.uniform(0.3, 0.7)} 0.5 0.4 0.4\n")
    (root / "data.yaml").write_text(f"path: {root}\ntrain: images\nval: images\nnames: [thing]\n")
    (root / "train.py").write_text("import torch\ntorch.manual_seed(0)\n" + TRAIN)


def losses(root, *start):
    settings = os.environ | {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_CONFIG_DIR": str(root)}
    result = subprocess.run(
        [sys.executable, *start, "train.py"], cwd=root, env=settings, capture_output=True, text=True
    )
    if result.returncode:
        sys.exit(result.stderr)
    print(*(line for line in result.stderr.splitlines() if line.startswith("epochless:")), sep="\n")
    return [
        line.rpartition("loss ")[2] for line in result.stdout.splitlines() if "loss " in line and line[-1].isdigit()
    ]


with tempfile.TemporaryDirectory() as folder:
    make_data(Path(folder))
    plain, ours = losses(Path(folder)), losses(Path(folder), "-m", "epochless", "run")
print(f"{sum(map(str.__eq__, plain, ours))} of {len(plain)} losses are equal.")
sys.exit(not plain or plain != ours)
