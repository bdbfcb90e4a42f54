# Every target does its own set-up, in .venv.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

CXX_FILES := $(shell find csrc -name '*.cpp' -o -name '*.h')
BUILD_INPUTS := $(CXX_FILES) CMakeLists.txt cmake/Torch.cmake pyproject.toml \
                $(shell find csrc src -type d -not -name __pycache__)

.PHONY: build demo test conformance sanitize bench lint tidy format clean

build: .venv/.built

# make demo TEXT=book.txt
demo: build
	python examples/char_gru.py $(if $(TEXT),"$(TEXT)")

test: build
	python -m pytest

# Every OpInfo and ModuleInfo sample. `make test` runs a slice of them.
conformance: build
	SOFTNPU_TEST_ALL=1 OMP_NUM_THREADS=1 python -m pytest tests/conformance --numprocesses=auto

# make bench ARGS="gru lstm"
bench: build
	python -m benchmarks $(ARGS)

lint: build .venv/.lint-tools
	clang-format --dry-run --Werror $(CXX_FILES)
	ruff format --check .
	ruff check .
	mypy

tidy: build .venv/.lint-tools
	python .ci/clang_tidy.py build/release

format: .venv/.lint-tools
	clang-format -i $(CXX_FILES)
	ruff check --fix-only .
	ruff format .

clean:
	rm -rf build .venv

.venv/.tools: requirements-dev.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r $<
	touch $@

.venv/.lint-tools: requirements-lint.txt .venv/.tools
	$(BIN)/pip install --quiet -r $<
	touch $@

.venv/.built: .venv/.tools $(BUILD_INPUTS)
	@echo "Building softnpu. The first build takes a few minutes."
	$(BIN)/pip install --quiet --no-build-isolation --no-deps --editable . \
	    --config-settings=build-dir=build/release --config-settings=install.strip=false
	touch $@
