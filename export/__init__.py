"""From a trained network to a calibrated bundle."""

from edge_uq.export.api import export
from edge_uq.export.standalone.writer import write_standalone

__all__ = ["export", "write_standalone"]
