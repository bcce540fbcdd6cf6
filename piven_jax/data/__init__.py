"""Readers of datasets and of users' files. Nothing here imports JAX."""
