"""Many ridge regressions on one table at once, with a penalty for each block of columns."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from scipy import sparse

_STEPS = 30
_NUM_PROBES = 3
_PENALTY_ROUNDS = 6

Block: TypeAlias = np.ndarray | sparse.csr_array


def solve(
    blocks: Sequence[Block],
    penalties: np.ndarray,
    weights: np.ndarray,
    targets: np.ndarray,
    start: np.ndarray | None = None,
) -> list[np.ndarray]:
    """Each block's coefficients, [columns, m], by preconditioned conjugate gradients.

    Args:
      blocks: float32 [n, columns] each.
      penalties: [blocks].
      weights: [n, m] or [n, 1]. A row of weight 0 has no say at all.
      targets: [n, m] or [n, 1].
      start: all blocks' coefficients for a similar problem, from which half the steps do.
    """
    sizes = [block.shape[1] for block in blocks]
    penalty = np.repeat(penalties, sizes).astype(np.float32)[:, None]
    ends, transposed = np.cumsum(sizes)[:-1], [block.T for block in blocks]

    def gather(by_row: np.ndarray) -> np.ndarray:
        return np.vstack([block @ by_row for block in transposed])

    def normal(trial: np.ndarray) -> np.ndarray:
        fitted = sum(block @ own for block, own in zip(blocks, np.split(trial, ends), strict=True))
        return gather(weights * fitted) + penalty * trial

    diagonal = np.vstack([(block * block) @ weights for block in transposed]) + penalty
    residual = gather(weights * targets)
    enough = 1e-8 * np.einsum("cm,cm->m", residual, residual / diagonal)
    found = np.zeros_like(residual) if start is None else start.copy()
    residual -= 0 if start is None else normal(start)
    direction, last = np.zeros_like(residual), np.float32(1)
    for _ in range(_STEPS if start is None else _STEPS // 2):
        scaled = residual / diagonal
        size = np.einsum("cm,cm->m", residual, scaled)
        direction *= size / (last + 1e-30)
        direction += scaled
        change, last = normal(direction), size
        # Each column stops by itself, so that none depends on the targets of the others.
        length = (size > enough) * size / (np.einsum("cm,cm->m", direction, change) + 1e-30)
        if not length.any():
            break
        found += length * direction
        residual -= length * change
    return np.split(found, ends)


def likeliest_penalties(
    blocks: Sequence[Block], start: np.ndarray, weights: np.ndarray, targets: np.ndarray, seed: int
) -> np.ndarray:
    """The noise's variance over that of each block's coefficients, as in a mixed model.

    These are MacKay's fixed-point updates. A block's degrees of freedom are estimated from how
    much of a random target it takes up. A penalty that starts at 0 stays there.
    """
    signs = np.random.default_rng(seed).choice(np.array([-1, 1], "f4"), (len(targets), _NUM_PROBES))
    root = np.sqrt(weights)[:, None]
    wanted, penalties, last = np.column_stack([targets, signs / root]), start + 1e-3, None
    for _ in range(_PENALTY_ROUNDS):
        found = solve(blocks, penalties, weights[:, None], wanted, last)
        fitted = [block @ own for block, own in zip(blocks, found, strict=True)]
        freedom = np.array([np.sum(own[:, 1:] * signs * root) / _NUM_PROBES for own in fitted])
        freedom = np.maximum(freedom, 0.1)
        errors = targets - sum(own[:, 0] for own in fitted)
        noise = weights @ errors**2 / max(len(targets) - freedom.sum(), 1)
        sizes = np.array([np.sum(own[:, 0] ** 2) + 1e-12 for own in found])
        penalties = np.where(start > 0, np.clip(noise * freedom / sizes, 0.02, 1e5), 1e-3)
        last = np.vstack(found)
    return penalties
