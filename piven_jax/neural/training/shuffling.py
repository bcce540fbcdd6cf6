"""Shuffling without a sort: an epoch visits row (stride * i + offset) mod n at place i.

That is a permutation when the stride is coprime to n. Sorting random keys would take over half of
a small network's training time. The rows must already be in random order.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from piven_jax.neural.hashing import random_bits, scramble

NUM_STRIDES = 256


class Cursor(NamedTuple):
    """The rows of one batch, and how far each moves for the next."""

    rows: jax.Array
    jump: jax.Array


def coprime_strides(num_rows: int, batch_size: int) -> np.ndarray:
    """Strides to draw from, small enough that `first_batch` cannot overflow 32 bits."""
    below = max(2, min(num_rows, (2**32 - num_rows) // batch_size))
    drawn = np.random.default_rng(0).choice(below - 1, min(below - 1, 16 * NUM_STRIDES), False) + 1
    coprime = np.append(drawn[np.gcd(drawn, num_rows) == 1], 1)
    return np.resize(coprime, NUM_STRIDES).astype(np.uint32)


def first_batch(
    key: jax.Array, epoch: jax.Array, strides: jax.Array, num_rows: jax.Array, batch_size: int
) -> Cursor:
    """The start of a member's epoch, which depends on its key and the epoch alone."""
    high, low = jax.random.key_data(key)
    draw = scramble(scramble(scramble(high) + low) + jnp.asarray(epoch, jnp.uint32))
    stride, offset = strides[draw % NUM_STRIDES], scramble(draw) % num_rows
    rows = (stride * jnp.arange(batch_size, dtype=jnp.uint32) + offset) % num_rows
    return Cursor(rows, stride * batch_size % num_rows)


def wrap(rows: jax.Array, num_rows: jax.Array | int) -> jax.Array:
    """rows mod num_rows, for rows below twice that, without a division."""
    return jnp.where(rows >= num_rows, rows - num_rows, rows)


def next_batch(cursor: Cursor, num_rows: jax.Array) -> Cursor:
    """The batch after `cursor`. Past the end of the rows it starts on them again."""
    return Cursor(wrap(cursor.rows + cursor.jump, num_rows), cursor.jump)


def alias_table(weights: np.ndarray) -> np.ndarray:
    """Walker's table, of uint32 [n, 2]: the chance that each row stays, of 2**32, and its alias.

    Visiting every row once, and swapping it for its alias unless it stays, draws the rows in
    proportion to their weights. Where those are equal, that is the plain epoch.
    """
    if not weights.any():
        raise ValueError("A member has no row to draw: all of its rows have a weight of 0.")
    # In float32 the largest chance, 2**32 - 1, would round up and wrap to 0.
    shares = weights.astype(np.float64) / weights.max()
    shares = shares / shares.mean()
    stays, aliases = np.minimum(shares, 1), np.arange(len(shares))
    light, heavy = np.flatnonzero(shares < 1), np.flatnonzero(shares >= 1)
    if len(heavy):
        # Light rows give way to one heavy row after another. What the last of them gives beyond
        # that row's excess, the row passes on to the next heavy one.
        given, excess = np.append(0, np.cumsum(1 - shares[light])), np.cumsum(shares[heavy] - 1)
        aliases[light] = heavy[np.searchsorted(excess[:-1], given[:-1], "right")]
        stays[heavy] = 1 - (given[np.searchsorted(given[:-1], excess)] - excess)
        aliases[heavy[:-1]] = heavy[1:]
    return np.column_stack([np.clip(stays * 2**32, 0, 2**32 - 1), aliases]).astype(np.uint32)


def by_weight(key: jax.Array, rows: jax.Array, aliases: jax.Array) -> jax.Array:
    """`rows`, some of them swapped as their lines of an `alias_table` say."""
    return jnp.where(random_bits(key, 0, rows.shape) < aliases[:, 0], rows, aliases[:, 1])
