"""Suites, metrics, self-checks and the report."""
