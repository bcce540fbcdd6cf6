"""Trees without links, in six bytes a node, and a walk that takes all rows down them together.

Nodes are numbered level by level through all the trees: first the roots, and then the children of
the j-th split at `num_trees + 2 j`. No row is ever walked by Python. Each level is five of NumPy's
compiled loops over a block of (tree, row) pairs that stays in the cache.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from piven_jax.learners.trees.arrays import Trees, require

_PAIRS_A_BLOCK = 2**14
_LEVELS_BETWEEN_CHECKS = 3


class _Nodes(NamedTuple):
    """By node. A leaf is its own left child and sends every row left, so a walk can overshoot."""

    feature: np.ndarray
    threshold: np.ndarray
    left: np.ndarray
    leaf: np.ndarray
    depth: int


@dataclasses.dataclass(frozen=True, eq=False)
class LevelOrder:
    """Any number of trees on finite features.

    Attributes:
      feature: [nodes], and -1 for a leaf. Leaves are numbered in this order.
      threshold: float32 [splits]. Larger values go right.
    """

    feature: np.ndarray
    threshold: np.ndarray

    def __post_init__(self) -> None:
        splits = np.flatnonzero(self.feature >= 0)
        require(len(splits) == len(self.threshold) and self.num_trees > 0, "threshold")
        require((splits < self.num_trees + 2 * np.arange(len(splits))).all(), "feature")

    @property
    def num_trees(self) -> int:
        """A tree has one node more than twice its splits."""
        return len(self.feature) - 2 * len(self.threshold)

    @functools.cached_property
    def _nodes(self) -> _Nodes:
        is_split, nodes = self.feature >= 0, np.arange(len(self.feature))
        splits_so_far = np.cumsum(is_split)
        threshold = np.full(len(nodes), np.inf, np.float32)
        threshold[is_split] = self.threshold
        left = np.where(is_split, self.num_trees + 2 * (splits_so_far - 1), nodes)
        leaf = np.where(is_split, -1, nodes - splits_so_far).astype(np.int32)
        depth, reached = 0, self.num_trees
        while reached < len(nodes):
            depth, reached = depth + 1, self.num_trees + 2 * splits_so_far[reached - 1]
        return _Nodes(np.maximum(self.feature, 0).astype(np.intp), threshold, left, leaf, depth)

    def leaves(self, features: np.ndarray, trees: np.ndarray) -> np.ndarray:
        """The leaf that each of the float32 [n, d] rows reaches in these trees, as [trees, n]."""
        rows, cells = len(features), features.ravel()
        found = np.empty((len(trees), rows), np.int32)
        size = min(max(1, _PAIRS_A_BLOCK // max(rows, 1)), len(trees))
        starts = np.tile(np.arange(rows) * features.shape[1], size)
        for first in range(0, len(trees), size):
            roots = np.repeat(trees[first : first + size], rows)
            self._walk(roots, starts[: len(roots)], cells, found[first : first + size].ravel())
        return found

    def _walk(self, at: np.ndarray, starts: np.ndarray, cells: np.ndarray, out: np.ndarray) -> None:
        feature, threshold, left, leaf, depth = self._nodes
        pending: np.ndarray | slice = slice(None)
        for level in range(1, depth + 1):
            places = feature.take(at, mode="wrap")
            places += starts
            goes_right = cells.take(places) > threshold.take(at, mode="wrap")
            at = left.take(at, mode="wrap")
            at += goes_right
            if level % _LEVELS_BETWEEN_CHECKS == 0 and 2 * _LEVELS_BETWEEN_CHECKS <= level < depth:
                out[pending] = reached = leaf.take(at, mode="wrap")
                if not len(going := np.flatnonzero(reached < 0)):
                    return
                pending = going if isinstance(pending, slice) else pending.take(going)
                at, starts = at.take(going), starts.take(going)
        out[pending] = leaf.take(at, mode="wrap")


def level_order(trees: Trees) -> tuple[LevelOrder, np.ndarray]:
    """The same trees, and the number that each of their leaves has in `trees`."""
    levels = [trees.roots]
    while (levels[-1] >= 0).any():
        levels.append(trees.children[levels[-1][levels[-1] >= 0]].ravel())
    links = np.concatenate(levels)
    splits = links[links >= 0]
    feature = np.full(len(links), -1, np.int16 if trees.num_features < 2**15 else np.int32)
    feature[links >= 0] = trees.feature[splits]
    return LevelOrder(feature, trees.threshold[splits]), ~links[links < 0]
