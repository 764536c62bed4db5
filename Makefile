PYTHON ?= python3
# The release that the figures in the docs were measured with. `make TORCH=torch` takes the newest.
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: setup browser emulator test lint demo bench

setup: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile "$(TORCH)" --editable ".[dev]"
	touch $@

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The explorer's tests drive Chromium, and the kernels for Arm run under QEMU. Without apt, put Chromium on the
# PATH yourself; the tests for Arm are then skipped.
AS_ROOT = $(if $(filter 0,$(shell id -u)),,sudo)
APT_INSTALL = $(AS_ROOT) apt-get update -qq && $(AS_ROOT) apt-get install -qq -y --no-install-recommends
EMULATOR = qemu-user-static binutils-aarch64-linux-gnu libc6-arm64-cross
browser:
	command -v chromium || { $(APT_INSTALL) chromium; }

# It follows `browser`, as apt does one thing at a time.
emulator: browser
	! command -v apt-get || dpkg -s $(EMULATOR) >/dev/null 2>&1 || { $(APT_INSTALL) $(EMULATOR); }

# Two processes share the cores, so their idle threads must sleep. A file's tests share fixtures.
test:
	$(MAKE) --jobs 2 lint emulator
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -n 2 --dist loadfile

bench: setup
	$(BIN)/polyhead bench

-include demo.mk gpu.mk
