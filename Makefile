PYTHON ?= python3
BIN := .venv/bin
# The tests start thousands of processes, and none should compile the code anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-systemd lint simulate mutate soak bench

demo: .venv/installed
	@$(BIN)/consumer demo

test: .venv/installed-dev
	$(BIN)/pytest -q -n 6 --dist worksteal

test-slow: .venv/installed-dev
	$(BIN)/pytest -q -n 6 --dist worksteal -m slow

test-systemd: .venv/installed-dev
	$(BIN)/python -m tests.systemd

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

simulate: .venv/installed-dev
	$(BIN)/python -m tests.simulation $(ARGS)

mutate: .venv/installed-dev
	$(BIN)/python -m tests.simulation.mutate $(ARGS)

soak: .venv/installed-dev
	$(BIN)/python -m tests.soak $(ARGS)

bench: .venv/installed-bench .venv/plain/installed
	CONSUMER=$(CURDIR)/.venv/plain/bin/consumer $(BIN)/python -m tests.bench $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	@touch $@ .venv/installed

.venv/installed-bench: .venv/installed-dev
	$(BIN)/python -m pip install --quiet --editable '.[dev,bench]'
	@touch $@

# The worker as users install it: our libraries load more when the test tools are there.
.venv/plain/installed: pyproject.toml | $(BIN)/python
	$(PYTHON) -m venv .venv/plain
	.venv/plain/bin/python -m pip install --quiet --editable '.[postgres,redis]'
	@touch $@
