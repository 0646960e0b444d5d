"""Writing a calibrated bundle."""
