#!/usr/bin/env bash
# The core tests on the oldest and the newest Python, torch, torchvision and Pillow that epochless supports.
# Uses python3.10 and python3.14 from PATH, or else gets them from conda-forge through micromamba.
# Arguments go to pytest; ONLY=3.10 runs one of the two.
set -euo pipefail
cd "$(dirname "$0")/.."

run() {
    local version=$1 folder=.venv-$1
    shift
    [ "${ONLY:-$version}" = "$version" ] || return 0
    if [ ! -x "$folder/bin/python" ]; then
        if "python$version" -c "" 2>/dev/null; then
            "python$version" -m venv "$folder"
        elif command -v micromamba >/dev/null; then
            micromamba create --yes --quiet --prefix "$PWD/$folder" --channel conda-forge "python=$version" pip
        else
            echo "Python $version was not found. Put python$version or micromamba on PATH." >&2
            exit 1
        fi
    fi
    "$folder/bin/python" -m pip install --quiet "pip>=25.1"
    "$folder/bin/python" -m pip install --quiet --upgrade --editable ".[fast]" --group core "$@"
    "$folder/bin/python" -c "import sys, torch; print('Python', sys.version.split()[0], 'with torch', torch.__version__)"
    "$folder/bin/python" -m pytest -n "${JOBS:-2}" -k "not spawn" "${core[@]}" "${arguments[@]}"
}

core=(tests/cache/test_{values,identity,randomness,inputs,large_samples,memoize,containers}.py
      tests/loader/test_{parity,batches,edits,seeds,steps,schedule}.py tests/cache/test_wrapper.py tests/watch
      tests/split/test_{tangled,never_frozen}.py tests/fast)
arguments=("$@")
run 3.10 "torch==2.6.*" "pillow==10.*"
run 3.14 torch
