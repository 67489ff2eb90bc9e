# `make test VENV=` uses the Python that you already have, and installs nothing.
VENV ?= .venv
PYTHON ?= python3
BIN := $(if $(VENV),$(VENV)/bin/)
PY := $(if $(VENV),$(BIN)python,$(PYTHON))
READY := $(if $(VENV),$(VENV)/ready)

GPU_FOLDER ?= output/gpu
CONDA ?= $(firstword $(foreach name,micromamba mamba,$(shell command -v $(name))) conda)

# pyproject.toml's lower bounds, as pins. The DGL environment has the lowest torch already.
LOWEST = $(filter-out torch==% ray==% setuptools==%,\
	$(shell grep -oE '"[a-z0-9_-]+>=[0-9.]+"' pyproject.toml | tr -d '"' | tr '>' '='))

.PHONY: run test test-kernels test-slow test-all test-dgl test-lowest test-ipu test-pyg-lib test-arm lint docs gpu gpu-test gpu-graph gpu-accuracy

run: $(READY)
	$(PY) main.py --scenario Offline

# Tests run side by side, where OpenMP's spinning threads would starve each other.
ALONGSIDE = OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive
PROCESSES ?= auto
SPREAD = -n $(PROCESSES) --maxprocesses 4 --dist worksteal
PYTEST = $(ALONGSIDE) $(PY) -m pytest $(SPREAD)

test: $(READY)
	$(PYTEST) -m "not slow"

test-kernels: $(READY)
	$(PYTEST) -m "not slow" tests/backends/test_fused_cpu.py \
		tests/backends/test_fused_cuda.py tests/backends/test_cuda_layers.py tests/network

test-slow: $(READY)
	$(PYTEST) -m slow

test-all: test test-slow test-dgl test-lowest test-ipu test-pyg-lib

test-dgl: .envs/dgl/ready
	.envs/dgl/bin/python -c "import dgl.graphbolt, torch_sparse"
	$(ALONGSIDE) .envs/dgl/bin/python -m pytest $(SPREAD) -k "dgl or fused-cpu"

# Triton's interpreter accepts kernels that the same version cannot compile, so this compiles them.
test-lowest: .envs/lowest/ready
	$(ALONGSIDE) PYTHONPATH=$(CURDIR)/.envs/lowest PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		.envs/dgl/bin/python -m pytest -p pytest_timeout -p xdist.plugin $(SPREAD) \
		tests/runtime/test_versions.py tests/datasets/test_download.py tests/analysis/test_report.py \
		tests/harness tests/padding/test_batches.py tests/models/test_plans.py \
		tests/runtime/test_own_runs.py::test_the_records_name_what_ran \
		tests/cli/test_main.py::test_generate_train_run_and_score \
		$(foreach sm,80 90,"tests/backends/test_fused_cuda.py::test_every_kernel_compiles_ahead_of_time[$(sm)]")

test-ipu: $(READY) .envs/ipu/ready
	IPU_TEST_PYTHON=$(CURDIR)/.envs/ipu/bin/python $(PY) -m pytest tests/backends/test_fixed.py -k ipu

test-pyg-lib: $(READY) .envs/pyg-lib/ready
	$(ALONGSIDE) PYG_LIB_PYTHON=$(CURDIR)/.envs/pyg-lib/bin/python $(PY) -m pytest tests/times/test_loader.py

# Needs Debian's qemu-user and mmdebstrap. The emulated CPU has every instruction that we use.
ARM = $(CURDIR)/.envs/arm
ARM_CPU ?= max,sve=off,sme=off,pauth=off
ARM_PYTHON = PYTHONPATH=$(ARM)/wheels qemu-aarch64 -cpu $(ARM_CPU) -L $(ARM) $(ARM)/usr/bin/python3.11
ARM_PIP = $(PYTHON) -m pip install --quiet --target $(ARM)/wheels --only-binary=:all: \
	--python-version 3.11 --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64

test-arm: .envs/arm/ready
	$(ALONGSIDE) $(ARM_PYTHON) -m pytest --timeout 7200 -k "fused-cpu or NEON" \
		tests/backends/test_conformance.py tests/backends/test_fused_cpu.py tests/backends/test_arm.py

lint: $(READY)
	$(BIN)ruff check .
	$(BIN)ruff format --check .
	$(BIN)mypy
	$(BIN)lint-imports

docs: $(READY)
	$(PY) -m rgat_bench.cli.reference docs/commands.md

gpu: gpu-test gpu-graph gpu-speed-1024 gpu-speed-8192 gpu-accuracy

gpu-test: $(READY)
	$(PY) -c "import torch; exit(None if torch.cuda.is_available() else 'torch finds no GPU')"
	OMP_NUM_THREADS=2 $(PY) -m pytest -q -n auto --maxprocesses 8 -k "cuda and not ahead_of_time"

gpu-graph gpu-accuracy: $(READY)
	$(PY) benchmarks/gpu.py $(@:gpu-%=%) $(GPU_FOLDER)

gpu-speed-%: $(READY)
	$(PY) benchmarks/gpu.py speed $(GPU_FOLDER) --batch $*

$(READY): requirements-dev.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PY) -m pip install --quiet -r requirements-dev.txt -e .
	touch $@

.envs/dgl/ready: environment-dgl.yml pyproject.toml
	$(CONDA) env create --yes --quiet --prefix $(CURDIR)/$(@D) --file $<
	$(@D)/bin/python -m pip install --quiet pytest pytest-timeout pytest-xdist hypothesis
	touch $@

.envs/lowest/ready: .envs/dgl/ready
	rm -rf $(@D)
	.envs/dgl/bin/python -m pip install --quiet --target $(@D) $(LOWEST)
	touch $@

.envs/arm/ready: tests/arm/requirements.txt
	rm -rf $(@D) && mkdir -p .envs
	mmdebstrap --variant=extract --architectures=arm64 --include=python3,libstdc++6 bookworm $(@D)
	$(ARM_PIP) -r $<
	$(ARM_PIP) --no-deps torch==2.9.1  # pip would add the CUDA that torch wants on this machine
	touch $@

.envs/ipu/ready: tests/ipu/environment.yml
	$(CONDA) env create --yes --quiet --prefix $(CURDIR)/$(@D) --file $<
	touch $@

.envs/pyg-lib/ready: tests/times/environment.yml
	$(CONDA) env create --yes --quiet --prefix $(CURDIR)/$(@D) --file $<
	touch $@
