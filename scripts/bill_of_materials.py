"""Write a CycloneDX bill of materials for a device's install: its Python packages, and its models file by file.

Run it from an environment that has cyclonedx-bom, so that the tool itself stays off the device's list.
"""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator

SCHEMA = SchemaVersion.V1_6
SHIPPED_LICENCE = "CC-BY-NC-4.0"

# The device's own edge-uq opens each bundle, and so checks its files against the checksums that are listed.
DESCRIBE_BUNDLES = """
import json, pathlib, sys
from edge_uq import EdgeUQError
from edge_uq.bundle import locations
from edge_uq.bundle.store import Bundle
try:
    bundles = [Bundle.open(pathlib.Path(folder)) for folder in (locations.shipped("bundle"), *sys.argv[1:])]
except EdgeUQError as error:
    sys.exit(f"error: {error}")
print(json.dumps([bundle.manifest.model_dump(mode="json") for bundle in bundles]))
"""


def printed_json(*command: str | Path) -> Any:
    """Return what the command prints. If it fails, this program ends too, with the command's message."""
    finished = subprocess.run(command, capture_output=True, check=False)
    if finished.returncode:
        sys.exit(finished.stderr.decode(errors="replace").strip())
    return json.loads(finished.stdout)


def model_component(manifest: dict[str, Any]) -> dict[str, Any]:
    files = [
        {"type": "file", "name": name, "hashes": [{"alg": "SHA-256", "content": checksum}]}
        for name, checksum in sorted(manifest["files"].items())
    ]
    return {
        "type": "machine-learning-model",
        "bom-ref": f"bundle:{manifest['sha256']}",
        "name": manifest["name"],
        "version": manifest.get("version") or manifest["sha256"][:12],
        "properties": [{"name": "edge-uq:bundle_sha256", "value": manifest["sha256"]}],
        "components": files,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the Python of the device's environment")
    parser.add_argument("bundles", nargs="*", help="your bundles; the shipped one is always listed")
    parser.add_argument("--out", type=Path, default=Path("bom.cdx.json"), help="default: %(default)s")
    arguments = parser.parse_args()
    if not shutil.which(arguments.python):
        parser.error(f"{arguments.python}: not a program; name the environment's Python, such as .venv/bin/python")

    # The whole bill is validated below.
    tool = (sys.executable, "-m", "cyclonedx_py", "environment", "-E", "--no-validate")
    bill = printed_json(*tool, "--spec-version", SCHEMA.to_version(), arguments.python)
    # Isolated, or in a clone it would import the edge_uq/ that lies there.
    shipped, *others = printed_json(arguments.python, "-I", "-c", DESCRIBE_BUNDLES, *arguments.bundles)
    models = {manifest["sha256"]: model_component(manifest) for manifest in (shipped, *others)}
    models[shipped["sha256"]]["licenses"] = [{"license": {"id": SHIPPED_LICENCE}}]
    bill["components"] += models.values()

    text = json.dumps(bill, indent=1)
    if error := JsonStrictValidator(SCHEMA).validate_str(text):
        sys.exit(f"error: the bill is not valid CycloneDX: {error}")
    arguments.out.write_text(text + "\n", encoding="utf-8")
    print(f"{arguments.out}: {len(bill['components'])} components")


if __name__ == "__main__":
    main()
