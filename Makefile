# Each target makes its own virtual environment. Choose the interpreter with PYTHON=python3.13.
PYTHON ?= python3
TAG := $(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
VENV := .venv-$(TAG)
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q -n auto --dist worksteal
OUT ?= build/notebooks

.PHONY: demo test test-slow peers lint bench docs notebooks wheel accelerator clean

demo: $(VENV)/.demo
	$(BIN)/python examples/digits.py

test: $(VENV)/.test
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: $(VENV)/.test
	$(PYTEST) -m slow $(ARGS)

# Installs PyTorch, so that the tests and benchmarks that compare with it run.
peers: $(VENV)/.peers

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.test
	$(BIN)/python -m benchmarks $(ARGS)

# In the current environment, whose JAX finds the accelerator.
accelerator:
	$(PYTHON) -m pytest -q
	$(PYTHON) -m benchmarks

docs: $(VENV)/.docs
	$(BIN)/mkdocs build

notebooks: $(VENV)/.notebooks
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m nbconvert --to notebook --execute \
		--ExecutePreprocessor.record_timing=False --output-dir $(OUT) notebooks/*.ipynb

wheel:
	$(PYTHON) tests/installation.py

clean:
	rm -rf .venv-* build dist site

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# A stamp for each extra that the environment holds.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[$*]'
	@touch $@
