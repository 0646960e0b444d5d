#!/usr/bin/env bash
# Fills a folder with the wheels that gpu.sh needs on an x86-64 Linux machine with PyTorch, NumPy and cuda-bindings.
#
#   benchmarks/gpu_wheels.sh FOLDER PYTHON TORCH [PACKAGE...]    for instance: benchmarks/gpu_wheels.sh .whl 3.12 2.11.0
#
# PYTHON and TORCH are that machine's versions. If it has most packages already, name the few that it lacks.
# The machine that runs this needs a network and Python 3.11 or later.
set -euo pipefail
if (($# < 3)); then
    sed -n '2,7s/^# \?//p' "$0" >&2
    exit 2
fi
folder=$1 python=$2 torch=${3%%+*}
shift 3
if [[ -d $folder && -n $(ls -A "$folder") ]]; then
    echo "$folder: not empty; two versions of one package would stop the install, so remove it first" >&2
    exit 2
fi

download=(python3 -m pip download --quiet --dest "$folder" --only-binary :all: --python-version "$python")
for glibc in {17..28}; do
    download+=(--platform "manylinux_2_${glibc}_x86_64")
done
download+=(--platform manylinux2014_x86_64)

if (($#)); then
    "${download[@]}" pip setuptools "$@"
else
    # The project's own list, less the three that would bring a PyTorch of their own.
    listed=$(
        python3 - "$(dirname "$0")/../pyproject.toml" <<'END'
import re, sys, tomllib

with open(sys.argv[1], "rb") as file:
    project = tomllib.load(file)["project"]
extras = [need for extra in ("cpu", "calibrate", "train") for need in project["optional-dependencies"][extra]]
print(*(need for need in project["dependencies"] + extras if not re.match("edge-uq|torch|timm", need)), sep="\n")
END
    )
    mapfile -t needs <<<"$listed"
    "${download[@]}" pip setuptools pytest hypothesis pyyaml "${needs[@]}"
    IFS=. read -r _ minor patch <<<"$torch"
    "${download[@]}" --no-deps timm "torchvision==0.$((minor + 15)).${patch:-0}"
fi
rm -f "$folder"/numpy-*.whl
du -sh "$folder"
