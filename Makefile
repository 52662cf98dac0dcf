PYTHON ?= python3
BIN := .venv/bin
# The tests start thousands of processes, and none should compile the code anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs test test-slow test-newest test-oldest test-systemd test-container lint simulate mutate soak bench

demo: .venv/installed
	@$(BIN)/consumer demo

test: .venv/installed-dev
	$(BIN)/pytest -q -n 6 --dist worksteal

test-slow: .venv/installed-dev
	$(BIN)/pytest -q -n 6 --dist worksteal -m slow

# The store's tests on conda-forge's newest Python and SQLite, and again in SQLite's defensive mode. It needs micromamba.
STORE_TESTS := -q -n 6 --dist worksteal tests/store tests/migration tests/moving
test-newest: .venv/newest/installed
	.venv/newest/bin/pytest $(STORE_TESTS)
	TEST_SQLITE_DEFENSIVE=1 .venv/newest/bin/pytest $(STORE_TESTS)

# The lowest versions that pyproject.toml allows must install together, and pass a smoke test. OLDEST_TESTS widens it.
OLDEST_TESTS ?= tests/config tests/commands/test_demo.py
test-oldest: .venv/oldest/installed
	.venv/oldest/bin/pytest -q -n 6 --dist worksteal $(OLDEST_TESTS)

test-container: .venv/installed-dev
	$(BIN)/python -m tests.container

test-systemd: .venv/installed-dev
	$(BIN)/python -m tests.systemd

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Rewrites the references in docs/commands.md and docs/configuration.md from the code.
docs: .venv/installed-dev
	$(BIN)/python -m tests.manual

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

.venv/newest/installed: pyproject.toml | $(BIN)/python
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv/newest --channel conda-forge python libsqlite pip
	.venv/newest/bin/python -m pip install --quiet --editable '.[dev]'
	@touch $@

# Each "name>=floor" in pyproject.toml becomes the constraint name==floor. The linters need newer versions.
.venv/oldest/installed: pyproject.toml | $(BIN)/python
	$(PYTHON) -m venv .venv/oldest
	grep -oE '"[][a-z0-9-]+>=[0-9.]+' pyproject.toml | sed -E 's/"|\[.*\]//g; s/>=/==/' > .venv/oldest/floors.txt
	.venv/oldest/bin/python -m pip install --quiet --constraint .venv/oldest/floors.txt --editable '.[postgres,redis]' \
		hypothesis jsonschema pytest pytest-timeout pytest-xdist trustme
	@touch $@
