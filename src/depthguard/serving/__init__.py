"""The HTTP service and scans on Ray."""
