# Each target sets up what it needs, in .venv. None needs a GPU, a CUDA toolkit or a C compiler, but for gpu-check's GPU.

PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet
# `serve` takes the flags of `hlod serve` from here, and the `test` targets and `fuzz` take pytest's.
ARGS =
# A file's tests stay in one process, since they share its services.
PYTEST := JAX_PLATFORMS=cpu $(BIN)/python -m pytest --numprocesses logical --dist loadfile

# With no bytecode, each of the service's processes takes twice as long to start.
unexport PYTHONDONTWRITEBYTECODE

HAS_DRIVER := $(wildcard /proc/driver/nvidia/version /dev/nvidiactl /dev/dxg)
COMMA := ,
RUN_EXTRAS := stablehlo$(if $(HAS_DRIVER),$(COMMA)cuda)
WITH_SERVICE := .venv/installed-service
WITH_TOOLS := .venv/installed-dev
# The `cuda` extra has an environment of its own, so that the other tests see hlod as it is installed by default.
CUDA_VENV := .tools/cuda
# For examples/flax. Flax's other dependencies are for checkpoints, and bring in a cloud's whole client library.
FLAX_PACKAGES := flax==0.12.8 absl-py==2.5.1 msgpack==1.2.4

# XLA:GPU, the peer in benchmarks, needs a newer Python than hlod does.
PEER_PYTHON ?= $(or $(shell pyenv prefix 3.12 2>/dev/null),3.12)
PEER_PACKAGES := jax==0.12.1 jax-cuda12-plugin==0.12.1 nvidia-cuda-nvcc-cu12==12.9.86 triton==3.9.0

.PHONY: serve test test-all test-cuda lint format fuzz bench gpu-check constraints vendor

serve: $(WITH_SERVICE)
	exec $(BIN)/hlod serve $(ARGS)

test: $(WITH_TOOLS)
	$(PYTEST) -m 'not slow' $(ARGS)

test-all: $(WITH_TOOLS)
	$(PYTEST) $(ARGS)

# The CUDA device with stand-ins behind its bindings. It needs no GPU.
test-cuda: $(CUDA_VENV)/installed
	HLOD_TEST_ALL_TOOLS=1 $(CUDA_VENV)/bin/python -m pytest tests/runtime/cuda $(ARGS)

lint: $(WITH_TOOLS)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(WITH_TOOLS)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

fuzz: $(WITH_TOOLS)
	JAX_PLATFORMS=cpu HYPOTHESIS_PROFILE=long $(BIN)/python -m pytest -o faulthandler_timeout=0 tests/fuzz $(ARGS)

bench: $(WITH_TOOLS) .peer/installed
	JAX_PLATFORMS=cpu $(BIN)/python -m benchmarks.report $(ARGS)

# A Python that has the compiler's and the runtime's dependencies is used as it is, so this works with no network.
# CORPUS=dir, which make exports, adds a corpus. ARGS=--help lists the steps and the flags.
gpu-check:
	@if $(PYTHON) -c 'import cupy, llvmlite, ml_dtypes, scipy' 2>/dev/null; then python=$(PYTHON); \
	else $(MAKE) --no-print-directory $(WITH_TOOLS) && python=$(BIN)/python; fi && \
	PYTHONPATH=schemas:service:worker$${PYTHONPATH:+:$$PYTHONPATH} $$python -m benchmarks.gpu_check $(ARGS)

# After a change to the dependencies. Versions stay as they are unless ARGS=--upgrade.
constraints: | $(BIN)/uv
	$(BIN)/uv pip compile --quiet pyproject.toml --all-extras --universal --python-version 3.11 \
		--no-header --no-annotate --output-file constraints.txt $(ARGS)

# The explorer's editor and graph layout, from the versions in tools/vendor/package-lock.json. Only this needs Node.
vendor:
	cd tools/vendor && npm ci --ignore-scripts --no-audit --no-fund && node build.mjs

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "hlod needs Python 3.11: set PYTHON=")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt uv

$(WITH_SERVICE): pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --python .venv --constraint constraints.txt --editable '.[$(RUN_EXTRAS)]'
	@touch $@

$(WITH_TOOLS): $(WITH_SERVICE)
	$(INSTALL) --python .venv --constraint constraints.txt --editable '.[dev]'
	$(INSTALL) --python .venv --no-deps $(FLAX_PACKAGES)
	@touch $@

$(CUDA_VENV)/installed: pyproject.toml constraints.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(CUDA_VENV)
	$(INSTALL) --python $(CUDA_VENV) --constraint constraints.txt --editable '.[cuda]' pytest pytest-xdist
	@touch $@

.peer/installed: | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(PEER_PYTHON) .peer
	$(INSTALL) --python .peer $(PEER_PACKAGES)
	@touch $@
