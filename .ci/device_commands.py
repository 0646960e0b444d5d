"""Usage: device_commands.py EXPECTED.jsonl. Runs each of a device's commands, on whatever system this Python is for.

The install needs the extras `cpu`, `serve`, `dicom`, `heic` and `sign`. EXPECTED.jsonl holds another machine's answers
from `edge-uq infer examples/images --T 4 --backend cpu --format jsonl`.
"""

import csv
import io
import json
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import numpy as np
import pillow_heif
import pydicom
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from PIL import Image
from same_answers import check_same, read_answers

from edge_uq.bundle import locations

PROGRAM = Path(sysconfig.get_path("scripts"), "edge-uq")
ROOT = Path(__file__).resolve().parents[1]
IMAGES = ROOT / "examples" / "images"


def edge_uq(*arguments: object, statuses: tuple[int, ...] = (0,)) -> subprocess.CompletedProcess[str]:
    command = [str(word) for word in (PROGRAM, *arguments)]
    finished = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", timeout=300)
    assert finished.returncode in statuses, finished
    return finished


@contextmanager
def serving(*options: object) -> Iterator[int]:
    """Yields the port of `edge-uq serve`."""
    command = [str(word) for word in (PROGRAM, "serve", "--port", 0, "--backend", "cpu", *options)]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, encoding="utf-8") as server:
        try:
            for line in server.stderr or ():
                if address := re.search(r"127\.0\.0\.1:(\d+)", line):
                    yield int(address[1])
                    return
                print(line, end="", file=sys.stderr)
            sys.exit("the service did not start")
        finally:
            server.terminate()


def ask(port: int, image: bytes) -> dict[str, Any]:
    with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("POST", "/predict?T=4", image)
        response = connection.getresponse()
        assert response.status == 200, response.read()
        return json.load(response)


def in_other_formats(path: Path) -> tuple[bytes, bytes]:
    """Return the picture as HEIC and as DICOM."""
    heic, dicom = io.BytesIO(), io.BytesIO()
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    with Image.open(path) as picture:
        pillow_heif.from_pillow(picture).save(heic, quality=95)
        dataset.set_pixel_data(np.asarray(picture), "RGB", 8)
    dataset.save_as(dicom, enforce_file_format=True)
    return heic.getvalue(), dicom.getvalue()


def write_keys(folder: Path) -> tuple[Path, Path]:
    """Return the files of a new private key and of its public key."""
    key, pem = Ed25519PrivateKey.generate(), serialization.Encoding.PEM
    private, public = folder / "maker.pem", folder / "maker.pub"
    private.write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
    public.write_bytes(key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo))
    return private, public


def try_inspect(bundle: Path) -> None:
    report = edge_uq("inspect", bundle, "--check").stdout
    assert "cpu: passed" in report, report
    print(*(line for line in report.splitlines() if line.startswith(("system", "Python", "cpu"))), sep="\n")


def try_infer_and_monitor(bundle: Path, images: Path, expected: list[dict[str, Any]]) -> None:
    options = ("--model", bundle, "--T", 4, "--backend", "cpu")
    # Only on Windows does the program get wildcards that the shell has left.
    named = images / "*.jpg" if sys.platform == "win32" else images
    answers = read_answers(edge_uq("infer", named, *options, "--format", "jsonl").stdout)
    check_same(expected, answers)
    assert {Path(answer["path"]).parent for answer in answers} == {images}, answers

    results, pictures = images.with_name("results.csv"), images.with_name("pictures")
    edge_uq("infer", images, *options, "--out", results)
    results.write_bytes(results.read_bytes()[:-100])
    edge_uq("infer", images, *options, "--out", results, "--resume", "--explain", pictures)
    rows = csv.DictReader(results.read_text(encoding="utf-8-sig").splitlines())
    assert [row["verdict"] for row in rows] == [answer["verdict"] for answer in expected]
    assert len(list(pictures.glob("*.png"))) == len(expected)

    # Drawn pictures may well count as drift.
    monitored = edge_uq("monitor", results, "--model", bundle, "--json", statuses=(0, 1))
    report = json.loads(monitored.stdout)
    assert (report["images"], report["drift"]) == (len(expected), monitored.returncode == 1), monitored
    print("infer, monitor: passed")


def try_benchmark(bundle: Path) -> None:
    options = ("--method", "both", "--T", 2, "--backend", "cpu", "--seconds", 0, "--format", "jsonl")
    timing = json.loads(edge_uq("benchmark", "--model", bundle, *options).stdout)
    assert timing["samples"] == 2 and timing["p50_ms"] > 0, timing
    print("benchmark: passed")


def try_serve(bundle: Path, expected: list[dict[str, Any]]) -> None:
    files = sorted(IMAGES.glob("*.jpg"))
    with serving("--model", bundle) as port:
        check_same(expected, [ask(port, file.read_bytes()) for file in files])
        heic, dicom = in_other_formats(files[-1])
        check_same(expected[-1:], [ask(port, dicom)])
        # HEIC is lossy, so its figures differ.
        assert ask(port, heic)["probabilities"].keys() == expected[-1]["probabilities"].keys()
        assert "is in use" in edge_uq("serve", "--port", port, statuses=(1,)).stderr
    print("serve: passed")


def try_sign_and_update(bundle: Path, expected: list[dict[str, Any]]) -> None:
    private, public = write_keys(bundle.parent)
    trusting = ("--model", bundle, "--trust", public)
    assert "not signed" in edge_uq("infer", IMAGES, *trusting, statuses=(1,)).stderr
    update = shutil.copytree(ROOT / "tests" / "released" / "format-2" / "bundle", bundle.with_name("update"))
    for folder in (bundle, update):
        edge_uq("sign", folder, "--key", private)
    new_checksum = json.loads((update / "manifest.json").read_bytes())["sha256"]

    image = min(IMAGES.glob("*.jpg")).read_bytes()
    with serving(*trusting) as port:
        check_same(expected[:1], [ask(port, image)])
        # Windows renames no folder in which a file is open, so this also shows that the service holds none.
        bundle.rename(bundle.with_name("earlier"))
        update.rename(bundle)
        deadline = time.monotonic() + 60
        while ask(port, image)["bundle_sha256"] != new_checksum:
            assert time.monotonic() < deadline, "the service did not take up the new bundle"
            time.sleep(0.2)

    with (bundle / "manifest.json").open("ab") as manifest:
        manifest.write(b" ")
    assert "has changed since it was signed" in edge_uq("infer", IMAGES, *trusting, statuses=(1,)).stderr
    print("sign, --trust, an update: passed")


def main() -> None:
    expected = read_answers(Path(sys.argv[1]).read_text(encoding="utf-8"))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        # No code page of Windows has all of these letters.
        folder = Path(scratch, "Müller Ωμ 田")
        bundle = shutil.copytree(locations.shipped("bundle"), folder / "bundle")
        images = shutil.copytree(IMAGES, folder / "images")
        try_inspect(bundle)
        try_infer_and_monitor(bundle, images, expected)
        try_benchmark(bundle)
        try_serve(bundle, expected)
        try_sign_and_update(bundle, expected)


if __name__ == "__main__":
    main()
