"""The package works when it is installed outside the checkout."""

import shutil
import subprocess
import sys

import pytest
from support import ROOT


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=170, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_examples(source, tmp_path):
    pip, target = (sys.executable, "-m", "pip", "--quiet"), tmp_path / "site"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        requirement = f"git+file://{ROOT}"
    else:
        pytest.skip("not a git checkout")
    run(*pip, "install", "--no-deps", "--no-build-isolation", "--target", target, requirement)
    assert (target / "epochless" / "py.typed").exists()
    assert (target / "bin" / "epochless").exists()
    examples = shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("demo*.py"))
    code = """
import pathlib, runpy, epochless
print(epochless.__file__)
for path in pathlib.Path().glob("*.py"):
    runpy.run_path(str(path), run_name="__main__")
    print("ran", path)
"""
    lines = run(sys.executable, "-c", code, cwd=examples, env={"PYTHONPATH": str(target)}).splitlines()
    assert lines[0].startswith(str(target))
    assert sum(line.startswith("ran ") for line in lines) == 5
