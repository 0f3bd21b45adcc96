# Each target makes its own virtual environment. Choose the interpreter with PYTHON=python3.13.
PYTHON ?= python3
TAG := $(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
# One environment has the newest JAX that this Python gets. The other has the JAX that Flax,
# Equinox, Optax and Orbax are pinned to.
NEWEST := .venv-$(TAG)
PINNED := .venv-$(TAG)-pinned
PYTEST := -m pytest -q -n auto --dist worksteal
OUT ?= build/notebooks
ifneq ($(wildcard build/models),)
export XOPS_MODELS ?= $(CURDIR)/build/models
endif

.PHONY: demo test test-slow test-frameworks peers models lint bench docs notebooks wheel accelerator clean

demo: $(PINNED)/.demo
	$(PINNED)/bin/python examples/digits.py

test: $(NEWEST)/.test
	$(NEWEST)/bin/python $(PYTEST) -m 'not slow' $(ARGS)

test-slow: $(NEWEST)/.test
	$(NEWEST)/bin/python $(PYTEST) -m slow $(ARGS)

test-frameworks: $(PINNED)/.frameworks $(PINNED)/.test
	$(PINNED)/bin/python $(PYTEST) -m frameworks $(ARGS)

# Installs PyTorch, so that the tests and benchmarks that compare with it run.
peers: $(NEWEST)/.peers

# Downloads the public models, which later runs of make then find.
models: $(NEWEST)/.test
	$(NEWEST)/bin/python tests/fetch_models.py build/models

lint: $(NEWEST)/.lint
	$(NEWEST)/bin/ruff check .
	$(NEWEST)/bin/ruff format --check .
	$(NEWEST)/bin/mypy

bench: $(NEWEST)/.test
	$(NEWEST)/bin/python -m benchmarks $(ARGS)

# In the current environment, whose JAX finds the accelerator.
accelerator:
	$(PYTHON) -m pytest -q
	$(PYTHON) -m benchmarks

docs: $(NEWEST)/.docs
	$(NEWEST)/bin/mkdocs build

notebooks: $(PINNED)/.notebooks
	PATH="$(CURDIR)/$(PINNED)/bin:$$PATH" $(PINNED)/bin/python -m nbconvert --to notebook \
		--execute --ExecutePreprocessor.record_timing=False --output-dir $(OUT) notebooks/*.ipynb

wheel:
	$(PYTHON) tests/installation.py

clean:
	rm -rf .venv-* .jax_cache build dist site

$(NEWEST)/bin/python $(PINNED)/bin/python:
	$(PYTHON) -m venv $(@:/bin/python=)

# A stamp for each extra that an environment holds.
INSTALL = $(@D)/bin/python -m pip install -q -e '.[$*]' && touch $@

$(NEWEST)/.%: pyproject.toml | $(NEWEST)/bin/python
	$(INSTALL)

$(PINNED)/.%: pyproject.toml | $(PINNED)/bin/python
	$(INSTALL)
