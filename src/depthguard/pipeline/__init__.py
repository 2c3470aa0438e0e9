"""From a batch of files to verdicts, rows and lines in the log. Start at ``check.py``."""
