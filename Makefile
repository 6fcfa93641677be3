# Every target sets up what it needs, in .venv.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILT_FROM := pyproject.toml CMakeLists.txt kernels/arena_kernels/span_batch.h \
	$(shell find core/native -type f)

# The extra for this machine's driver: cuda12, cuda13, or none with no GPU.
CUDA ?= $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: \(1[23]\)\..*/cuda\1/p')
comma := ,

.PHONY: demo test lint stubs sanitize test-numpy test-deploy soak bench gpu-check gpu-bench

demo: $(VENV)/.demo
	$(BIN)/arena-broker demo

test: $(VENV)/.test
	$(BIN)/pytest -n auto --maxprocesses 4 --ignore tests/deploy

lint: $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/buf lint proto
	scripts/check_stubs.sh

stubs:
	scripts/generate_stubs.sh

sanitize: $(VENV)/.test
	scripts/sanitize.sh $(BIN)/python

test-numpy: $(VENV)/.test
	$(BIN)/python -m tests.hooks.numpy_suite

test-deploy: $(VENV)/.test
	tests/deploy/run.sh $(BIN)/python

soak: $(VENV)/.test
	$(BIN)/python -m tests.soak

bench: $(VENV)/.test
	$(BIN)/python -m benchmarks $(ONLY)

gpu-check:
	scripts/gpu_python.sh -m tests.gpu_check

gpu-bench:
	scripts/gpu_python.sh -m benchmarks.gpu

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade pip

$(VENV)/.demo: $(BUILT_FROM) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[demo$(if $(CUDA),$(comma)$(CUDA))]' $(if $(CUDA),'cupy-$(CUDA)x[ctk]')
	touch $@

$(VENV)/.test: $(BUILT_FROM) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[test,$(or $(CUDA),cuda12)]'
	touch $@

$(VENV)/.lint: pyproject.toml | $(VENV)/.test
	$(BIN)/pip install --quiet --group lint
	touch $@
