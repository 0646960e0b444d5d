"""The GPU back end: one image goes up, the graph makes its views, and they run as one batch."""

import contextlib
import sys
from pathlib import Path
from typing import Any

from edge_uq.arrays import Square
from edge_uq.backends.protocol import Batch, Outputs
from edge_uq.backends.sessions import CUDA, open_session, runtime
from edge_uq.errors import BackendError
from edge_uq.manifest import Network


class OneBatchBackend:
    """Runs the sampler graph in a session on any provider."""

    def __init__(self, session: Any) -> None:
        self._session = session

    def run(self, square: Square, batch: Batch) -> Outputs:
        feed = {"square": square, "affine": batch.views.affine, "colour": batch.views.colour, "view_of": batch.view_of}
        return Outputs(*self._session.run(["probabilities", "features", "statistics"], feed | batch.masks))


def open_cuda(folder: Path, network: Network) -> OneBatchBackend:
    ort = runtime()
    if CUDA not in ort.get_available_providers():
        raise BackendError(
            "this ONNX Runtime has no CUDA provider; run `pip uninstall onnxruntime && pip install '.[gpu]'` "
            "in the edge-uq folder, or use --backend cpu"
        )
    with contextlib.redirect_stdout(sys.stderr):  # It prints its complaints, and standard output is for results.
        ort.preload_dlls()
    # TF32 would make this a lower precision than the one that was calibrated.
    return OneBatchBackend(open_session(folder / network.sampler, CUDA, use_tf32="0"))
