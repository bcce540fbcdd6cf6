"""Convolutions as matrix products, which a CPU runs and trains up to twice as fast as XLA's own.

Maps are [n, height, width, channels], and kernels [size, size, channels, filters].
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

# By the side of a tile, the points at which Winograd's algorithm interpolates.
_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 2, -0.5)}
_MANY_CHANNELS = 64  # With fewer, copying Winograd's tiles costs more than it saves.

Convolve = Callable[[jax.Array, jax.Array], jax.Array]


def convolution(
    filters: int,
    size: int,
    dtype: Any,
    name: str | None = None,
    *,
    stride: int = 1,
    use_bias: bool = False,
) -> nn.Conv:
    """Padded evenly, as in PyTorch: "SAME" would pad a strided convolution on one side only."""
    return nn.Conv(
        filters,
        (size, size),
        stride,
        padding=size // 2,
        use_bias=use_bias,
        kernel_init=_he_normal,
        dtype=dtype,
        name=name,
        conv_general_dilated=_convolve,
    )


def _he_normal(key: jax.Array, shape: Sequence[int], dtype: Any = jnp.float32) -> jax.Array:
    """Drawn as a matrix. The same numbers take ten times as long to compile in four axes."""
    matrix = math.prod(shape[:-1]), shape[-1]
    return nn.initializers.he_normal()(key, matrix, dtype).reshape(shape)


def _convolve(maps: Any, kernel: Any, strides: Sequence[int], *_: Any, **__: Any) -> jax.Array:
    (size, _size, channels, filters), stride = kernel.shape, strides[0]
    by_xla, direct = (functools.partial(way, stride=stride) for way in (_by_xla, _direct))
    if size == 1 and maps.size:
        return direct(maps, kernel)
    if size != 3 or maps.dtype != jnp.float32 or not maps.size:
        return by_xla(maps, kernel)
    on_cpu: Callable[..., jax.Array] = by_xla
    if stride > 1 or channels < _MANY_CHANNELS / 8:
        on_cpu = direct
    elif min(channels, filters) >= _MANY_CHANNELS:
        on_cpu = _winograd
    elif 2 * filters <= channels:
        on_cpu = _narrowing
    return jax.lax.platform_dependent(maps, kernel, cpu=on_cpu, default=by_xla)


def _by_xla(maps: jax.Array, kernel: jax.Array, stride: int = 1) -> jax.Array:
    edges, layouts = [(len(kernel) // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(maps, kernel, (stride,) * 2, edges, None, None, layouts)


def _windows(padded: jax.Array, size: int, stride: int) -> list[jax.Array]:
    """For each place in a window, row by row, the maps at that place of every window."""
    count, height, width, channels = padded.shape
    return [
        jax.lax.slice(
            padded,
            (0, down, across, 0),
            (count, down + height - size + 1, across + width - size + 1, channels),
            (1, stride, stride, 1),
        )
        for down, across in np.ndindex(size, size)
    ]


def _patches(maps: jax.Array, size: int, stride: int) -> jax.Array:
    """The window around each output, along the last axis."""
    edge = (size // 2,) * 2
    return jnp.concatenate(_windows(jnp.pad(maps, ((0, 0), edge, edge, (0, 0))), size, stride), -1)


def _direct(maps: jax.Array, kernel: jax.Array, stride: int = 1) -> jax.Array:
    patches = _patches(maps, len(kernel), stride)
    outputs = patches.reshape(-1, patches.shape[-1]) @ kernel.reshape(patches.shape[-1], -1)
    return outputs.reshape(*patches.shape[:-1], -1)


def _transforms(side: int) -> tuple[np.ndarray, ...]:
    """B, G and A, with which a flattened tile of outputs is A @ ((B @ window) * (G @ kernel))."""

    def evaluation(terms: int) -> np.ndarray:
        """Of a polynomial, at each point and at infinity."""
        return np.vstack([np.vander(_POINTS[side], terms, increasing=True), np.eye(terms)[-1]])

    along = np.linalg.inv(evaluation(side + 2)).T, evaluation(3), evaluation(side).T
    return tuple(np.kron(matrix, matrix).astype(np.float32) for matrix in along)


def _by_tiles(maps: jax.Array, kernel: jax.Array) -> jax.Array:
    """Winograd's 3 x 3 (Lavin and Gray 2016): a tile of 4 x 4 takes 36 products in place of 144."""
    count, height, width, channels = maps.shape
    side = 4 if min(height, width) > 6 else 2
    down, across, places = -(-height // side), -(-width // side), (side + 2) ** 2
    edges = (1, down * side - height + 1), (1, across * side - width + 1)
    windows = jnp.stack(_windows(jnp.pad(maps, ((0, 0), *edges, (0, 0))), side + 2, side))
    of_windows, of_kernel, of_products = _transforms(side)
    windows = (of_windows @ windows.reshape(places, -1)).reshape(places, -1, channels)
    kernel = (of_kernel @ kernel.reshape(9, -1)).reshape(places, channels, -1)
    tiles = of_products @ (windows @ kernel).reshape(places, -1)
    tiles = tiles.reshape(side, side, count, down, across, -1).transpose(2, 3, 0, 4, 1, 5)
    return tiles.reshape(count, down * side, across * side, -1)[:, :height, :width]


def _with_gradients(forward: Convolve, backward: Convolve) -> Convolve:
    """Both gradients come from one convolution of the cotangent, with the kernel turned round."""

    def gradients(inputs: tuple[jax.Array, jax.Array], cotangent: jax.Array) -> tuple[Any, ...]:
        maps, kernel = inputs
        of_maps, pull_back = jax.vjp(
            lambda kernel: backward(cotangent, kernel[::-1, ::-1].swapaxes(2, 3)), kernel
        )
        return of_maps, *pull_back(maps)

    convolve = jax.custom_vjp(lambda maps, kernel: forward(maps, kernel))
    convolve.defvjp(lambda *inputs: (forward(*inputs), inputs), gradients)
    return convolve


_winograd = _with_gradients(_by_tiles, _by_tiles)
# As in a DenseNet. XLA's own gradient would transpose the many channels; this copies the few.
_narrowing = _with_gradients(_by_xla, _direct)
