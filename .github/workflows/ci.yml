name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - python: "3.11" # The oldest JAX.
            targets: lint peers test test-slow
          - python: "3.13" # The newest.
            targets: test test-slow
          - python: "3.13"
            targets: test-frameworks demo examples docs notebooks wheel compile-h100
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      # A run of its own, since make looks for the models when it starts.
      - run: make models
      - run: make ${{ matrix.targets }}
