"""The classes that users hold. Each is a thin caller of the guard's parts and of the pipeline."""
