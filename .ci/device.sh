# The common start of aarch64, floors, pyinstaller and wine. Each takes a wheel, and compares its answers for the
# example images with those of the `edge-uq` on PATH. Each works in a folder of its own, which is removed at the end.
set -euo pipefail
root=$(realpath "$(dirname "$0")/..")
wheel=$(realpath -e "${1:?usage: $0 WHEEL}")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

images=$root/examples/images
infer=(infer "$images" --T 4 --backend cpu --format jsonl)
edge-uq "${infer[@]}" >expected.jsonl

same_answers() {
    "$@" >found.jsonl
    python3 "$root/.ci/same_answers.py" expected.jsonl found.jsonl
}

# Makes ./env with the wheel's `cpu` extra and the given packages.
make_env() {
    python3 -m venv --without-pip env
    python3 -m pip --python env/bin/python install --quiet --no-compile "edge-uq[cpu] @ file://$wheel" "$@"
}
