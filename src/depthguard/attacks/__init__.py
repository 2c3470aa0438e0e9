"""Attacks, their budgets and 8-bit rounding."""
