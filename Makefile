# Every target sets up what it needs in .venv. Pass options as in `make serve ARGS="--port 9000"`.
PYTHON ?= python3
BIN := .venv/bin
NATIVE := CMakeLists.txt $(shell find src/partywall/*/native -type f)
# Python compiles what is imported, once. Installers would compile ten times as much.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/pip install --quiet --no-compile

.PHONY: serve test test-engines test-long test-peers lint bench system peers sglang llamacpp

serve: .venv/installed
	$(BIN)/partywall serve $(ARGS)

test: .venv/installed-dev system
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

test-engines: .venv/installed-dev
	$(BIN)/pytest --engines tests/engines $(ARGS)

test-long: .venv/installed-dev system
	$(BIN)/pytest --long --engines $(ARGS)

test-peers: .venv/installed-dev system
	$(BIN)/pytest --peers tests/peers tests/upstream/test_llamacpp.py $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Any other module of benchmarks/, as in `make bench-fairness`.
bench-%: .venv/installed-dev
	$(BIN)/python -m benchmarks.$* $(ARGS)

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks.serving $(ARGS)

system:
	@harness/install/system.sh

# The tests install these on first use. This does so ahead of them.
peers: sglang llamacpp

sglang: | $(BIN)/pip
	@[ "$$(uname -m)" != x86_64 ] || harness/install/sglang.sh

llamacpp: .venv/installed-dev
	@harness/install/llamacpp-source.sh
	@harness/install/llamacpp.sh

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml $(NATIVE) | $(BIN)/pip
	$(INSTALL) --editable .
	@touch $@

.venv/installed-dev: pyproject.toml $(NATIVE) | $(BIN)/pip
	$(INSTALL) --editable '.[dev]'
	@touch .venv/installed $@
