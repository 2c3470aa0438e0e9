"""Commands that make data, models and docs. They measure nothing."""
