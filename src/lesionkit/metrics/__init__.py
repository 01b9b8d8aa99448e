"""Metrics, confidence intervals, calibration and conformal thresholds on NumPy arrays. Never imports torch."""
