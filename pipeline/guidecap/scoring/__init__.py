"""Caption metrics, confidence intervals, significance tests and confidence calibration."""
