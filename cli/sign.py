"""`edge-uq sign`"""

from pathlib import Path
from typing import Annotated

import typer

from edge_uq.bundle import signatures
from edge_uq.bundle.manifest import MANIFEST_FILE, read_manifest
from edge_uq.bundle.store import Bundle, manifest_contents
from edge_uq.cli.output import console
from edge_uq.errors import UsageError


def sign(
    target: Annotated[Path, typer.Argument(metavar="BUNDLE", help="Or a standalone file, or a cached TensorRT plan.")],
    key: Annotated[
        Path, typer.Option(metavar="PRIVATE.pem", help="As `openssl genpkey -algorithm ed25519` writes it.")
    ],
) -> None:
    """Write a detached Ed25519 signature, which --trust and openssl can check.

    Example: edge-uq sign models/reference-both --key maker.pem
    """
    if not target.is_file():
        path, contents = target / MANIFEST_FILE, manifest_contents(target)
        Bundle(target, read_manifest(target, contents)).check_files(allow_others=False)
    elif target.suffix.lower() in (".onnx", signatures.PLAN_SUFFIX):
        path, contents = target, target.read_bytes()
    else:
        raise UsageError(f"{target}: cannot be signed; name a bundle's folder, a standalone file or a TensorRT plan")
    signature = signatures.sign(path, contents, key, lambda: typer.prompt("Password", hide_input=True, err=True))
    print(console.printable(str(signature)))
