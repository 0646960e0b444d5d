"""Fitting a calibration."""
