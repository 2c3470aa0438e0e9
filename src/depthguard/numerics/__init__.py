"""Tensor mathematics with no model in sight."""
