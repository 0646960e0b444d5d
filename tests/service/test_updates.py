"""Replacing the bundle of a running service, on loopback."""

import http.client
import json
import re
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from edge_uq import Predictor, UsageError
from edge_uq.bundle.store import Bundle, write_tensors
from edge_uq.service.updates import ServedBundle
from edge_uq.storage import atomic_folder

CLIENTS = 32


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def version_of(bundle, folder, version, **fields):
    shutil.copytree(bundle.folder, folder)
    return Bundle(folder, bundle.manifest).changed(version=version, **fields).seal(bundle.seen())


def swap_in(source, target):
    with atomic_folder(target) as draft:
        shutil.copytree(source, draft, dirs_exist_ok=True)


@contextmanager
def service(*options):
    command = [sys.executable, "-c", "from edge_uq.cli.launch import launch; launch()", "serve", "--port", "0"]
    with subprocess.Popen([*command, *map(str, options)], stderr=subprocess.PIPE, text=True) as process:
        try:
            address = re.search(r"http://(\S+)", process.stderr.readline())[1]

            def ask(path, body=None):
                with closing(http.client.HTTPConnection(address, timeout=60)) as connection:
                    connection.request("POST" if body else "GET", path, body)
                    response = connection.getresponse()
                    return response.status, json.load(response)

            yield ask
        finally:
            process.terminate()


def test_32_clients_get_no_wrong_or_lost_answer_over_ten_replacements(small, png, tmp_path):
    key, public = Ed25519PrivateKey.generate(), tmp_path / "maker.pub"
    public.write_bytes(
        key.public_key().public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
    )
    broken = {2: "not that of a trusted key", 5: "fails its self-test", 8: "weights-0.bin: damaged"}
    images, expected = [png(label) for label in ("bkl", "mel", "nv")], {}
    for number in range(11):
        # Every other version names its classes in another order, so an answer that mixed two would show.
        classes = small.classes[::-1] if number % 2 else small.classes
        bundle = version_of(small.bundle, tmp_path / str(number), str(number), classes=classes)
        if number == 5:
            golden = bundle.golden()
            write_tensors(bundle.folder / "golden.safetensors", golden | {"features": 2 * golden["features"]})
            bundle.seal(bundle.seen())
        signer = Ed25519PrivateKey.generate() if number == 2 else key
        (bundle.folder / "manifest.json.sig").write_bytes(signer.sign((bundle.folder / "manifest.json").read_bytes()))
        if number == 8:
            (bundle.folder / "weights-0.bin").write_bytes(b"cut short")
        if number not in broken:
            with Predictor(bundle.folder, "cpu", warm_up=False) as predictor:
                for place, image in enumerate(images):
                    row = json.loads(json.dumps(predictor.predict(image, 2).as_json_dict()))
                    expected[bundle.sha256, place] = (200, row)

    live, done, answered_by = shutil.copytree(tmp_path / "0", tmp_path / "live"), threading.Event(), set()
    options = ["--model", live, "--trust", public, "--backend", "cpu", "--threads", 1, "--queue", CLIENTS]
    with service(*options) as ask, ThreadPoolExecutor(CLIENTS) as clients:

        def keep_asking(place):
            while not done.is_set():
                status, row = ask("/predict?T=2", images[place])
                assert (status, row) == expected.get((row.get("bundle_sha256"), place))
                answered_by.add(row["bundle_sha256"])

        def check_serves(number, cause):
            def is_settled():
                health = ask("/health")[1]
                if cause:
                    return cause in (health["update_refused"] or "") and health["version"] == str(number - 1)
                is_new = (health["version"], health["update_refused"]) == (str(number), None)
                return is_new and health["bundle_sha256"] in answered_by

            wait_until(is_settled)

        asking = [clients.submit(keep_asking, number % len(images)) for number in range(CLIENTS)]
        try:
            check_serves(0, None)
            for number in range(1, 11):
                if number in (7, 8):  # Over the files that are in use, as `cp` does it.
                    shutil.copytree(tmp_path / str(number), live, dirs_exist_ok=True)
                else:
                    swap_in(tmp_path / str(number), live)
                check_serves(number, broken.get(number))
        finally:
            done.set()
            for client in asking:
                client.result()
    assert len(answered_by) == 8


def test_the_old_predictor_is_closed_only_after_its_last_request(small, png, tmp_path):
    first, second = (version_of(small.bundle, tmp_path / name, name) for name in ("first", "second"))

    def version():
        with served.use() as (predictor, _):
            return predictor.bundle.manifest.version

    def is_closed(predictor):
        try:
            return not predictor.predict(png(), 1)
        except UsageError:
            return True

    with ServedBundle(Predictor(first.folder, "cpu", warm_up=False)) as served:
        with served.use() as (old, _):
            shutil.rmtree(first.folder)
            wait_until(lambda: "no such folder" in (served.refusal or ""))
            swap_in(second.folder, first.folder)
            wait_until(lambda: version() == "second")
            assert old.predict(png(), 1).bundle_sha256 == first.sha256
        wait_until(lambda: is_closed(old))
    with served.use() as (new, _), pytest.raises(UsageError, match="closed"):
        new.predict(png(), 1)
