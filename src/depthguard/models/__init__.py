"""The classifier wrapper, its layers, and where models come from."""
