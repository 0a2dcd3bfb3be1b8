# Each target installs what it needs: system packages with apt-get, and Python packages into .venv.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
PACKAGES := g++ cmake ninja-build ccache python3-dev python3-venv \
            libhwy-dev libfmt-dev libxxhash-dev libprotozero-dev libutfcpp-dev nlohmann-json3-dev libgtest-dev
CXX_FILES = $$(git ls-files '*.cpp' '*.hpp' '*.cuh' '*.c' '*.h')
GPU_EXTRA := $(if $(shell nvidia-smi -L 2>/dev/null),[cuda])
# Lets ccache share results between checkouts.
export CCACHE_BASEDIR := $(CURDIR)
export CCACHE_NOHASHDIR := 1
export CCACHE_SLOPPINESS := pch_defines,time_macros,include_file_mtime,include_file_ctime
# ONNX Runtime, the oracle and peer, would otherwise report its use over the network.
export ORT_DISABLE_TELEMETRY := 1
FUZZ_SECONDS ?= 900
WHEEL_PYTHONS ?= 3.12 3.11 3.10
NEWEST_TESTS ?= $(patsubst %,tests/pytorch/test_%.py,snapshot guards changing backend attention_masks state_and_files) \
                $(patsubst %,tests/robustness/test_%.py,cancellation changing_files) \
                $(patsubst %,tests/api/test_%.py,conversions errors cli_arguments) \
                $(patsubst %,tests/compiler/test_%.py,range_of_floats special_values stages) \
                $(patsubst %,tests/onnx/test_%.py,operators newest_opset node_tests)

.PHONY: build demo test test-opinfo bench-pytorch test-zoo test-models test-keras test-sanitizer bench-cpu
.PHONY: bench-gpu bench-keras bench-traffic lint format packages lint-packages clean test-asan-tsan
.PHONY: bench-weights test-aarch64 test-long test-shipping fuzz bench-conformance bench-latency clang-packages test-newest
.PHONY: bench-fields bench-heavy-ops bench-gpu-ops bench-generate bench-quantized bench-accuracy bench-detector
.PHONY: test-pipelines bench-pipelines
.PHONY: test-breadth test-sweep
.PHONY: wheel test-wheel tritonclient test-hosts bench-hosts
.PRECIOUS: .venv/%.installed

build: .venv/build.installed
	@echo "Building Castiron, and installing it into .venv. A clean build takes a few minutes."
	$(BIN)/python -m pip install --verbose --disable-pip-version-check --no-build-isolation -Cbuild-dir=build \
	  -Ccmake.define.CASTIRON_TESTS=ON '.$(GPU_EXTRA)'

demo: build .venv/demo.installed
	$(BIN)/python examples/rank_sentences.py

test: build .venv/test.installed
	cmake --build build --target castiron_tests
	build/tests/cpp/castiron_tests --gtest_brief=1
	$(BIN)/python -m pytest --quiet -n auto --maxprocesses 8

# Not in CI, since a release of PyTorch could break it at any time.
test-newest: NEWEST := build/newest/bin/python
test-newest: packages
	$(PYTHON) -m venv --clear build/newest
	$(NEWEST) -m pip install --quiet 'pip>=25.1'
	$(NEWEST) -m pip install --quiet --group newest
	$(NEWEST) -m pip install --quiet --no-build-isolation -Cbuild-dir=build/newest/cmake '.$(GPU_EXTRA)'
	$(NEWEST) -m pytest --quiet $(NEWEST_TESTS)

test-opinfo: build .venv/test.installed
	$(BIN)/python -m tests.pytorch.opinfo --jobs $$(nproc)

test-breadth: build .venv/test.installed
	$(BIN)/python -m pytest -m breadth tests/pytorch

test-sweep: build .venv/models.installed
	$(BIN)/python -m tests.sweep --jobs $$(nproc)

bench-pytorch: build .venv/zoo.installed
	$(BIN)/python bench/torch_backend.py --device $(if $(GPU_EXTRA),cuda,cpu)
	$(BIN)/python bench/from_pytorch.py --device $(if $(GPU_EXTRA),cuda,cpu)

bench-generate: build .venv/models.installed
	$(BIN)/python bench/generate.py

bench-weights: build .venv/models.installed
	$(BIN)/python bench/refit.py --device $(if $(GPU_EXTRA),cuda,cpu)
	$(if $(GPU_EXTRA),$(BIN)/python bench/large_model.py)

test-zoo: build .venv/zoo.installed
	$(BIN)/python -m pytest -m zoo

test-models: build .venv/models.installed
	$(BIN)/python -m pytest -m models

test-keras: build .venv/test.installed
	$(BIN)/python -m pytest -m keras

bench-keras: build .venv/zoo.installed
	$(BIN)/python bench/keras_cpu.py

test-aarch64: packages
	@scripts/install-packages.sh g++-aarch64-linux-gnu qemu-user
	scripts/test-aarch64.sh

test-long: build .venv/test.installed
	CASTIRON_RANDOM_GRAPHS=20000 $(BIN)/python -m pytest -n auto tests/compiler/test_random_graphs.py -k 'not kernels_compile'
	CASTIRON_ENDURANCE=10 $(BIN)/python -m pytest tests/robustness/test_endurance.py tests/gpu/test_size_limits.py

build/%/build.ninja: | packages clang-packages
	cmake -S . -B $(@D) -GNinja -DCMAKE_CXX_COMPILER=clang++-14 -DCASTIRON_SANITIZE=$* -DCASTIRON_TESTS=ON \
	  -DCASTIRON_PYTHON=OFF

# The sanitizers of Clang 14 cannot cope with the widest address randomisation of newer kernels.
UNRANDOMISED := $(shell setarch -R true 2>/dev/null && echo setarch -R)

test-asan-tsan: build/address/build.ninja build/thread/build.ninja
	cmake --build build/address --target castiron_tests castiron_fuzzer -j $$(nproc)
	$(UNRANDOMISED) build/address/tests/cpp/castiron_tests --gtest_brief=1
	cmake --build build/thread --target castiron_tests -j $$(nproc)
	$(UNRANDOMISED) build/thread/tests/cpp/castiron_tests --gtest_brief=1 --gtest_filter='Threads.*:Team.*:Gate.*'

fuzz: build .venv/test.installed build/address/build.ninja
	cmake --build build/address --target castiron_fuzzer
	$(BIN)/python -m tests.robustness.fuzz.seeds build/corpus
	for corpus in build/corpus/*/; do \
	  $(UNRANDOMISED) build/address/tests/cpp/castiron_fuzzer $$corpus -artifact_prefix=build/ -max_len=16000 \
	    -timeout=60 -max_total_time=$(FUZZ_SECONDS) || exit; \
	done

bench-conformance: build .venv/test.installed
	$(BIN)/python -m tests.onnx.conformance

test-pipelines: build .venv/pipelines.installed
	$(BIN)/python -m pytest --quiet -m pipelines tests/onnx/test_pipelines.py

bench-pipelines: build .venv/pipelines.installed
	$(BIN)/python bench/pipelines.py

bench-latency: build .venv/test.installed
	$(BIN)/python bench/latency.py

test-sanitizer: build .venv/test.installed
	scripts/sanitize-kernels.sh $(BIN)/python memcheck
	scripts/sanitize-kernels.sh $(BIN)/python racecheck

bench-cpu: build .venv/cpu-peers.installed
	$(BIN)/python bench/cpu.py
	$(BIN)/python bench/cpu_costs.py

bench-fields: build .venv/models.installed
	$(BIN)/python bench/$(if $(GPU_EXTRA),fields,fields_cpu).py

bench-detector: build .venv/zoo.installed
	$(BIN)/python bench/detector.py --device $(if $(GPU_EXTRA),cuda,cpu)

bench-heavy-ops: build .venv/zoo.installed
	$(BIN)/python bench/heavy_ops.py

bench-gpu-ops: build .venv/zoo.installed
	$(BIN)/python bench/gpu_ops.py

bench-quantized: build .venv/zoo.installed
	$(BIN)/python bench/$(if $(GPU_EXTRA),gpu_quantized,quantized).py
	$(if $(GPU_EXTRA),$(BIN)/python bench/generate_quantized.py)

bench-accuracy: build .venv/accuracy.installed
	$(BIN)/python bench/quantized_accuracy.py

bench-gpu bench-traffic: bench-%: build .venv/zoo.installed
	$(BIN)/python bench/$*.py

wheel: packages
	scripts/build-wheels.sh $(WHEEL_PYTHONS)

test-wheel: wheel build .venv/test.installed
	$(BIN)/python -m pytest -m wheel

tritonclient: .venv/hosts.installed
	$(PIP) --no-deps 'tritonclient>=2.51'

test-hosts: build tritonclient
	$(BIN)/python -m pytest -m hosts

bench-hosts: build tritonclient
	$(BIN)/python bench/onnxruntime_provider.py --device $(if $(GPU_EXTRA),cuda,cpu)
	$(BIN)/python bench/triton_batching.py --device $(if $(GPU_EXTRA),cuda,cpu)

test-shipping: build .venv/shipping.installed
	@scripts/install-packages.sh strace iproute2
	$(BIN)/python -m pytest -m shipping

lint: build lint-packages .venv/lint.installed
	clang-format-14 --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python scripts/check_layers.py
	$(BIN)/python scripts/tidy.py build

format: lint-packages .venv/lint.installed
	clang-format-14 -i $(CXX_FILES)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

packages:
	@scripts/install-packages.sh $(PACKAGES)

clang-packages:
	@scripts/install-packages.sh clang-14 libclang-rt-14-dev

lint-packages:
	@scripts/install-packages.sh clang-format-14 clang-tidy-22

.venv/created: | packages
	$(PYTHON) -m venv .venv
	$(PIP) 'pip>=25.1'
	@touch $@

.venv/%.installed: pyproject.toml .venv/created
	@echo "Installing the Python packages of the '$*' group into .venv."
	$(PIP) --group $*
	@touch $@

clean:
	rm -rf build .venv
