name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 75
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: bash .ci/run
        env:
          # The runner has no GPU, and the CUDA build would take several GB of its disk.
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
