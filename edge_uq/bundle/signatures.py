"""Detached Ed25519 signatures, and the keys that are trusted to make them.

A bundle's signature is that of its manifest, which holds every other file's checksum.
"""

import base64
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from edge_uq.errors import BundleError, UsageError, importing_backend
from edge_uq.storage import atomic_file

Trust = str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None
"""The files of the public keys that may have signed a bundle. None takes them from the environment."""

TRUST_VARIABLE = "EDGE_UQ_TRUST"
PLAN_SUFFIX = ".plan"
# Every Ed25519 key begins with these twelve bytes. Importing cryptography's PEM reader would double the check's cost.
_PUBLIC_KEY = re.compile(rb"-----BEGIN PUBLIC KEY-----\s+MCowBQYDK2VwAyEA([A-Za-z0-9+/]{43}=)\s+-----END")

_is_making: ContextVar[bool] = ContextVar("is_making", default=False)


def trusted_keys(trust: Trust) -> tuple[bytes, ...]:
    """Return the keys, or none if no signature is asked for. A setting that gives no key is refused."""
    setting = "trust"
    if trust is None:
        if TRUST_VARIABLE not in os.environ or _is_making.get():
            return ()
        setting, trust = TRUST_VARIABLE, os.environ[TRUST_VARIABLE].split(os.pathsep)
    files = [trust] if isinstance(trust, str | os.PathLike) else list(trust)
    if not files or "" in files:
        raise UsageError(f"{setting} is empty or has an empty entry; name the public keys' files, or leave it out")
    return tuple(key for file in files for key in _public_keys(Path(file)))


@contextmanager
def making_a_bundle() -> Iterator[None]:
    """Set the environment's keys aside, for work that opens no bundle but the unsigned one that it writes."""
    token = _is_making.set(True)
    try:
        yield
    finally:
        _is_making.reset(token)


def signature_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.sig")


def verify(path: Path, contents: bytes, keys: Iterable[bytes]) -> None:
    """Raise BundleError unless one of the keys signed `contents`, which were read from `path`."""
    with importing_backend("cryptography", "cryptography", "sign"):
        from cryptography.exceptions import InvalidSignature
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
    signature = signature_path(path)
    if not signature.is_file():
        raise BundleError(f"{path}: not signed, {signature.name} is missing; its maker must run `edge-uq sign`")
    for key in keys:
        with suppress(InvalidSignature):
            return Ed25519PublicKey.from_public_bytes(key).verify(signature.read_bytes(), _message(path, contents))
    raise BundleError(
        f"{path}: the signature is not that of a trusted key: another key made it, or the file has changed since it "
        "was signed; get a sound copy from its maker"
    )


def sign(path: Path, contents: bytes, key_file: Path, ask_password: Callable[[], str]) -> Path:
    """Write the signature of `contents` beside `path`, and return its file."""
    with importing_backend("cryptography", "cryptography", "sign"):
        from cryptography.exceptions import UnsupportedAlgorithm
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
        from cryptography.hazmat.primitives.serialization import load_pem_private_key
    pem, key = _read_key(key_file), None
    password = ask_password().encode() if b"ENCRYPTED PRIVATE KEY" in pem else None
    with suppress(ValueError, TypeError, UnsupportedAlgorithm):
        key = load_pem_private_key(pem, password)
    if not isinstance(key, Ed25519PrivateKey):
        cause = "not an Ed25519 private key" if password is None else "wrong password, or not an Ed25519 private key"
        raise UsageError(f"{key_file}: {cause}; `openssl genpkey -algorithm ed25519` makes one")
    with atomic_file(signature_path(path)) as draft:
        draft.write_bytes(key.sign(_message(path, contents)))
    return signature_path(path)


def _message(path: Path, contents: bytes) -> bytes:
    """Only its name ties a TensorRT plan to its graph. That is signed too, or one plan could stand in for another."""
    return os.fsencode(path.name) + contents if path.suffix == PLAN_SUFFIX else contents


def _public_keys(file: Path) -> list[bytes]:
    if keys := _PUBLIC_KEY.findall(_read_key(file)):
        return list(map(base64.b64decode, keys))
    raise UsageError(f"{file}: not an Ed25519 public key; `openssl pkey -in PRIVATE.pem -pubout` writes one")


def _read_key(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise UsageError(f"{file}: the key cannot be read ({error.strerror}); name a key's PEM file") from error
