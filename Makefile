# Every target sets up what it needs, in .venv (test-cuda in .venv-cuda).

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CUDA_VENV ?= .venv-cuda
BUILT_FROM := pyproject.toml CMakeLists.txt kernels/arena_kernels/span_batch.h \
	$(shell find core/native -type f)

# The extra for this machine's driver: cuda12, cuda13, or none with no GPU. Newer drivers'
# banners say "CUDA UMD Version".
CUDA ?= $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA \(UMD \)\?Version: *\(1[23]\)\..*/cuda\2/p')
comma := ,

# The tests start thousands of Pythons, and each would compile the project afresh.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint stubs sanitize test-cuda test-models test-operators test-numpy test-install \
	wheels test-deploy test-image test-gallery test-recipes test-released test-interrupts soak bench gpu-check gpu-bench

demo: $(VENV)/.demo
	$(BIN)/arena-broker demo

test: $(VENV)/.test
	$(BIN)/pytest -n auto --maxprocesses 4 --ignore tests/deploy --ignore tests/frameworks/cuda

lint: $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint proto
	scripts/check_stubs.sh

stubs:
	scripts/generate_stubs.sh

sanitize: $(VENV)/.test $(CUDA_VENV)/.test
	scripts/sanitize.sh $(BIN)/python $(CUDA_VENV)/bin/python

test-cuda: $(CUDA_VENV)/.test
	PATH="$(abspath $(CUDA_VENV))/bin:$$PATH" scripts/with-standin python -m pytest -n 2 tests/frameworks/cuda

test-models: $(VENV)/.test
	$(BIN)/python -m tests.frameworks.cpu.pretrained

test-gallery: $(VENV)/.test
	$(BIN)/python -m tests.faults.debug.unedited

test-recipes: $(VENV)/.test
	$(BIN)/pip install --quiet --group test-recipes
	$(BIN)/pytest tests/docs/recipes.py

test-operators: $(VENV)/.test
	$(BIN)/python -m tests.frameworks.cpu.operator_suite

test-numpy: $(VENV)/.test
	$(BIN)/python -m tests.frameworks.numpy.numpy_suite
	$(BIN)/python -m tests.frameworks.numpy.numpy_suite --debug

test-install: $(VENV)/.lint
	scripts/check_resolution.sh $(BIN)/uv
	scripts/check_install.sh $(BIN)/python

wheels:
	scripts/build_wheels.sh dist $(or $(VERSIONS),3.10 3.11 3.12 3.13 3.14)

test-deploy: $(VENV)/.test
	tests/deploy/run.sh $(BIN)/python

test-image: $(VENV)/.test
	$(BIN)/pip install --quiet --requirement tests/deploy/requirements.txt
	$(BIN)/pytest tests/deploy/test_image.py

test-released: $(VENV)/.test
	tests/released/run.sh $(BIN)/python

test-interrupts: $(VENV)/.test
	$(BIN)/python -m tests.faults.interrupts.sweep
	$(BIN)/python -m tests.faults.interrupts.repeats

soak: $(VENV)/.test
	$(BIN)/python -m tests.faults.soak

bench: $(VENV)/.test $(CUDA_VENV)/.test
	CUDA_VENV=$(CUDA_VENV) $(BIN)/python -m benchmarks $(ONLY)

gpu-check:
	scripts/gpu_python.sh -m tests.gpu_check

gpu-bench:
	scripts/gpu_python.sh -m benchmarks.gpu

$(BIN)/pip $(CUDA_VENV)/bin/pip: %/bin/pip:
	$(PYTHON) -m venv $*
	$@ install --quiet --upgrade pip

$(VENV)/.demo: $(BUILT_FROM) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[demo$(if $(CUDA),$(comma)$(CUDA))]' $(if $(CUDA),'cupy-$(CUDA)x[ctk]')
	touch $@

$(VENV)/.test: $(BUILT_FROM) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[test,$(or $(CUDA),cuda12)]'
	touch $@ $(if $(CUDA),,$(VENV)/.demo) # with no GPU, this is all that the demo needs

$(CUDA_VENV)/.test: $(BUILT_FROM) | $(CUDA_VENV)/bin/pip
	$(CUDA_VENV)/bin/pip install --quiet --editable '.[cuda13]' --group test-cuda
	touch $@

$(VENV)/.lint: pyproject.toml | $(VENV)/.test
	$(BIN)/pip install --quiet --group lint
	touch $@
