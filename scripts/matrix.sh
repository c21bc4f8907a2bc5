#!/usr/bin/env bash
# The core tests on the newest Python and torch, and on the oldest Python with the oldest version of each library that
# pyproject.toml allows. On the oldest Python also the frameworks' tests, with their oldest versions.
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
    "$folder/bin/python" -m epochless doctor | grep "^shared memory"  # memfd, or temporary files
    "$folder/bin/python" -m pytest -n "${JOBS:-2}" -k "not spawn" "${core[@]}" "${arguments[@]}"
}

# framework NAME REQUIREMENT...: that framework's tests, in the environment that `run 3.10` has made.
framework() {
    local name=$1 python=.venv-3.10/bin/python
    shift
    [ "${ONLY:-3.10}" = 3.10 ] || return 0
    "$python" -m pip install --quiet "${oldest[@]}" "$@"
    echo "With $*"
    "$python" -m pytest -n "${JOBS:-2}" -k "not spawn" "tests/frameworks/test_with_$name.py" "${arguments[@]}"
}

oldest=("torch==2.6.*" "pillow==10.*" "numpy==1.24.*" "xxhash==3.0.*" "cloudpickle==3.0.*" "psutil==5.9.*"
        "tqdm==4.60.*" "numba==0.61.*" "valkey==6.0.*")
core=(tests/cache/test_{values,identity,randomness,inputs,large_samples,memoize,containers}.py
      tests/loader/test_{parity,batches,edits,seeds,steps,schedule}.py tests/cache/test_wrapper.py tests/watch
      tests/loader/test_seeds_*.py tests/frameworks/test_seeds_across_ranks.py
      tests/loader/test_{shards,checkpoints,numbered_epochs,mixed,peek,endless_streams}.py tests/frameworks/test_shards_across_ranks.py
      tests/machine
      tests/split/test_{tangled,never_frozen,hook,plan,generated,unreported_files}.py tests/cache/test_checks.py tests/fast)
arguments=("$@")
run 3.10 "${oldest[@]}"
framework lightning "lightning==2.5.0.post0"
framework accelerate "accelerate==1.0.*"
framework transformers "transformers==4.57.*" "accelerate==1.3.*"  # its Trainer fails with an older Accelerate
run 3.14 torch
