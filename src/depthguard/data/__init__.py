"""Files, arrays and loaders as batches of images."""
