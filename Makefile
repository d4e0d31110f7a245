# Each goal installs what it lacks. docs/building.md describes them.

BUILD ?= build
VENV ?= .venv
PYTHON ?= python3
JOBS ?= $(shell nproc)

BUILD_PACKAGES := g++ cmake ninja-build libfmt-dev libxxhash-dev libhwy-dev nlohmann-json3-dev \
	libcli11-dev
TEST_PACKAGES := ccache libgtest-dev libgmock-dev libboost-context-dev openmpi-bin
LINT_PACKAGES := git clang-format clang-tidy-22 libclang-rt-22-dev libomp-22-dev
LINT_WHEELS := 'ruff>=0.14,<1' 'mypy>=1.18,<3' numpy 'apache-tvm-ffi<0.2'

CLI := $(BUILD)/bin/sparsetile
PIP_INSTALL := $(VENV)/bin/python -m pip install --quiet --no-compile
WITH_NVRTC := scripts/with-nvrtc.sh $(CLI) $(VENV)
PYTEST := SPARSETILE_CLI=$(abspath $(CLI)) $(WITH_NVRTC) $(VENV)/bin/python -m pytest \
	tests/python tests/cli
CTEST := $(WITH_NVRTC) ctest --test-dir $(BUILD) --output-on-failure --no-tests=error
SOURCES = git ls-files '*.h' '*.cpp' '*.cuh'

# With ccache, the wheel's build reuses the library's objects: paths count from each build folder,
# and both name the compiler alike.
export CCACHE_BASEDIR = $(abspath $(BUILD))
export CXX
LAUNCHER = CMAKE_CXX_COMPILER_LAUNCHER=$$(command -v ccache)
CONFIGURE = cmake -S . -G Ninja --log-level=WARNING -DCMAKE_UNITY_BUILD=ON -D$(LAUNCHER)

.PHONY: demo test test-gpu lint format cli test-build test-programs package card-suite card-sample
MAKEFLAGS += --no-print-directory

demo: cli
	@if $(CLI) info | grep -q 'cuda:0'; then $(WITH_NVRTC) $(CLI) demo; else $(CLI) demo; fi

# Tests run side by side, so a thread that spins while it waits would starve the others.
test test-gpu: export OMP_WAIT_POLICY = passive

test: test-build
	$(WITH_NVRTC) ctest --test-dir $(BUILD) -j $(JOBS) --output-on-failure --no-tests=error
	$(PYTEST)

test-gpu: export SPARSETILE_REQUIRE_GPU = 1
test-gpu: cli
	@$(CLI) info | grep 'cuda:0' || { $(CLI) info; echo 'test-gpu: no GPU' >&2; exit 1; }
	$(MAKE) test-build
	$(MAKE) card-suite
	$(MAKE) card-suite-as-sm_80 card-suite-as-sm_89
	$(MAKE) card-sample-as-sm_86 card-sample-as-sm_100 card-sample-as-sm_120
	SPARSETILE_ALL_KERNELS=1 $(CTEST) -R PortableKernels

lint: $(VENV)/.lint-tools
	scripts/install-packages.sh $(BUILD_PACKAGES) $(TEST_PACKAGES) $(LINT_PACKAGES)
	$(SOURCES) | xargs clang-format --dry-run --Werror
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/ruff check
	$(VENV)/bin/mypy
	$(CONFIGURE) -B $(BUILD)/lint -DSPARSETILE_BUILD_PYTHON=ON \
		-DPython_EXECUTABLE=$(abspath $(VENV))/bin/python
	scripts/tidy.sh $(BUILD)/lint $(JOBS)

format: $(VENV)/.lint-tools
	scripts/install-packages.sh git clang-format
	$(SOURCES) | xargs clang-format -i
	$(VENV)/bin/ruff check --select I --fix
	$(VENV)/bin/ruff format

# The steps that the goals share.

cli:
	@scripts/install-packages.sh $(BUILD_PACKAGES)
	$(CONFIGURE) -B $(BUILD) -DSPARSETILE_BUILD_TESTS=OFF
	cmake --build $(BUILD) -j $(JOBS) --target sparsetile_cli

card-suite:
	$(WITH_NVRTC) $(CLI) precompile
	$(CTEST) -R 'Gpu|^Ptx'
	$(PYTEST) -m gpu

card-sample:
	$(CTEST) -R '(Random|Property).*/Gpu|^Ptx'

# A card cannot run as one whose instructions it lacks.
AS_CARD = export SPARSETILE_ARCH=$*; if $(CLI) info | grep 'cuda:0: .* path'; then $(MAKE) $(1); \
	else echo 'test-gpu: skipped, since this card cannot run as $*'; fi

card-suite-as-%:
	@$(call AS_CARD,card-suite)

card-sample-as-%:
	@$(call AS_CARD,card-sample)

# The library comes first, for ccache. Then pip unpacks while the tests compile.
test-build:
	scripts/install-packages.sh $(BUILD_PACKAGES) $(TEST_PACKAGES)
	$(CONFIGURE) -B $(BUILD) -DSPARSETILE_BUILD_TESTS=ON
	cmake --build $(BUILD) -j $(JOBS) --target sparsetile_cli
	$(MAKE) -j 2 test-programs package

test-programs:
	cmake --build $(BUILD) -j $(JOBS)

package: | $(VENV)/bin/pip
	$(LAUNCHER) $(PIP_INSTALL) --config-settings build-dir=$(BUILD)/wheel '.[test]'

$(VENV)/.lint-tools: Makefile | $(VENV)/bin/pip
	$(PIP_INSTALL) $(LINT_WHEELS)
	touch $@

$(VENV)/bin/pip:
	$(PYTHON) -c 'import ensurepip' 2>/dev/null || scripts/install-packages.sh python3-venv
	$(PYTHON) -m venv $(VENV)
