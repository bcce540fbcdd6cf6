"""Image datasets, prepared through TFDS and read through Grain."""
