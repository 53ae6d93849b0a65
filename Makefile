PYTHON ?= python3
BIN := .venv/bin
# The tests' many databases are made in memory, where there is room.
SCRATCH := $(shell df -Pk /dev/shm 2>/dev/null | awk 'NR == 2 && $$4 > 8000000 {print "TMPDIR=/dev/shm"}')
# They wait much of the time, so there are more of them at once than CI has cores.
PYTEST := $(SCRATCH) $(BIN)/pytest --numprocesses 3 --dist worksteal
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

# Many tests start wakegate anew, which takes far longer without cached bytecode.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help demo test test-long test-versions test-real-model lint format test-host chaos soak constraints

help: ## list these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-14s %s\n", $$1, $$2}' Makefile

demo: .venv/.core ## watch the real daemon work on a temporary ticket queue
	$(BIN)/wakegate demo

test: .venv/.dev ## run the tests; those whose server is missing are skipped and named
	$(PYTEST) -m 'not long' $(ARGS)

test-long: .venv/.dev ## run the long tests: kills, upgrades, properties, large sizes and the browser
	$(PYTEST) -m long $(ARGS)

SERVERS ?= postgresql-14 postgresql-18 mysql-8.4

test-versions: .venv/.dev ## run the database tests on each of SERVERS, which .ci/install installs
	@failed=; for server in $(SERVERS); do \
		WG_SERVER=$$server $(PYTEST) -m versions $(ARGS) \
			|| failed="$$failed $$server"; \
	done; [ -z "$$failed" ] || { echo "Failed on:$$failed" >&2; exit 1; }

lint: .venv/.dev ## check style, types and the import layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict wakegate
	$(BIN)/lint-imports --no-cache

format: .venv/.dev ## format the code
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

chaos: .venv/.dev ## put three replicas through 200 faults, then check every promise
	$(BIN)/python -m tests.faults.chaos $(ARGS)

test-host: .venv/.dev ## run pgbench and migrations beside the worst filters; fail if any waits 2 s
	$(BIN)/python -m tests.host.load $(ARGS)

soak: .venv/.dev ## run under load for 20 minutes; fail if memory, connections or tables grow
	$(BIN)/python -m tests.faults.soak $(ARGS)

GGUF ?= $(HOME)/.cache/wakegate/smollm2-135m-instruct.gguf

test-real-model: .venv/.dev $(GGUF) ## run tiers 2 and 3 and Prompt targets on llama.cpp's llama-server
	WG_GGUF=$(GGUF) $(BIN)/pytest -rP tests/llm/real/served.py

$(GGUF): | .venv/.dev
	mkdir -p $(@D)
	$(BIN)/uv run --no-project --isolated --with gguf,huggingface-hub,safetensors python tests/llm/real/convert.py $@

constraints: .venv/.dev ## pin what pyproject.toml needs; ARGS=--upgrade moves to the newest versions
	$(BIN)/uv pip compile --quiet --universal --python-version 3.15 --all-extras --no-header --no-annotate \
		--output-file constraints.txt pyproject.toml $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15) and "wakegate needs Python 3.15+: set PYTHON")'
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	@touch $@ .venv/.core

.PHONY: bench
bench: .venv/.dev build/peers/.installed ## measure each workload beside its peers; ARGS names some
	$(BIN)/python -m benchmarks $(ARGS)

# Dagster does not yet list this Python among its own.
build/peers/.installed: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv build/peers
	build/peers/bin/python -m pip install --quiet --disable-pip-version-check --ignore-requires-python --requirement $<
	@touch $@
