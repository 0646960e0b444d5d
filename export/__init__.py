"""From PyTorch to a calibrated bundle."""
