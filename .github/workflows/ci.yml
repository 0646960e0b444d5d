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
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # .ci/run installs from this clone's git URL.
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # For the C++ example's ONNX Runtime.
      - uses: mamba-org/setup-micromamba@v2
      # For the WebGPU tests. The runner's Chrome has their software driver.
      - run: sudo apt-get update -qq && sudo apt-get install -qq --yes libvulkan1
      - run: .ci/run

  # The wheel, and its answers on x86-64 Linux, which every other system must give too.
  wheel:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip wheel --no-deps --wheel-dir dist .
      - run: pip install "$(echo dist/*.whl)[cpu]"
      - run: edge-uq infer examples/images --T 4 --backend cpu --format jsonl >dist/expected.jsonl
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist

  device:
    needs: wheel
    strategy:
      fail-fast: false
      matrix:
        system: [windows-latest, macos-latest, ubuntu-24.04-arm]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 15
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - run: python -m pip install "$(echo dist/*.whl)[cpu,serve,dicom,heic,sign]"
      - run: python .ci/device_commands.py dist/expected.jsonl

  wine:
    needs: wheel
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - run: sudo apt-get update -qq && sudo apt-get install -qq --yes --no-install-recommends wine wine64
      - run: pip install "$(echo dist/*.whl)[cpu]" uv
      - run: .ci/wine dist/*.whl
