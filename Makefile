# Each target installs what it needs: system packages with apt-get, and Python packages into .venv.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
PACKAGES := g++ cmake ninja-build ccache python3-dev python3-venv \
            libhwy-dev libfmt-dev libxxhash-dev libprotozero-dev libgtest-dev
CXX_FILES = $$(git ls-files '*.cpp' '*.hpp' '*.cuh' '*.c' '*.h')
GPU_EXTRA := $(if $(shell nvidia-smi -L 2>/dev/null),[cuda])
# Lets ccache share results between checkouts.
export CCACHE_BASEDIR := $(CURDIR)

.PHONY: build demo test test-opinfo bench-pytorch test-zoo test-models test-keras test-sanitizer bench-cpu bench-gpu bench-keras bench-traffic lint format packages lint-packages clean
.PRECIOUS: .venv/%.installed

build: .venv/build.installed
	@echo "Building Castiron, and installing it into .venv. A clean build takes a few minutes."
	$(PIP) --no-build-isolation -Cbuild-dir=build -Ccmake.define.CASTIRON_TESTS=ON '.$(GPU_EXTRA)'

demo: build .venv/demo.installed
	$(BIN)/python examples/rank_sentences.py

test: build .venv/test.installed
	cmake --build build --target castiron_tests
	build/tests/cpp/castiron_tests --gtest_brief=1
	$(BIN)/python -m pytest --quiet -n auto --maxprocesses 8

test-opinfo: build .venv/test.installed
	$(BIN)/python bench/opinfo.py --jobs $$(nproc)

bench-pytorch: build .venv/zoo.installed
	$(BIN)/python bench/from_pytorch.py --device $(if $(GPU_EXTRA),cuda,cpu)

test-zoo: build .venv/zoo.installed
	$(BIN)/python -m pytest -m zoo

test-models: build .venv/models.installed
	$(BIN)/python -m pytest -m models

test-keras: build .venv/test.installed
	$(BIN)/python -m pytest -m keras

bench-keras: build .venv/zoo.installed
	$(BIN)/python bench/keras_cpu.py

# Tuning repeats the kernels that the other tests run once.
test-sanitizer: build .venv/test.installed
	for tool in memcheck racecheck; do \
	  compute-sanitizer --tool $$tool --error-exitcode 1 $(BIN)/python -m pytest --quiet tests/test_graphs.py \
	    tests/test_gpu_kernels.py -k '(cuda or large) and not (compile or tuned or bf)' || exit; \
	done

bench-cpu bench-gpu bench-traffic: bench-%: build .venv/zoo.installed
	$(BIN)/python bench/$*.py

lint: build lint-packages .venv/lint.installed
	clang-format-14 --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python scripts/tidy.py build

format: lint-packages .venv/lint.installed
	clang-format-14 -i $(CXX_FILES)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

packages:
	@scripts/install-packages.sh $(PACKAGES)

lint-packages:
	@scripts/install-packages.sh clang-format-14 clang-tidy-14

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
