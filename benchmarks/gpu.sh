#!/usr/bin/env bash
# The tests and the benchmark that need a GPU. Arguments go to the benchmark; with --rehearse, a CPU stands in.
# On a machine without edge-uq or a network, bring a folder from gpu_wheels.sh: ./.whl, or $EDGE_UQ_WHEELS.
set -euo pipefail
cd "$(dirname "$0")/.."
export PYTHONUNBUFFERED=1
wheels=${EDGE_UQ_WHEELS:-.whl}

if [[ -d $wheels || -n ${EDGE_UQ_WHEELS:-} ]]; then
    # Into a folder that is thrown away, so the machine's own packages stay as they are. It need not even have pip.
    site=$(mktemp -d)
    trap 'rm -rf "$site"' EXIT
    export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH}
    install=(python3 "$(ls "$wheels"/pip-*.whl)/pip" --isolated install --quiet --no-index --no-deps --no-compile)
    install+=(--no-cache-dir --disable-pip-version-check --root-user-action ignore --target "$site")
    "${install[@]}" "$wheels"/*.whl
    "${install[@]}" --no-build-isolation --upgrade .
fi

if [[ " $* " == *" --rehearse "* ]]; then
    export EDGE_UQ_REHEARSE=1
else
    python3 -c 'import sys, torch; torch.cuda.is_available() or sys.exit("PyTorch sees no GPU; try --rehearse")'
    # The tests would skip if our own code could not reach the GPU.
    python3 -c 'from edge_uq.backends.tensorrt.device import versions; print(*versions(), sep=", ")'
fi

# A failed test still leaves the figures worth having.
status=0
python3 -m pytest -p no:cacheprovider -m gpu tests/backends || status=$?
PYTHONPATH=tests${PYTHONPATH:+:$PYTHONPATH} python3 benchmarks/gpu.py "$@"
exit $status
