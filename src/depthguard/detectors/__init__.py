"""Detectors: each one turns an image into a score."""
