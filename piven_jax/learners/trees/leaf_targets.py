"""The training targets that a quantile forest keeps in its leaves, and their weighted quantiles.

Meinshausen (2006) gives each tree an equal say, shared equally among the targets in the leaf that
a row reaches. A target that the bootstrap drew twice counts twice.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from piven_jax.learners.trees.arrays import require, stored_array, within

# Targets gathered and sorted together. It bounds memory, whatever the number of rows.
_TARGETS_PER_BLOCK = 2**17
# A tree's say, as a whole number: sums are then exact, so no row's result depends on its block.
_SAY = 2**40
# Keeps the rounding of a share from passing over a target at which the level is met exactly.
_TOLERANCE = 1e-8


class LeafTargets(NamedTuple):
    """Leaf i holds `distinct[ranks[starts[i] : starts[i + 1]]]`.

    Attributes:
      distinct: float64, the different training targets in increasing order.
      ranks: int32 indices of `distinct`, leaf after leaf.
      starts: int32 [leaves + 1].
    """

    distinct: np.ndarray
    ranks: np.ndarray
    starts: np.ndarray

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], num_leaves: int) -> "LeafTargets":
        """The inverse of `_asdict`. Refuses an empty leaf, and an index that leads nowhere."""
        distinct = stored_array(arrays, "distinct", "f", (None,))
        ranks = stored_array(arrays, "ranks", "i", (None,))
        starts = stored_array(arrays, "starts", "i", (num_leaves + 1,))
        require(np.isfinite(distinct).all() and (distinct[1:] > distinct[:-1]).all(), "distinct")
        require(within(ranks, 0, len(distinct)), "ranks")
        require(starts[0] == 0 and starts[-1] == len(ranks), "starts")
        require((starts[1:] > starts[:-1]).all(), "starts")
        return cls(distinct, ranks, starts)


def fill_leaves(
    leaves: np.ndarray, ranks: np.ndarray, *, limit: int, offset: float
) -> tuple[np.ndarray, np.ndarray]:
    """What one tree's leaves keep: the ranks, leaf after leaf, and how many are in each leaf.

    A leaf whose targets are all equal keeps one, which changes nothing. A leaf of more than `limit`
    keeps that many, evenly spaced in order: rows that no feature tells apart would otherwise make
    prediction quadratic.

    Args:
      leaves: [n], the leaf of each row that the tree was grown on.
      ranks: [n], the rank of each row's target.
      limit: the most that a leaf keeps.
      offset: in [0, 1), where the even spacing starts. Spread over the trees, it leaves no bias.
    """
    ordered = np.sort(leaves.astype(np.int64) << 32 | ranks).astype(np.int32)
    sizes = np.bincount(leaves)
    starts = np.cumsum(sizes) - sizes
    is_pure = ordered[starts] == ordered[starts + sizes - 1]
    kept = np.where(is_pure, 1, np.minimum(sizes, limit))
    steps = _ranges(np.zeros_like(kept), kept) + offset
    picks = np.repeat(starts, kept) + (steps * np.repeat(sizes / kept, kept)).astype(np.int64)
    return ordered[picks], kept.astype(np.int32)


def join_leaves(
    distinct: np.ndarray, filled: Sequence[tuple[np.ndarray, np.ndarray]]
) -> LeafTargets:
    """The results of `fill_leaves`, tree after tree."""
    ranks = np.concatenate([ranks for ranks, _ in filled])
    sizes = np.concatenate([np.zeros(1, np.int32), *(sizes for _, sizes in filled)])
    return LeafTargets(distinct, ranks, np.cumsum(sizes, dtype=np.int32))


def weighted_quantiles(store: LeafTargets, leaves: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """For each row and level, the least target whose cumulative weight reaches the level.

    Args:
      store: the leaves' targets.
      leaves: [n, trees], -1 where a tree has no say. Each row needs one that has.
      levels: [k], in [0, 1].

    Returns:
      [n, k].
    """
    blocks = []
    for ranks, weights, ends in _gather(store, leaves):
        cumulative = np.cumsum(weights, out=weights)
        after = cumulative[ends - 1]
        before = np.concatenate([[0], after[:-1]])
        needed = np.outer(after - before, levels - _TOLERANCE).astype(np.int64).clip(min=1)
        blocks.append(store.distinct[ranks[np.searchsorted(cumulative, before[:, None] + needed)]])
    return np.concatenate([np.empty((0, len(levels))), *blocks])


def weighted_targets(
    store: LeafTargets, leaves: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each row of `leaves`, its targets and their unnormalised weights, with repeats."""
    for ranks, weights, ends in _gather(store, leaves):
        targets = np.split(store.distinct[ranks], ends[:-1])
        yield from zip(targets, np.split(weights, ends[:-1]), strict=True)


def _gather(
    store: LeafTargets, leaves: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """By blocks of rows: ranks sorted within each row, their weights, and where each row ends."""
    starts = store.starts.take(leaves)
    sizes = np.where(leaves >= 0, store.starts.take(leaves + 1) - starts, 0)
    totals = sizes.sum(axis=1)
    ends = np.cumsum(totals)
    # Row, rank and leaf size share one integer, since a plain sort is far faster than argsort.
    size_bits = int(sizes.max(initial=1)).bit_length()
    rank_bits = len(store.distinct).bit_length()
    most_rows = 1 << (63 - size_bits - rank_bits)
    shares = _SAY // np.arange(1 << size_bits).clip(min=1)
    first = 0
    while first < len(leaves):
        done = ends[first] - totals[first]
        stop = int(np.searchsorted(ends, done + _TARGETS_PER_BLOCK, side="right"))
        stop = min(max(stop, first + 1), first + most_rows)
        counts = sizes[first:stop]
        rows = np.arange(stop - first)[:, None] << (size_bits + rank_bits)
        keys = store.ranks.take(_ranges(starts[first:stop].ravel(), counts.ravel())).astype(
            np.int64
        )
        keys <<= size_bits
        keys |= np.repeat((rows | counts).ravel(), counts.ravel())
        keys.sort()
        weights = shares.take(keys & ((1 << size_bits) - 1))
        keys >>= size_bits
        keys &= (1 << rank_bits) - 1
        yield keys, weights, ends[first:stop] - done
        first = stop


def _ranges(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """`range(start, start + size)` for each pair, end to end."""
    ends = np.cumsum(sizes)
    return np.repeat(starts - (ends - sizes), sizes) + np.arange(ends[-1])
