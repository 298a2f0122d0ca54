# Each target installs what it lacks, into the build folder and a virtual environment.
#   make run    builds the program and runs a layer; ARGS="--tokens 64" passes options to it
#   make test   builds everything and runs all tests; test-cpp and test-python run one half
#   make lint   runs the formatters' checks, the linters and the check of folder directions
#   make blackwell   adds the optional CUTLASS component to the build folder, and tests it
#   make test-random, test-soak, test-asan, test-asan-python, test-tsan, test-compute-sanitizer, fuzz
#               and scaling gather the evidence of docs/testing.md
#   make test-install, make test-triton, make test-pip, make test-vllm
#   make format, make build, make clean
BUILD ?= build
VENV ?= .venv
PYTHON ?= python3
JOBS ?= $(shell nproc)

BIN := $(abspath $(VENV))/bin
BLACKWELL := $(abspath $(VENV))/blackwell
export CMAKE_GENERATOR ?= Ninja

# Unless the system has Ninja and CMake 3.25 or later, they come from PyPI.
SYSTEM_TOOLS := $(shell (ninja --version && cmake --version) 2>/dev/null)
ifeq ($(shell echo "$(SYSTEM_TOOLS)" | grep -E 'cmake version (3\.2[5-9]|3\.3[0-9]|[4-9])'),)
  TOOLS := $(VENV)/tools.installed
  export PATH := $(BIN):$(PATH)
endif

# The tests that compile kernels would be skipped without NVRTC, so they get the one from PyPI.
SITE_PACKAGES = $(shell "$(BIN)/python" -c "import sysconfig; print(sysconfig.get_path('purelib'))")
WITH_NVRTC = LD_LIBRARY_PATH="$${LD_LIBRARY_PATH:+$$LD_LIBRARY_PATH:}$(SITE_PACKAGES)/nvidia/cu13/lib"

WITH_PYTHON = -DEXPERTILE_BUILD_PYTHON=ON -DPython_EXECUTABLE="$(BIN)/python"
TESTED_PYTHON = $(WITH_NVRTC) PYTHONPATH="$(abspath $(BUILD))/python:tests/python" "$(BIN)/python"

SOURCES = $(shell find cli examples include python reference src tests tools \
                       -name '*.cpp' -o -name '*.hpp' -o -name '*.cuh' -o -name '*.cu')
# clang-tidy would need CUTLASS for these, and minutes.
WITH_CUTLASS = %.cu src/cuda/sm100/%.cuh

.PHONY: run build configure test test-cpp test-python test-triton test-pip test-vllm blackwell lint format clean
.NOTPARALLEL:

run: $(TOOLS)
	cmake -B $(BUILD) $(CMAKE_ARGS)
	cmake --build $(BUILD) --parallel $(JOBS) --target expertile_cli
	$(BUILD)/cli/expertile run $(ARGS)

configure: $(TOOLS) $(VENV)/build.installed
	cmake -B $(BUILD) -DEXPERTILE_BUILD_TESTS=ON $(WITH_PYTHON) $(CMAKE_ARGS)

build: configure
	cmake --build $(BUILD) --parallel $(JOBS)

test: test-cpp test-python

test-cpp: build $(VENV)/nvrtc.installed
	$(WITH_NVRTC) ctest --test-dir $(BUILD) --output-on-failure --no-tests=error $(ARGS)

test-python: build $(VENV)/test.installed
	$(TESTED_PYTHON) -m pytest $(ARGS)

# Triton 3.6's own tests, from the folder python/test of its source, on the tile language.
DEVICE ?= cpu
test-triton: build $(VENV)/test.installed
	$(if $(TRITON_TESTS),,$(error set TRITON_TESTS to Triton's folder python/test))
	cd "$(TRITON_TESTS)" && $(WITH_NVRTC) \
	  PYTHONPATH="$(abspath tests/conformance):$(abspath $(BUILD))/python" "$(BIN)/python" -m pytest \
	  -p stand_in --confcutdir=. --device=$(DEVICE) -q -m interpreter $(ARGS) \
	  $(patsubst %,unit/language/test_%.py,core block_pointer standard)

# What a user of pip gets, in an environment that holds nothing else. This tests the packaging,
# so it is built unoptimised, in a third of the time.
test-pip:
	$(PYTHON) -m venv --clear $(BUILD)/pip
	$(BUILD)/pip/bin/pip install . --config-settings cmake.build-type=None
	$(BUILD)/pip/bin/python -I -c "import expertile; print(expertile.backends())"
	$(BUILD)/pip/bin/expertile run --tokens 4 --shape 256,128,8,2

include tests/evidence.mk

# vLLM brings its own PyTorch, and about 10 GB, so it too gets an environment of its own.
VLLM_VENV ?= $(BUILD)/vllm
test-vllm:
	$(PYTHON) -m venv $(VLLM_VENV)
	$(VLLM_VENV)/bin/python -m pip install --quiet "pip>=25.1"
	$(VLLM_VENV)/bin/python -m pip install --progress-bar off --group vllm .
	$(VLLM_VENV)/bin/python -m pytest tests/vllm $(ARGS)

blackwell: $(TOOLS) $(BLACKWELL)/installed
	cmake -B $(BUILD) -DEXPERTILE_BUILD_TESTS=ON -DEXPERTILE_BLACKWELL=ON \
	      -DEXPERTILE_NVCC="$(BLACKWELL)/nvidia/cu13/bin/nvcc" \
	      -DEXPERTILE_CUTLASS="$(BLACKWELL)/cutlass_library/source/include" $(CMAKE_ARGS)
	cmake --build $(BUILD) --parallel $(JOBS) --target expertile_cli expertile_blackwell_tests
	ctest --test-dir $(BUILD) --output-on-failure --no-tests=error -L blackwell $(ARGS)
	$(BUILD)/cli/expertile info

lint: configure $(VENV)/lint.installed
	@"$(BIN)/clang-format" --dry-run --Werror $(SOURCES)
	"$(BIN)/ruff" format --check
	"$(BIN)/ruff" check
	"$(BIN)/mypy"
	"$(BIN)/python" .ci/check_directions.py
	@"$(BIN)/python" .ci/tidy.py --build $(BUILD) --jobs $(JOBS) $(filter-out $(WITH_CUTLASS),$(SOURCES))

format: $(VENV)/lint.installed
	@"$(BIN)/clang-format" -i $(SOURCES)
	"$(BIN)/ruff" format

clean:
	rm -rf $(BUILD)

$(VENV)/created:
	$(PYTHON) -m venv $(VENV)
	"$(BIN)/python" -m pip install --quiet "pip>=25.1"
	touch $@

# Only nvcc and CUTLASS's headers are wanted, not what its Python package depends on.
$(BLACKWELL)/installed: pyproject.toml $(VENV)/created
	"$(BIN)/python" -m pip install --no-compile --progress-bar off --no-deps --upgrade \
	      --target $(BLACKWELL) --group blackwell
	touch $@

# One of the dependency groups of pyproject.toml.
$(VENV)/%.installed: pyproject.toml $(VENV)/created
	"$(BIN)/python" -m pip install --no-compile --progress-bar off --group $*
	touch $@
