"""Random numbers from a hash, for what is drawn at every step.

On a CPU, JAX's Threefry takes longer over a dropout mask than the rest of a small network's step.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl

from piven_jax.neural.networks.dense import cpu_barrier


@jax.jit
def scramble(bits: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser, a bijection of uint32: far quicker to compile than Threefry."""
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        bits = (bits ^ (bits >> shift)) * np.uint32(multiplier)
    return bits


def step_keys(key: jax.Array, step: jax.Array, count: int) -> list[jax.Array]:
    """Keys for one step of the member that has `key`, which cost nothing where they go unused."""
    high, low = jax.random.key_data(key)
    own, step = scramble(scramble(high) + low), jnp.asarray(step, jnp.uint32)
    words = (jnp.stack([scramble(own + np.uint32(use)), ~step]) for use in range(count))
    return [jax.random.wrap_key_data(pair, impl="threefry2x32") for pair in words]


def _bits(words: jax.Array, stream: int, shape: tuple[int, ...]) -> jax.Array:
    start = scramble(scramble(scramble(words[0]) + words[1]) + np.uint32(stream))
    places = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    # Without the barriers XLA draws the bits again, one by one, wherever they are used.
    return cpu_barrier(scramble(cpu_barrier(start) + places * np.uint32(0x9E3779B9)))


def random_bits(key: jax.Array, stream: int, shape: tuple[int, ...]) -> jax.Array:
    """Numbers of type uint32, other ones for each stream."""
    return _bits(jax.random.key_data(key), stream, shape)


def uniform(key: jax.Array, stream: int, shape: tuple[int, ...]) -> jax.Array:
    """Numbers strictly between 0 and 1, other ones for each stream."""
    return ((random_bits(key, stream, shape) >> 9).astype(jnp.float32) + 0.5) / 2**23


def _bits_of_width(words: jax.Array, width: int, shape: tuple[int, ...]) -> jax.Array:
    low, high = (_bits(words, stream, shape).astype(f"uint{width}") for stream in (0, 1))
    return high << 32 | low if width == 64 else low


_HASH = define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: jnp.full(2, seed, jnp.uint32),
    split=lambda words, shape: _bits(words, 2, (*shape, 2)),
    random_bits=_bits_of_width,
    fold_in=lambda words, data: scramble(_bits(words, 3, (2,)) + jnp.asarray(data, jnp.uint32)),
    name="murmur",
    tag="murmur",
)


def cheap_key(key: jax.Array) -> jax.Array:
    """`key`, such that on a CPU `jax.random` draws from the hash with it.

    Use it under the trainer's compiler options. Without the barriers, which they keep, XLA takes
    minutes to compile a key that was derived from another.
    """
    if jax.default_backend() != "cpu":
        return key
    return jax.random.wrap_key_data(jax.random.key_data(key), impl=_HASH)  # type: ignore[arg-type]
