"""Fits and judges: calibrators, thresholds and metrics. Never imports torch."""
