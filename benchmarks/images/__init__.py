"""Benchmarks on images."""

from piven_jax.core.threads import reuse_memory

reuse_memory()  # As the commands do. It must come before the imports that start threads.
