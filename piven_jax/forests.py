"""`fit_forest`, where the first release's guide imported it from."""

from piven_jax.learners.trees.forests import fit_forest

__all__ = ["fit_forest"]
