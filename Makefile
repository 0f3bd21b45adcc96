# Each target makes its own virtual environment. Choose the interpreter with PYTHON=python3.13.
PYTHON ?= python3
TAG := $(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
VENV := .venv-$(TAG)
BIN := $(VENV)/bin

.PHONY: demo test test-peers lint bench docs wheel accelerator clean

demo: $(VENV)/.demo
	$(BIN)/python examples/digits.py

test: $(VENV)/.test
	$(BIN)/python -m pytest -q -n auto --dist worksteal $(ARGS)

# The whole suite, with the comparisons against PyTorch.
test-peers: $(VENV)/.peers test

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

clean:
	rm -rf .venv-* build dist site

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# A stamp for each extra that the environment holds.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[$*]'
	@touch $@
