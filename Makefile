# Each target makes .venv with pip if it is missing, and installs what that target needs.
PYTHON ?= python3
BIN := .venv/bin
JOBS ?= 3

.PHONY: demo test test-gpu check bench stress matrix

demo: .venv/installed-demo
	$(BIN)/python examples/demo.py $(if $(DATA),"$(DATA)")

test: .venv/installed-dev
	@command -v valkey-server >/dev/null || command -v redis-server >/dev/null || \
		echo "No server found, so the tests of remote= are skipped. Install one: apt-get install redis-server, or brew install valkey."
	$(BIN)/python -m pytest -n $(JOBS) --dist worksteal $(ARGS)

test-gpu: .venv/installed-dev
	$(BIN)/python -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'torch finds no GPU here.')"
	$(BIN)/python -m pytest -m gpu $(ARGS)

check: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src

bench: .venv/installed-bench .venv/installed-demo
	$(BIN)/pip install --quiet --no-deps stocaching || true  # its pins on NumPy and Python are needlessly old
	$(BIN)/pip install --quiet nvidia-dali-cuda120 || true  # Linux only
	# FFCV asks for packages that only its GPU code uses. It builds against libopencv-dev and libturbojpeg0-dev.
	$(BIN)/pip install --quiet --no-deps ffcv && $(BIN)/pip install --quiet opencv-python-headless || true
	$(BIN)/python -m benchmarks $(ARGS)

stress: .venv/installed-core
	$(BIN)/python scripts/stress_cache.py --kills 1000
	$(BIN)/python scripts/stress_loader.py --kills 200
	SCENARIOS=1000 $(BIN)/python -m pytest -n $(JOBS) tests/loader/test_parity.py -k same_batches
	BODIES=10000 $(BIN)/python -m pytest -n $(JOBS) tests/split/test_generated.py
	GRAPHS=100 $(BIN)/python -m pytest -n $(JOBS) tests/watch/test_graphs.py
	PIPELINES=5000 $(BIN)/python -m pytest -n $(JOBS) tests/fast/test_differential.py tests/fast/test_operations.py

matrix:
	scripts/matrix.sh $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/python -m pip install --editable ".[fast]" --group $*
	touch $@
