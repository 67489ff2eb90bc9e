# `make test VENV=` uses the Python that you already have, and installs nothing.
VENV ?= .venv
PYTHON ?= python3
BIN := $(if $(VENV),$(VENV)/bin/)
PY := $(if $(VENV),$(BIN)python,$(PYTHON))
READY := $(if $(VENV),$(VENV)/ready)

.PHONY: run test lint gpu

run: $(READY)
	$(PY) main.py --scenario Offline

# Tests run side by side, where OpenMP's spinning threads would starve each other.
test: $(READY)
	OMP_WAIT_POLICY=passive $(PY) -m pytest -n auto --maxprocesses 4

lint: $(READY)
	$(BIN)ruff check .
	$(BIN)ruff format --check .
	$(BIN)mypy
	$(BIN)lint-imports

gpu: $(READY)
	$(PY) -c "import torch; exit(None if torch.cuda.is_available() else 'torch finds no GPU')"
	OMP_NUM_THREADS=2 $(PY) -m pytest -q -n auto --maxprocesses 8 -k "cuda and not ahead_of_time"
	$(PY) main.py bench --device cuda --dtypes fp16 --batch-sizes 1024,8192 --repeats 2 --time 3

$(READY): requirements-dev.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PY) -m pip install --quiet -r requirements-dev.txt -e .
	touch $@
