# Every target sets up what it needs in .venv. Pass options as in `make serve ARGS="--port 9000"`.
PYTHON ?= python3
BIN := .venv/bin
NATIVE := CMakeLists.txt $(shell find src/partywall/engine/native -type f)

.PHONY: serve test test-long test-peers lint bench system

serve: .venv/installed
	$(BIN)/partywall serve $(ARGS)

test: .venv/installed-dev system
	$(BIN)/pytest $(ARGS)

test-long: .venv/installed-dev system
	$(BIN)/pytest --long $(ARGS)

test-peers: .venv/installed-dev system
	$(BIN)/pytest --peers tests/peers tests/upstream/test_llamacpp.py $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# audit, fairness, gateway, tenants or watching
bench-%: .venv/installed-dev
	$(BIN)/python -m benchmarks.$* $(ARGS)

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks.serving $(ARGS)

system:
	@harness/install/system.sh

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml $(NATIVE) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/installed-dev: pyproject.toml $(NATIVE) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch .venv/installed $@
