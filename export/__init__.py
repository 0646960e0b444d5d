"""From a trained network to a calibrated bundle."""

from edge_uq.export.own_models import export
from edge_uq.export.standalone import write_standalone

__all__ = ["export", "write_standalone"]
