"""The manual's code runs, and its links lead somewhere."""

import re

import pytest
from support import ROOT, run_from_the_fork_server, write_script

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(<!-- not run -->\n)?```python\n(.*?)```", re.DOTALL)

# What the pages take for granted: a folder of photographs at `root`.
GIVEN = """
import multiprocessing, os, pathlib, numpy, PIL.Image
os.chdir(os.path.dirname(__file__))
os.environ["HOME"] = os.getcwd()
multiprocessing.set_start_method("fork", force=True)
root = "photos"
for number in range(24):
    path = pathlib.Path(root, str(number % 2), f"{number}.jpg")
    path.parent.mkdir(parents=True, exist_ok=True)
    PIL.Image.fromarray(numpy.random.randint(256, size=(40, 48, 3), dtype="uint8")).save(path)
"""
OTHER_DATA = """
import cv2, nibabel, soundfile, tarfile
for number in range(4):
    noise = numpy.random.randint(256, size=(24, 32, 48, 3), dtype="uint8")
    soundfile.write(f"{root}/{number}.flac", noise.ravel().astype("int16"), 16_000)
    pathlib.Path(root, f"{number}.txt").write_text(" ".join(map(str, noise.ravel()[:20_000])))
    nibabel.save(nibabel.Nifti1Image(noise[..., 0], numpy.eye(4)), f"{root}/{number}.nii.gz")
    video = cv2.VideoWriter(f"{root}/{number}.avi", cv2.VideoWriter_fourcc(*"MJPG"), 10, (48, 32))
    for frame in noise:
        video.write(frame)
    video.release()
with tarfile.open(f"{root}/photos.tar", "w") as archive:
    for path in pathlib.Path(root).rglob("*.jpg"):
        archive.add(path)
"""


def code_of(page):
    return "\n".join(code for skipped, code in BLOCK.findall(page.read_text()) if not skipped)


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_the_code_runs_without_warnings_of_ours(page, tmp_path):
    given = GIVEN + OTHER_DATA * (page.name == "recipes.md")
    output = run_from_the_fork_server(write_script(tmp_path, given + code_of(page)), HF_HUB_OFFLINE="1")
    assert "EpochlessWarning" not in output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, section in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if section else []
        assert not section or section in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
