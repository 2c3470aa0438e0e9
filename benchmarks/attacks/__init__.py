"""The strength of our attacks."""
