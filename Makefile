PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-deployments lint bench gpu-check

demo: .venv/.installed
	$(BIN)/muskox train

test: .venv/.installed-dev
	$(BIN)/pytest --numprocesses auto --dist worksteal

# Real Flower and Ray processes, in a network namespace that has loopback alone.
test-deployments: .venv/.installed-dev
	unshare --net --map-root-user sh -c 'ip link set lo up && $(BIN)/pytest -m deployment tests/deployments'

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

# A borrowed GPU often has PyTorch and no network, so this uses whichever environment is there.
gpu-check:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[dev]'
	touch .venv/.installed $@

.venv/.installed-bench: benchmarks/requirements.txt .venv/.installed
	$(BIN)/python -m pip install --no-deps --requirement benchmarks/requirements.txt
	touch $@
