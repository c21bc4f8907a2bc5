"""The folders in which the tests keep what each release has stored."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import released_programs
from support import ROOT, environment


def written_by(programs, name, statement, tmp_path_factory):
    """An identity holds bytecode, so on another Python or torchvision the release itself writes new samples."""
    stored = ROOT / "tests" / "samples" / name
    if json.loads((stored / "environment.json").read_text()) == released_programs.environment():
        return stored
    code, folder = tmp_path_factory.mktemp("release"), tmp_path_factory.mktemp("written")
    archive = subprocess.run(["git", "-C", ROOT, "archive", programs.RELEASE, "src"], capture_output=True)
    if archive.returncode:
        pytest.skip("the stored samples are of another Python or torchvision, and git does not have the release")
    subprocess.run(["tar", "-x", "-C", code], input=archive.stdout, check=True)
    command = [sys.executable, "-c", f"import {programs.__name__} as p; {statement}"]
    subprocess.run(command, cwd=folder, env=environment(PYTHONPATH=f"{code}/src:{ROOT}/tests"), check=True)
    return folder


def copy_of(written, tmp_path, monkeypatch):
    """The current folder from now on. It is at another path and has new times, as after `git clone`."""
    folder = shutil.copytree(written, tmp_path / "samples", copy_function=shutil.copy)
    for path in folder, *folder.rglob("*"):
        path.chmod(0o700)
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture(params=["directory", "remote"])
def where(request, samples):
    if request.param == "directory":
        return {"directory": "folder"}
    server = request.getfixturevalue("redis_server")
    for name, value in json.loads(Path("server.json").read_text()).items():
        server.command("SET", name, bytes.fromhex(value))
    return {"remote": server.url}
