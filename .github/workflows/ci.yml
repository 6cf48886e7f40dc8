name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  everything:
    name: Linters and all tests
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      # The tests of Ray and MLflow make network namespaces, which takes root.
      - run: sudo --preserve-env env "PATH=$PATH" .ci/run --thorough

  platforms:
    name: ${{ matrix.os }}, Python ${{ matrix.python }}
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
        python: ["3.11", "3.12", "3.13"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Train, as a new user does
        run: ./run.sh
      - name: Use the export without TensorFlow
        run: |
          python -m venv "$RUNNER_TEMP/deploy"
          "$RUNNER_TEMP/deploy/bin/pip" install -c constraints.txt ./deploy
          "$RUNNER_TEMP/deploy/bin/classifier" predict runs/digits/export docs/report.png
      - name: Run the quick tests
        run: ./run.sh test -m "not slow"
