"""The paper's pooling for bone age: batch normalisation, and attention over the positions."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from piven_jax.neural.networks.backbones import EPSILON, MOMENTUM
from piven_jax.neural.networks.dense import cpu_barrier


class _Normalisation(nn.Module):
    """Batch normalisation's factor and offset for each channel, with Flax's variables."""

    @nn.compact
    def __call__(self, maps: jax.Array, train: bool) -> tuple[jax.Array, jax.Array]:
        shape = maps.shape[-1:]
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape)
        var = self.variable("batch_stats", "var", jnp.ones, shape)
        centre, spread = mean.value, var.value
        if train:
            rows = maps.reshape(-1, *shape)
            centre = rows.mean(0)
            spread = jnp.maximum(jnp.square(rows).mean(0) - centre**2, 0)
            mean.value = MOMENTUM * mean.value + (1 - MOMENTUM) * centre
            var.value = MOMENTUM * var.value + (1 - MOMENTUM) * spread
        factor = self.param("scale", nn.initializers.ones, shape) * jax.lax.rsqrt(spread + EPSILON)
        return factor, self.param("bias", nn.initializers.zeros, shape) - factor * centre


class AttentionPooling(nn.Module):
    """The mean of the normalised maps, each position weighted by a learnt number from 0 to 1.

    The normalisation is linear, so it is applied to the first kernel and to the mean. Frozen maps
    then need no gradient, which was most of a step.
    """

    @nn.compact
    def __call__(self, maps: jax.Array, train: bool) -> jax.Array:
        factor, offset = _Normalisation(name="BatchNorm_0")(maps, train)

        def normalised_dot(maps: jax.Array, kernel: jax.Array, *_: Any, **__: Any) -> jax.Array:
            # With rows as the last axis, a CPU finds the kernel's gradient twice as fast.
            products = cpu_barrier(cpu_barrier(kernel.T * factor) @ maps.reshape(-1, len(kernel)).T)
            return products.T.reshape(*maps.shape[:-1], -1) + offset @ kernel

        hidden = nn.relu(nn.Dense(16)(nn.relu(nn.Dense(64, dot_general=normalised_dot)(maps))))
        # Each position has its own last layer, so attention can favour a part of the image.
        kernel = self.param("kernel", nn.initializers.normal(0.1), hidden.shape[1:])
        bias = self.param("bias", nn.initializers.zeros, (*hidden.shape[1:3], 1))
        attention = nn.sigmoid((hidden * kernel).sum(-1, keepdims=True) + bias)
        weights = attention / (attention.mean((1, 2), keepdims=True) + 1e-7)
        pooled = jnp.einsum("nhw,nhwc->nc", weights[..., 0], maps) / math.prod(maps.shape[1:3])
        return pooled * factor + weights.mean((1, 2)) * offset
