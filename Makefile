# Every target sets up what it needs in .venv. Pass options as in `make serve ARGS="--port 9000"`.
PYTHON ?= python3
BIN := .venv/bin
NATIVE := CMakeLists.txt $(shell find src/partywall/*/native -type f)
# Python compiles what is imported, once. Installers would compile ten times as much.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/pip install --quiet --no-compile

.PHONY: serve test test-engines test-long test-peers lint types bench bytecode system peers sglang llamacpp

serve: .venv/installed
	$(BIN)/partywall serve $(ARGS)

# The workers keep the cores busy, so a second thread of PyTorch's would only spin.
test: .venv/installed-dev system
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

test-engines: .venv/installed-dev
	$(BIN)/pytest --engines tests/engines $(ARGS)

test-long: .venv/installed-dev system
	$(BIN)/pytest --long --engines $(ARGS)

test-peers: .venv/installed-dev system
	$(BIN)/pytest --peers tests/peers tests/upstream/test_llamacpp.py $(ARGS)

lint: types .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports

types: .venv/dev-dependencies
	$(BIN)/mypy

# Any other module of benchmarks/, as in `make bench-fairness`.
bench-%: .venv/installed-dev
	$(BIN)/python -m benchmarks.$* $(ARGS)

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks.serving $(ARGS)

# Importing the tests once compiles them, which each of their workers would otherwise do.
bytecode: .venv/installed-dev
	-$(BIN)/pytest --collect-only -qq > /dev/null

system:
	@harness/install/system.sh

# The tests install these on first use. This does so ahead of them.
peers: sglang llamacpp

sglang: | .venv/has-pip
	@[ "$$(uname -m)" != x86_64 ] || harness/install/sglang.sh

llamacpp: .venv/dev-dependencies
	@harness/install/llamacpp-source.sh
	@harness/install/llamacpp.sh

# An older pip lacks --only-deps, and takes twice as long.
.venv/has-pip:
	$(PYTHON) -m venv .venv
	$(INSTALL) 'pip>=26.3'
	@touch $@

.venv/installed: pyproject.toml $(NATIVE) | .venv/has-pip
	$(INSTALL) --editable .
	@touch .venv/built $@

# In two parts, so that with --jobs the engine compiles while the rest is installed.
.venv/installed-dev: .venv/built .venv/dev-dependencies
	@touch .venv/installed $@

.venv/built: pyproject.toml $(NATIVE) | .venv/has-pip
	$(INSTALL) --no-deps --editable .
	@touch $@

.venv/dev-dependencies: pyproject.toml | .venv/has-pip
	$(INSTALL) --only-deps '.[dev]'
	@touch $@
