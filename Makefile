PYTHON ?= python3
# The release that the figures in the docs were measured with. `make TORCH=torch` takes the newest.
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: setup test lint demo bench

setup: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Two processes share the cores, so their idle threads must sleep. A file's tests share fixtures.
test: lint
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -n 2 --dist loadfile

bench: setup
	$(BIN)/polyhead bench

-include demo.mk gpu.mk
