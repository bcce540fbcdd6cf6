"""Flax modules: the heads and the backbones that they go on."""
