"""Whether the answers in the field have drifted from the calibration."""
