PYTHON ?= python3
BIN := .venv/bin
BENCHMARKS ?= trainer prepare scale recovery

.PHONY: install demo test test-null-gpu lint images bench generate cluster-up cluster-down

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[trainer,dev]'
	touch $@

demo: install
	$(BIN)/python -m tests.cluster demo

cluster-up: install
	$(BIN)/python -m tests.cluster up

cluster-down: install
	$(BIN)/python -m tests.cluster down

generate: install
	$(BIN)/python -m scripts.generate

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

images: install
	$(BIN)/python -m tests.cluster prepare

test: install
	$(MAKE) --jobs 2 lint images
	$(BIN)/pytest --numprocesses 2 --dist loadgroup
	$(MAKE) test-null-gpu

test-null-gpu: install
	$(BIN)/python -m tests.null_gpu -m pytest tests/null_gpu --numprocesses 2

bench: install
	status=0; for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || status=1; done; exit $$status
