"""Shuffling without a sort: an epoch visits row (stride * i + offset) mod n at place i.

That is a permutation when the stride is coprime to n. Sorting random keys would take over half of
a small network's training time. The rows must already be in random order.
"""

import math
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


@jax.jit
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


def step_keys(key: jax.Array, step: jax.Array, count: int) -> list[jax.Array]:
    """Keys for one step of the member that has `key`, which cost nothing where they go unused."""
    high, low = jax.random.key_data(key)
    own, step = scramble(scramble(high) + low), jnp.asarray(step, jnp.uint32)
    words = (jnp.stack([scramble(own + np.uint32(use)), ~step]) for use in range(count))
    return [jax.random.wrap_key_data(pair, impl="threefry2x32") for pair in words]


def _random_bits(key: jax.Array, stream: int, shape: tuple[int, ...]) -> jax.Array:
    high, low = jax.random.key_data(key)
    start = scramble(scramble(scramble(high) + low) + np.uint32(stream))
    places = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    return scramble(start + places * np.uint32(0x9E3779B9))


def uniform(key: jax.Array, stream: int, shape: tuple[int, ...]) -> jax.Array:
    """Numbers in (0, 1), other ones for each stream, at a small share of Threefry's cost."""
    return ((_random_bits(key, stream, shape) >> 9).astype(jnp.float32) + 0.5) / 2**23


def alias_table(weights: np.ndarray) -> np.ndarray:
    """Walker's table, of uint32 [n, 2]: the chance that each row stays, of 2**32, and its alias.

    Visiting every row once, and swapping it for its alias unless it stays, draws the rows in
    proportion to their weights. Where those are equal, that is the plain epoch.
    """
    shares = weights / weights.max()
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
    return jnp.where(_random_bits(key, 0, rows.shape) < aliases[:, 0], rows, aliases[:, 1])
