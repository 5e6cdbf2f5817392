PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow lint bench big-job detached-job chaos simulate

.venv/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip --version >/dev/null 2>&1 || $(BIN)/python -m ensurepip
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	@# Tests use only Harbor's pydantic models of ATIF, which need neither its many dependencies nor its Python 3.12.
	$(BIN)/python -m pip install --quiet --no-deps --ignore-requires-python harbor==0.26.0
	touch $@

demo: .venv/installed
	$(BIN)/python examples/refund.py

test: .venv/installed
	$(BIN)/pytest -n auto --maxprocesses 4 -m "not slow" $(ARGS)

test-slow: .venv/installed
	$(BIN)/pytest -m slow $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

chaos: .venv/installed
	$(BIN)/python -m benchmarks.chaos $(ARGS)

simulate: .venv/installed
	$(BIN)/python -m benchmarks.simulation $(ARGS)

.venv-bench/installed: pyproject.toml benchmarks/requirements.txt
	test -x .venv-bench/bin/pip || $(PYTHON) -m venv --clear .venv-bench
	.venv-bench/bin/python -m pip install --quiet --editable '.[server]' -r benchmarks/requirements.txt
	touch $@

big-job: .venv/installed
	$(BIN)/python -m benchmarks.big_job $(ARGS)

detached-job: .venv/installed
	$(BIN)/python -m benchmarks.detached_job $(ARGS)

bench: .venv-bench/installed
	.venv-bench/bin/python -m benchmarks $(ARGS)
