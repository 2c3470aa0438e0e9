"""Attacks that know the guard, and the study that shows a user what they achieve."""
