"""Image classification with calibrated uncertainty on edge devices."""

import importlib
import logging
import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from edge_uq.errors import BackendError, BundleError, EdgeUQError, ImageError, UsageError
    from edge_uq.explanation.explanation import Explanation
    from edge_uq.live.stillness import Answer
    from edge_uq.live.stream import LiveStream
    from edge_uq.predictor import Predictor
    from edge_uq.result import CalibrationStatus, Reason, Result, Verdict
    from edge_uq.sampling.methods import Method

__all__ = [
    "Answer",
    "BackendError",
    "BundleError",
    "CalibrationStatus",
    "EdgeUQError",
    "Explanation",
    "ImageError",
    "LiveStream",
    "Method",
    "Predictor",
    "Reason",
    "Result",
    "UsageError",
    "Verdict",
]

# Python started in a clone finds this folder first; the subpackages are in the installed copy.
__path__ = pkgutil.extend_path(__path__, __name__)

logging.getLogger(__name__).addHandler(logging.NullHandler())

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Imports on first use, so that the command line can take charge of Ctrl-C before the slow imports."""
        homes = ("errors", "sampling.methods", "result", "predictor", "live.stream", "explanation.explanation")
        if name in __all__:
            for module in homes:
                if found := getattr(importlib.import_module(f"{__name__}.{module}"), name, None):
                    return found
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
