"""Compiled programs, of which few are made and only so many are kept.

JAX compiles for every new shape and keeps each executable, at some megabytes and hundreds of
memory maps. A process that fits tables of many sizes would die of them.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax

_MOST_PREDICTORS = 32


def bucket(size: int, bits: int = 2) -> int:
    """`size` rounded up to so many significant bits. Two give 1, 2, 3, 4, 6, 8, 12, 16, 24..."""
    step = 1 << max(int(size).bit_length() - bits, 0)
    return -(-int(size) // step) * step


def signature(tree: Any) -> Hashable:
    """The structure, shapes and types of a pytree of arrays."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)


def placeholders(signature: Any) -> Any:
    """A pytree with that `signature`, to trace on."""
    structure, leaves = signature
    return structure.unflatten([jax.ShapeDtypeStruct(*leaf) for leaf in leaves])


@functools.lru_cache(maxsize=_MOST_PREDICTORS)
def _jitted(function: Callable[..., Any], static: tuple, signature: Hashable) -> Any:
    # JAX ties its executables to this partial, so they go when it leaves the cache.
    return jax.jit(functools.partial(function, *static))


def bounded_jit(function: Callable[..., Any], *static: Hashable) -> Callable[..., Any]:
    """`jit` of `function(*static, *arrays)`, which keeps only the programs used last."""
    return lambda *arrays: _jitted(function, static, signature(arrays))(*arrays)
