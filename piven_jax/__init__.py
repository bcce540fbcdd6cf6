"""Prediction intervals for regression, in JAX."""
