"""The monitor on honest traffic."""
