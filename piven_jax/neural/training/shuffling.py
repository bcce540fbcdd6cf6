"""Shuffling without a sort: an epoch visits row (stride * i + offset) mod n at place i.

That is a permutation when the stride is coprime to n. Sorting random keys would take over half of
a small network's training time. The rows must already be in random order.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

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


def scramble(bits: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser, a bijection of uint32: far quicker to compile than Threefry."""
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        bits = (bits ^ (bits >> shift)) * np.uint32(multiplier)
    return bits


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
