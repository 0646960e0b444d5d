"""Signed bundles, with keys from the real openssl."""

import os
import shutil
import subprocess
import sys
from datetime import datetime, timezone
from pathlib import Path

import pytest
from drawn import blob, write_set
from PIL import Image

from edge_uq import BundleError, Predictor, UsageError
from edge_uq.backends import cpu
from edge_uq.bundle.manifest import read_manifest, write_manifest
from edge_uq.bundle.store import Bundle
from edge_uq.runtime.registry import BACKENDS

RELEASED = Path(__file__).parents[1] / "released"
IMAGE = blob("mel", 1001)
SIGNATURE = "manifest.json.sig"


def openssl(*arguments):
    return subprocess.run(["openssl", *map(str, arguments)], capture_output=True).returncode


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    folder = tmp_path_factory.mktemp("keys")
    for name, algorithm in {"maker": "ed25519", "other": "ed25519", "exchange": "x25519"}.items():
        assert openssl("genpkey", "-algorithm", algorithm, "-out", folder / f"{name}.pem") == 0
        assert openssl("pkey", "-in", folder / f"{name}.pem", "-pubout", "-out", folder / f"{name}.pub") == 0
    return folder


@pytest.fixture
def unsigned(tmp_path):
    return shutil.copytree(RELEASED / "format-2" / "bundle", tmp_path / "bundle")


@pytest.fixture
def signed(unsigned, keys, cli):
    assert cli("sign", unsigned, "--key", keys / "maker.pem").status == 0
    return unsigned


@pytest.fixture
def trust(keys):
    return [keys / "maker.pub"]


def openssl_accepts(file, key):
    return not openssl("pkeyutl", "-verify", "-pubin", "-inkey", key, "-rawin", "-in", file, "-sigfile", f"{file}.sig")


def flip_a_bit(path):
    contents = bytearray(path.read_bytes())
    contents[-30] ^= 1
    path.write_bytes(contents)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_signed_bundle_gives_the_same_result_and_openssl_agrees(version, keys, cli, tmp_path):
    released = RELEASED / f"format-{version}" / "bundle"
    folder = shutil.copytree(released, tmp_path / "bundle")
    assert cli("sign", folder, "--key", keys / "maker.pem").out.strip() == str(folder / SIGNATURE)
    found = Predictor(folder, "cpu", warm_up=False, trust=[keys / "other.pub", keys / "maker.pub"]).predict(IMAGE, 2)
    assert found == Predictor(released, "cpu", warm_up=False).predict(IMAGE, 2)
    accepted = [openssl_accepts(folder / "manifest.json", keys / f"{name}.pub") for name in ("maker", "other")]
    assert accepted == [True, False]


def test_no_signature_and_another_keys_are_refused(unsigned, keys, trust, cli):
    with pytest.raises(BundleError, match="not signed"):
        Predictor(unsigned, trust=trust)
    with pytest.raises(BundleError, match="not signed"):
        Predictor(Bundle.open(unsigned), trust=trust)
    cli("sign", unsigned, "--key", keys / "other.pem")
    with pytest.raises(BundleError, match="not that of a trusted key"):
        Predictor(unsigned, trust=str(trust[0]))


def test_swapped_classes_are_refused_although_the_checksum_is_right(signed, trust, cli):
    manifest = read_manifest(signed)
    write_manifest(signed, manifest.model_copy(update={"classes": ("bkl", "nv", "mel")}))
    assert "not checked; give --trust" in cli("inspect", signed).out
    finished = cli("inspect", signed, "--check", "--trust", *trust)
    assert (finished.status, "has changed since it was signed" in finished.err) == (1, True)


def test_any_changed_or_missing_file_is_refused(signed, trust):
    for path in sorted(signed.iterdir()):
        whole, covered = path.read_bytes(), not path.name.startswith("manifest")
        flip_a_bit(path)
        with pytest.raises(BundleError, match=f"{path.name}: damaged" if covered else "has changed"):
            Bundle.open(signed, trust)
        path.unlink()
        with pytest.raises(BundleError, match=f"{path.name}.* missing"):
            Bundle.open(signed, trust)
        path.write_bytes(whole)
    assert Bundle.open(signed, trust).trusted


@pytest.mark.parametrize(("name", "add"), [("notes.txt", Path.touch), (".hidden", Path.touch), ("more", Path.mkdir)])
def test_an_added_file_is_neither_trusted_nor_signed(signed, keys, trust, cli, name, add):
    add(signed / name)
    with pytest.raises(BundleError, match=f"added files .*{name}"):
        Bundle.open(signed, trust)
    assert "added files" in cli("sign", signed, "--key", keys / "maker.pem").err


@pytest.mark.parametrize("backend", ["cpu", "cpu from paths", "tensorrt"])
def test_a_file_that_is_swapped_after_the_check_never_runs(signed, trust, backend, request, monkeypatch):
    if backend == "cpu from paths":
        monkeypatch.setattr(cpu, "takes_files_in_memory", lambda: False)
    elif backend == "tensorrt":
        request.getfixturevalue("fake_gpu")
    backend = backend.split()[0]
    unused = {"seen.json", *(["sampler-0.onnx"] if backend == "cpu" else ["backbone-0.onnx", "head-0.onnx"])}
    for name in sorted(read_manifest(signed).files.keys() - unused):
        checked, whole = Bundle.open(signed, trust), (signed / name).read_bytes()
        flip_a_bit(signed / name)
        with pytest.raises(BundleError, match=f"{name}: damaged or changed"):
            Predictor(checked, backend, warm_up=False)
        (signed / name).write_bytes(whole)
    with Predictor(signed, backend, 2, trust=trust) as predictor:
        before = predictor.predict(IMAGE, 2), predictor.predict(IMAGE, method="single")
        for path in signed.iterdir():
            with path.open("r+b") as file:  # In place, where a memory map would see it.
                file.write(bytes(path.stat().st_size))
        assert (predictor.predict(IMAGE, 2), predictor.predict(IMAGE, method="single")) == before


@pytest.mark.parametrize("backend", ["cuda", "webgpu"])
@pytest.mark.parametrize("name", ["sampler-0.onnx", "weights-0.bin"])
def test_a_swapped_file_does_not_reach_a_gpus_provider(signed, trust, backend, name):
    checked = Bundle.open(signed, trust)
    flip_a_bit(signed / name)
    with pytest.raises(BundleError, match=f"{name}: damaged or changed"):
        BACKENDS[backend].open(checked, None)


def test_a_cached_plan_runs_only_with_a_signature_for_its_name(signed, keys, trust, cli, fake_gpu):
    def builds():
        Predictor(signed, "tensorrt", warm_up=False, trust=trust).close()
        return fake_gpu.builds

    assert (builds(), builds()) == (1, 2)
    (plan,) = fake_gpu.cache.iterdir()
    assert cli("sign", plan, "--key", keys / "maker.pem").status == 0
    assert builds() == 2
    # Too small a change for the self-test to see.
    plan.write_bytes(plan.read_bytes().replace(b", 0.0,", b", 1e-9,", 1))
    assert (builds(), builds()) == (3, 3)
    another = shutil.copy(plan, plan.with_stem("another"))
    Path(cli("sign", another, "--key", keys / "maker.pem").out.strip()).replace(f"{plan}.sig")
    assert builds() == 4


def test_a_setting_that_gives_no_key_trusts_nothing(signed, keys, trust, cli, monkeypatch):
    for wrong, cause in [
        ([], "empty"),
        ("", "empty"),
        ([*trust, keys / "missing.pub"], "missing.pub: the key cannot be read"),
        ([keys], "cannot be read"),
        ([keys / "maker.pem"], "not an Ed25519 public key"),
        ([keys / "exchange.pub"], "not an Ed25519 public key"),
    ]:
        with pytest.raises(UsageError, match=cause):
            Predictor(signed, trust=wrong)
    assert cli("inspect", signed, "--trust", "").status == 2
    for empty in ("", os.pathsep):
        monkeypatch.setenv("EDGE_UQ_TRUST", empty)
        with pytest.raises(UsageError, match="EDGE_UQ_TRUST is empty"):
            Predictor(signed)


def test_without_cryptography_nothing_is_trusted(signed, trust, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "cryptography.exceptions", None)
    finished = cli("inspect", signed, "--trust", *trust)
    assert (finished.status, "'.[sign]'" in finished.err) == (1, True)


def test_every_command_takes_the_keys_from_the_environment(unsigned, keys, cli, monkeypatch, tmp_path):
    monkeypatch.setenv("EDGE_UQ_TRUST", os.pathsep.join(str(keys / name) for name in ("other.pub", "maker.pub")))
    data, rows = write_set(tmp_path / "data", {"nv": 1}), tmp_path / "rows.jsonl"
    rows.touch()
    for command in (
        ["inspect"],
        ["export", "--standalone", "--out", tmp_path / "one.onnx"],
        ["infer", data, "--model"],
        ["serve", "--port", 0, "--model"],
        ["evaluate", data, "--model"],
        ["calibrate", data, "--out", tmp_path / "out", "--model"],
        ["monitor", rows, "--model"],
        ["benchmark", "--model"],
    ):
        assert "not signed" in cli(*command, unsigned).err, command
    with pytest.raises(BundleError, match="not signed"):
        Predictor.reference()
    assert cli("sign", unsigned, "--key", keys / "maker.pem").status == 0
    assert "made by a trusted key" in cli("inspect", unsigned).out
    for command in (["infer", data], ["serve", "--port", 0]):
        assert "not that of a trusted key" in cli(*command, "--model", unsigned, "--trust", keys / "other.pub").err


def test_a_new_bundle_records_its_origin_and_keeps_no_signature(signed, keys, trust, cli, monkeypatch, tmp_path):
    monkeypatch.setenv("EDGE_UQ_TRUST", str(trust[0]))
    start = datetime.now(timezone.utc).replace(microsecond=0)
    assert cli("export", RELEASED / "format-2" / "run", "--out", signed, "--bundle-version", "2.1").status == 0
    first = read_manifest(signed)
    assert (first.version, first.parent, (signed / SIGNATURE).exists()) == ("2.1", None, False)
    assert start <= first.created <= datetime.now(timezone.utc)
    cli("sign", signed, "--key", keys / "maker.pem")
    data = write_set(tmp_path / "data", {"bkl": 20, "mel": 20, "nv": 20}, first_seed=2000)
    asked = ["calibrate", data, "--model", signed, "--out", signed, "--T", 2, "--bundle-version"]
    assert cli(*asked, " ").status == 2
    monkeypatch.setenv("EDGE_UQ_CACHE", str(tmp_path / "cache"))
    assert (cli(*asked, "2.1-site").status, (tmp_path / "cache").exists()) == (0, False)
    assert "not signed" in cli("inspect", signed).err
    cli("sign", signed, "--key", keys / "maker.pem")
    shown = " ".join(cli("inspect", signed).out.split())
    assert "version 2.1-site made by" in shown
    assert f"UTC made from bundle version 2.1 (SHA-256 {first.sha256})" in shown


def test_a_standalone_file_is_signed_until_it_is_exported_again(signed, keys, trust, cli, tmp_path):
    file = tmp_path / "one.onnx"
    export = ["export", signed, "--standalone", "--T", 2, "--out", file]
    assert (cli(*export).status, cli("sign", file, "--key", keys / "maker.pem").status) == (0, 0)
    assert openssl_accepts(file, *trust)
    flip_a_bit(file)
    assert not openssl_accepts(file, *trust)
    assert (cli(*export).status, Path(f"{file}.sig").exists()) == (0, False)


def test_sign_refuses_wrong_keys_and_targets(unsigned, keys, cli, tmp_path):
    for name in ("maker.pub", "exchange.pem"):
        assert "not an Ed25519 private key" in cli("sign", unsigned, "--key", keys / name).err
    Image.fromarray(IMAGE).save(tmp_path / "image.png")
    flip_a_bit(unsigned / "seen.json")
    causes = {tmp_path / "image.png": "cannot be signed", RELEASED / "format-2" / "run": "a run", unsigned: "damaged"}
    for target, cause in causes.items():
        assert cause in cli("sign", target, "--key", keys / "maker.pem").err
    assert not list(tmp_path.rglob("*.sig"))


def test_an_encrypted_key_asks_for_its_password(unsigned, keys, trust, cli, monkeypatch, tmp_path):
    openssl("pkey", "-in", keys / "maker.pem", "-aes256", "-passout", "pass:right", "-out", key := tmp_path / "key.pem")
    typed = iter(["wrong", "right"])
    monkeypatch.setattr("typer.prompt", lambda *_, **__: next(typed))
    assert "wrong password" in cli("sign", unsigned, "--key", key).err
    assert cli("sign", unsigned, "--key", key).status == 0
    assert Bundle.open(unsigned, trust).trusted
