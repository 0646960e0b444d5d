"""Files of tensors that hold their own checksum, since no manifest lists them."""

import hashlib
from pathlib import Path

import numpy as np
import safetensors.numpy

from edge_uq.arrays import Tensors
from edge_uq.bundle.store import write_tensors
from edge_uq.errors import BundleError
from edge_uq.storage import atomic_file


def write_checked_tensors(path: Path, tensors: Tensors) -> None:
    with atomic_file(path) as draft:
        write_tensors(draft, tensors | {"sha256": np.frombuffer(_checksum(tensors), np.uint8)})


def read_checked_tensors(path: Path) -> Tensors:
    damaged = BundleError(f"{path}: damaged; copy the run again, or export with --data to measure it afresh")
    try:
        tensors = safetensors.numpy.load(path.read_bytes())
    except safetensors.SafetensorError as error:
        raise damaged from error
    if bytes(tensors.pop("sha256", b"")) != _checksum(tensors):
        raise damaged
    return tensors


def _checksum(tensors: Tensors) -> bytes:
    digest = hashlib.sha256()
    for name, array in sorted(tensors.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode() + array.tobytes())
    return digest.digest()
