"""Fitting, calibration, verdicts and the guard file."""
