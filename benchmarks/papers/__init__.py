"""The parts of the `papers` command."""
