#!/usr/bin/env bash
# The tests and the benchmark that need a GPU. Arguments go to the benchmark.
set -euo pipefail
cd "$(dirname "$0")/.."
pytest -m gpu tests/backends
PYTHONPATH=tests python3 benchmarks/gpu.py "$@"
