PYTHON ?= python3
BIN := .venv/bin
BENCHMARKS ?= trainer alarms self_check prepare connections scale recovery
CLUSTER_TIERS := tests/api_server tests/e2e
GPU_PYTHON ?= $(if $(wildcard .venv/.installed),$(BIN)/python,$(PYTHON))
GPU_PYTHON_VERSION ?= 3.12
GPU_MINUTES ?= 8
PYTEST := $(BIN)/pytest --quiet --durations 15
# Whole files, so that each file's fixtures are made once, and in order, so that short ones come last.
TWO_AT_A_TIME := --numprocesses 2 --dist loadfile --no-loadscope-reorder
# Kept for the next clone, since checking torch and transformers takes minutes.
MYPY_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/mptj/mypy
GPU := $(GPU_PYTHON) -B -u -m scripts.gpu

.PHONY: install demo check test test-null-gpu lint images null-gpu bench generate cluster-up cluster-down
.PHONY: test-unit test-clusters test-e2e test-api-server test-machine test-ranks
.PHONY: release architectures gpu gpu-tests gpu-table gpu-layout-rows gpu-wheels

# The tests start hundreds of interpreters, and each would compile our modules again.
unexport PYTHONDONTWRITEBYTECODE

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[trainer,trackers,dev]'
	touch $@

demo: install
	$(BIN)/python -m tests.cluster demo

cluster-up: install
	$(BIN)/python -m tests.cluster up

cluster-down: install
	$(BIN)/python -m tests.cluster down

generate: install
	$(BIN)/python -m scripts.generate

# This installs nothing. The script reads REGISTRY and the other variables from its environment.
# `value` keeps make from expanding a `$` in them.
override BUILD_FLAGS := $(value BUILD_FLAGS)
override GIT_TAG := $(value GIT_TAG)
override REGISTRY := $(value REGISTRY)
export BUILD_FLAGS GIT_TAG REGISTRY
release:
	@$(PYTHON) scripts/release.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --cache-dir $(MYPY_CACHE)
	$(BIN)/lint-imports

images: install
	$(BIN)/python -m tests.cluster prepare

null-gpu: install
	$(BIN)/python -m tests.null_gpu

check: install
	$(MAKE) --jobs 1 --keep-going lint test-unit

# Two lanes, side by side: the first often waits for Kubernetes, and the second computes.
# The null GPU's tier waits for the ranks: side by side, the two take longer than in turn.
test: install
	$(MAKE) --jobs 2 --keep-going test-clusters test-machine

test-clusters:
	$(MAKE) --jobs 1 --keep-going test-e2e test-api-server

test-e2e: images
	$(PYTEST) --numprocesses 2 --dist loadgroup tests/e2e

test-api-server: install
	$(PYTEST) tests/api_server

test-machine:
	$(MAKE) --jobs 1 --keep-going lint test-ranks test-null-gpu

test-unit: install
	$(PYTEST) $(TWO_AT_A_TIME) tests/unit

test-ranks: install
	$(PYTEST) $(TWO_AT_A_TIME) $(addprefix --ignore=,$(CLUSTER_TIERS))

test-null-gpu: install
	$(BIN)/python -m tests.null_gpu -m pytest --quiet --durations 15 tests/null_gpu --numprocesses 2

architectures: install
	$(BIN)/python -m tests.architectures $(ARCHITECTURES)

bench: install
	status=0; for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || status=1; done; exit $$status

# These install nothing, so that they work on a machine with no network.
gpu:
	$(MAKE) --jobs 1 --keep-going gpu-tests gpu-table gpu-layout-rows

gpu-tests:
	$(GPU) tests $(GPU_MINUTES) $(TESTS)

gpu-table:
	$(GPU) table $(GPU_MINUTES) $(ROWS)

gpu-layout-rows:
	$(GPU) table $(GPU_MINUTES) long experts

gpu-wheels:
	$(GPU) wheels $(GPU_PYTHON_VERSION)
