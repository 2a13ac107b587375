PYTHON ?= python3
BIN := .venv/bin
# A spinning thread would take the core that the other worker needs.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest -q --numprocesses 2 --dist loadfile
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt $(wildcard csrc/*.* csrc/simd/*)

# The tests use a small part of what is installed, and Python compiles that part once, as it is used.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-all lint benchmark

install: .venv/installed

demo: .venv/installed
	$(BIN)/python examples/demo/demo.py

test: lint
	$(PYTEST)
	NIBBLETUNE_BACKEND=reference $(PYTEST) tests/quant tests/training/test_loss.py

test-all: test
	$(PYTEST) --dist load -m exhaustive
	NIBBLETUNE_BACKEND=reference $(PYTEST) $(addprefix tests/,adapters decoding hf models objectives tasks training)

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

benchmark: .venv/dev-installed
	$(BIN)/python benchmarks/training.py --gsm8k "$(GSM8K)"

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/dev-installed: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@ .venv/installed
