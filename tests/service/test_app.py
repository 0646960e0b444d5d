"""The routes and the access rules, without a socket."""

import asyncio
import base64
import gc
import io
import json
import re
import time
import weakref
from pathlib import Path

import httpx
import numpy as np
import pillow_heif
import pydicom
import pytest
from PIL import Image, ImageFile
from pydicom.data import get_testdata_file

from edge_uq import UsageError
from edge_uq.explanation.reasons import PLAIN_WORDS
from edge_uq.service.access import Access
from edge_uq.service.app import create_app
from edge_uq.service.limits import Limits
from edge_uq.service.updates import ServedBundle

TOKEN = "a-token-for-the-tests"
BEARER = {"Authorization": f"Bearer {TOKEN}"}


def client(predictor, access=None, **limits):
    transport = httpx.ASGITransport(create_app(ServedBundle(predictor), access or Access(), Limits(**limits)))

    def ask(path, body=None, headers=None):
        session = httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1:8000")
        return asyncio.run(session.request("GET" if body is None else "POST", path, content=body, headers=headers))

    return ask


@pytest.fixture(scope="module")
def ask(small):
    return client(small)


@pytest.mark.parametrize("kind", ["image/png", "application/x-www-form-urlencoded", "application/json", "text/plain"])
def test_the_answer_is_the_row_of_infer(ask, small, png, cli, tmp_path, kind):
    (tmp_path / "a.png").write_bytes(png())
    options = "--model", small.bundle.folder, "--T", 5, "--method", "tta", "--seed", 3, "--format", "jsonl"
    row = json.loads(cli("infer", tmp_path / "a.png", *options).out)
    assert ask("/predict?T=5&method=tta&seed=3", png(), {"Content-Type": kind}).json() == row | {"path": None}


def test_explain_gives_the_same_result_and_the_region_that_was_shown(ask, small, png):
    explained = ask("/explain?T=4&roi=0,0,30,40", png()).json()
    expected = small.explain(png(), 4, roi=(0, 0, 30, 40))
    assert explained["result"] == ask("/predict?T=4&roi=0,0,30,40", png()).json() != ask("/predict?T=4", png()).json()
    assert np.array_equal(Image.open(io.BytesIO(base64.b64decode(explained["shown_png"]))), expected.shown)
    assert explained["words"]["reasons"] == [PLAIN_WORDS[reason] for reason in expected.result.reasons] != []
    assert np.allclose(explained["heat_map"]["effects"], expected.heat_map.effects)


def test_the_spread_lies_around_the_raw_probabilities_and_the_classes_have_words(ask, png):
    explained, health = ask("/explain?T=1", png()).json(), ask("/health").json()
    for name, raw in explained["result"]["raw_probabilities"].items():
        assert explained["spread"][name] == pytest.approx([raw, raw])
    assert explained["titles"] == health["titles"] == {"bkl": "Benign keratosis", "mel": "Melanoma", "nv": "Naevus"}
    assert explained["critical"] == health["critical"] == ["mel"]


def test_a_damaged_dicom_file_fails_only_its_own_request(ask):
    sound = Path(get_testdata_file("SC_rgb_jls_lossy_line.dcm", download=False)).read_bytes()
    frame = sound.index(b"\xff\xd8\xff")
    damaged = sound[: frame + 60] + b"\xff" * 40 + sound[frame + 100 :]
    before, refused, after = (ask("/predict?T=1", body) for body in (sound, damaged, sound))
    assert (before.status_code, refused.status_code) == (200, 422)
    assert after.json() == before.json()


def test_a_side_that_is_too_long_is_refused_without_naming_an_option_that_would_not_help(ask):
    Image.new("L", (65_536, 1)).save(file := io.BytesIO(), "PNG")
    response = ask("/predict", file.getvalue())
    assert response.status_code == 413 and response.json()["error"].endswith("longer than 65535; shrink it")


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("T=0", "T: "),
        ("T=1000000000", "4096"),
        ("T=many", "integer"),
        ("t=5", "t: no such parameter"),
        ("path=a.png", "path: no such parameter"),
        ("method=bsm", "does not serve"),
        (f"seed={2**63}", "seed must be"),
        ("roi=1,2,3", "four numbers"),
        ("roi=a,b,c,d", "four numbers"),
        ("roi=0,0,nan,9", "four numbers"),
        ("roi=0,0,99,99", "reaches outside"),
    ],
)
def test_a_wrong_parameter_is_named(ask, png, query, cause):
    response = ask(f"/predict?{query}", png())
    assert response.status_code == 400 and cause in response.json()["error"]


def test_what_is_no_image_is_refused_and_a_path_is_never_opened(ask, png, tmp_path):
    (tmp_path / "a.png").write_bytes(png())
    for body, cause in ((b"", "empty"), (png()[:200], "ends early"), (bytes(tmp_path / "a.png"), "not a JPEG")):
        response = ask("/predict", body)
        assert response.status_code == 422 and cause in response.json()["error"]
    form = ask("/predict", b"--x\r\n\r\n" + png(), {"Content-Type": "multipart/form-data; boundary=x"})
    assert "not a form" in form.json()["error"]
    assert [ask(path).status_code for path in ("/app.py", "/page/index.html", "/docs", "/redoc")] == [404] * 4


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF", "WEBP", "HEIC", "DICOM", "deflated DICOM"])
def test_too_many_pixels_are_refused_before_they_are_decoded(small, monkeypatch, kind):
    file, picture = io.BytesIO(), Image.new("RGB", (1002, 1000))
    if kind == "HEIC":
        pillow_heif.from_pillow(picture).save(file, enc_params={"preset": "ultrafast"})
    elif "DICOM" in kind:
        dataset = pydicom.dcmread(get_testdata_file("SC_rgb_small_odd.dcm", download=False))
        if kind == "DICOM":
            dataset.Columns, dataset.Rows = picture.size
        else:
            dataset.file_meta.TransferSyntaxUID = pydicom.uid.DeflatedExplicitVRLittleEndian
            dataset.PixelData = bytes(5 * 10**6)  # The header's size is small, and only the inflating shows more.
        dataset.save_as(file)
    else:
        picture.save(file, kind)
    monkeypatch.setattr(small, "predict", lambda *_, **__: pytest.fail("it was decoded"))
    response = client(small, megapixels=1)("/predict", file.getvalue())
    assert response.status_code == 413
    assert "1 megapixels" in response.json()["error"]


@pytest.mark.parametrize(
    ("query", "cut", "status"), [("T=1", None, 200), ("T=1", 900, 422), ("roi=0,0,99,9", None, 400)]
)
def test_no_image_outlives_its_request(ask, png, monkeypatch, query, cut, status):
    decoded, load = [], ImageFile.ImageFile.load
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda image: decoded.append(weakref.ref(image)) or load(image))
    gc.disable()
    try:
        assert ask(f"/predict?{query}", png()[:cut]).status_code == status
        deadline = time.monotonic() + 5  # The worker thread may still be returning from the call.
        while any(image() for image in decoded) and time.monotonic() < deadline:
            time.sleep(0.01)
        assert decoded and not any(image() for image in decoded)
    finally:
        gc.enable()


def test_health_runs_the_self_test_and_a_failure_stops_the_answers(small, png, monkeypatch):
    ask = client(small)
    assert ask("/health").json()["bundle_sha256"] == ask("/predict?T=1", png()).json()["bundle_sha256"]
    backend = small.sampler.backends[0]
    run = backend.run
    monkeypatch.setattr(backend, "run", lambda images, batch: run(images // 2, batch))
    for response in (ask("/health"), ask("/predict?T=1", png()), ask("/explain?T=1", png())):
        assert response.status_code == 500 and "fails its self-test" in response.json()["error"]
    monkeypatch.undo()
    assert (ask("/health").json()["self_test"], ask("/predict?T=1", png()).status_code) == ("passed", 200)


def test_the_schema_describes_the_body_the_result_and_the_errors(ask, png):
    schema = ask("/openapi.json").json()
    operation, models = schema["paths"]["/predict"]["post"], schema["components"]["schemas"]
    named = {
        status: response["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
        for status, response in operation["responses"].items()
    }
    assert set(models[named.pop("200")]["properties"]) == set(ask("/predict?T=1", png()).json())
    assert set(named.values()) == {"Error"} and {"400", "413", "422", "503"} <= set(named)
    assert "application/octet-stream" in operation["requestBody"]["content"]
    assert [parameter["name"] for parameter in operation["parameters"]] == ["T", "method", "seed", "roi"]
    assert set(re.findall(r'"#/components/schemas/(\w+)"', json.dumps(schema))) == set(models)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "LocalHost:9"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Origin": "http://127.0.0.1:8000", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Host": "other.example:8000", "Origin": "http://other.example:8000"}, 403),
        ({"Host": "127.0.0.1.other.example"}, 403),
        ({"Host": "192.0.2.1"}, 403),
        ({"Host": ""}, 403),
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "http://127.0.0.1:8001"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
    ],
)
def test_other_host_names_and_origins_are_refused(ask, png, headers, status):
    for response in (ask("/predict?T=1", png(), headers), ask("/health", None, headers)):
        assert response.status_code == status
        assert "access-control-allow-origin" not in response.headers


def test_beyond_loopback_every_answer_needs_the_token(small, png):
    ask = client(small, Access("0.0.0.0", ("Board.example",), TOKEN))
    for given in ("", TOKEN, f"Basic {TOKEN}", f"Bearer {TOKEN}x", f"Bearer {TOKEN[:-1]}", "Bearer é".encode()):
        for path, body in (("/predict", png()), ("/explain", png()), ("/health", None)):
            assert ask(path, body, {"Authorization": given}).status_code == 401
    hosts = ("192.0.2.1:8000", "board.example", "other.example")
    assert [ask("/predict?T=1", png(), BEARER | {"Host": host}).status_code for host in hosts] == [200, 200, 403]
    assert ask("/").status_code == 200
    assert ask("/openapi.json").json()["paths"]["/predict"]["post"]["security"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("0.0.0.0",), "needs a token"),
        (("::",), "needs a token"),
        (("127.0.0.1", ("proxy.example",)), "needs a token"),
        (("0.0.0.0", (), "short"), "at least 16"),
        (("",), "IP address"),
        (("0.0.0.0", ("*",), TOKEN), "wildcard"),
        (("0.0.0.0", ("",), TOKEN), "one host name"),
    ],
)
def test_unsafe_settings_are_refused(arguments, cause):
    with pytest.raises(UsageError, match=cause):
        Access(*arguments)
