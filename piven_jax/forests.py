"""The forests' functions, where the first release's guide imported them from."""

from piven_jax.learners.trees.forests import fit_forest, forest_from_sklearn

__all__ = ["fit_forest", "forest_from_sklearn"]
