PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint docs wheel bench gpu

run: .venv/installed
	rm -rf runs/demo
	$(BIN)/ravine text train --out runs/demo --seconds 30
	$(BIN)/ravine text sample runs/demo --prompt "The " --length 600 --temperature 0.7

test: .venv/installed
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/mkdocs build --strict

# Build the wheel, install it outside the checkout, and run the commands from there.
wheel: .venv/installed
	.ci/check-wheel $(abspath $(BIN))

bench: .venv/installed
	$(BIN)/python -m benchmarks $(NAMES) $(if $(DATA),--data $(DATA))

gpu: .venv/installed
	$(BIN)/pytest tests/test_cuda.py tests/optim/first_order/test_devices.py
	$(BIN)/python -m benchmarks optimizers gpu

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
