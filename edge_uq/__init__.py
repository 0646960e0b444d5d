"""Image classification with calibrated uncertainty on edge devices."""

import logging
import pkgutil

from edge_uq.errors import BackendError, BundleError, EdgeUQError, ImageError, UsageError
from edge_uq.methods import Method
from edge_uq.predictor import Predictor
from edge_uq.result import CalibrationStatus, Reason, Result, Verdict

__all__ = [
    "BackendError",
    "BundleError",
    "CalibrationStatus",
    "EdgeUQError",
    "ImageError",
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
