"""`infer` under a kernel filter that kills it at its first socket or write, in Python or in any native library."""

import json
import os
import platform
import signal
import subprocess
import sys

import pytest

CONFINED = """
import ctypes, os, struct, sys

LOAD, EQUALS, ANY_BIT, RETURN, ALLOW, KILL = 0x20, 0x15, 0x45, 0x06, 0x7FFF0000, 0x80000000
program = [(LOAD, 0, 0, 0)]
# socket, then truncate, rename, mkdir, rmdir, creat, link, unlink, symlink, mknod, their -at forms, and openat2.
for call in (41, 76, *range(82, 89), 133, 258, 259, 263, 264, 265, 266, 316, 437):
    program += [(EQUALS, 0, 1, call), (RETURN, 0, 0, KILL)]
for call, flags_at in ((2, 24), (257, 32)):  # open and openat
    program += [(EQUALS, 0, 4, call), (LOAD, 0, 0, flags_at), (ANY_BIT, 0, 1, os.O_WRONLY | os.O_RDWR | os.O_CREAT)]
    program += [(RETURN, 0, 0, KILL), (RETURN, 0, 0, ALLOW)]
program += [(RETURN, 0, 0, ALLOW)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
prctl, zero = ctypes.CDLL(None).prctl, ctypes.c_ulong(0)
assert prctl(38, ctypes.c_ulong(1), zero, zero, zero) == 0  # PR_SET_NO_NEW_PRIVS
assert prctl(22, ctypes.c_ulong(2), struct.pack("HP", len(program), ctypes.addressof(code))) == 0  # PR_SET_SECCOMP
"""

on_linux = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="the filter's call numbers are x86-64 Linux's"
)


def confined(script, folder, *arguments):
    # ONNX Runtime keeps quiet wherever it takes itself to be in CI, so the environment holds nothing of the kind.
    bare = {"HOME": str(folder), "PATH": os.environ["PATH"]}
    command = [sys.executable, "-B", "-c", CONFINED + script, *map(str, arguments)]
    return subprocess.run(command, env=bare, cwd=folder, capture_output=True, text=True)


@on_linux
@pytest.mark.parametrize("script", ["import socket; socket.socket()", "open('file', 'w')", "os.mkdir('folder')"])
def test_the_filter_kills(tmp_path, script):
    assert confined(script, tmp_path).returncode == -signal.SIGSYS


@on_linux
def test_infer_opens_no_socket_and_writes_no_file(bundle, data, tmp_path):
    finished = confined(
        "from edge_uq.cli.launch import launch; launch()",
        tmp_path,
        "infer",
        data / "mel",
        "--model",
        bundle.folder,
        "--format",
        "jsonl",
    )
    assert finished.returncode == 0, finished.stderr
    assert len([json.loads(line) for line in finished.stdout.splitlines()]) == 200


def test_with_an_engine_and_a_file_it_writes_just_those(fake_gpu, bundle_copy, data, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "TMPDIR", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.delenv("EDGE_UQ_CACHE")

    def files():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*") if path.is_file()}

    before = files()
    assert cli("infer", data / "mel" / "mel_0.png", "--model", bundle_copy, "--out", "out.csv").status == 0
    written = sorted(path.relative_to(tmp_path) for path, _ in files().items() - before.items())
    assert [(str(path.parent), path.suffix) for path in written] == [("edge-uq", ".plan"), (".", ".csv")]
