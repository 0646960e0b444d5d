"""SwiftShader, the software Vulkan driver of Chromium and Chrome. Run as a script, this prints its path."""

import sys
from ctypes.util import find_library
from pathlib import Path

_MANIFESTS = [Path(folder, "vk_swiftshader_icd.json") for folder in ("/usr/lib/chromium", "/opt/google/chrome")]
DRIVER = next((str(path) for path in _MANIFESTS if path.exists() and find_library("vulkan")), None)


def software_gpu(monkeypatch):
    """Let `--backend webgpu` run on SwiftShader, here and in child processes."""
    import pytest  # Not above: the script runs where there is none.

    pytest.importorskip("onnxruntime_ep_webgpu")
    from edge_uq.backends import webgpu

    if DRIVER is None:
        pytest.skip("needs SwiftShader: install chromium and libvulkan1")
    # A process keeps the first device that it opens.
    if webgpu.has_hardware():
        pytest.skip("this machine has a real GPU, which the tests marked `gpu` use")
    monkeypatch.setenv("VK_ICD_FILENAMES", DRIVER)
    monkeypatch.setenv("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")


if __name__ == "__main__":
    print(DRIVER or sys.exit(1))
