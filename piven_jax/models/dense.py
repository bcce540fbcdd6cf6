"""The dense network of the resident trainer, as plain functions of one member's parameters.

Rows are the last axis, [features, n]: the loss then reads each output as one contiguous vector,
and the narrow matrix products run along their longest side.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

ACTIVATIONS = {"relu": jax.nn.relu, "silu": jax.nn.silu, "tanh": jnp.tanh}

Params = dict[str, jax.Array]

_MOST_NARROW_OUTPUTS = 4
# A GPU's default precision is too coarse for the soft capture, which magnifies it 160 times.
_product = functools.partial(jnp.matmul, precision="highest")


@dataclasses.dataclass(frozen=True)
class DenseNetwork:
    """Hidden layers and named outputs. Hashable, so that it can be static under `jit`.

    Attributes:
      hidden: the units of each hidden layer.
      output_biases: (name, initial bias) of each output.
      activation: a key of `ACTIVATIONS`.
      init_std: of the normal initial weights, with hidden biases of 0.1. None gives
        Glorot-uniform weights and hidden biases of 0.
    """

    hidden: tuple[int, ...]
    output_biases: tuple[tuple[str, float], ...]
    activation: str = "relu"
    init_std: float | None = None

    def init(self, key: jax.Array, num_features: int, settings: Mapping[str, Any]) -> Params:
        """`weights_i` of shape [outputs, inputs] and `biases_i` of shape [outputs], by layer."""
        sizes = (num_features, *self.hidden, len(self.output_biases))
        shapes = [(outputs, inputs) for inputs, outputs in itertools.pairwise(sizes)]
        # One draw for all layers, since each call of the generator is slow to compile.
        ends = np.cumsum([math.prod(shape) for shape in shapes])
        if self.init_std is None:
            draws = jax.random.uniform(key, (ends[-1],), minval=-1.0, maxval=1.0)
        else:
            draws = jax.random.normal(key, (ends[-1],))
        params = {}
        for layer, (shape, draw) in enumerate(zip(shapes, jnp.split(draws, ends), strict=False)):
            glorot = self.init_std is None
            scale = math.sqrt(6 / sum(shape)) if glorot else self.init_std
            params[f"weights_{layer}"] = draw.reshape(shape) * scale
            params[f"biases_{layer}"] = jnp.full(shape[0], 0.0 if glorot else 0.1, jnp.float32)
        biases = jnp.array([bias for _, bias in self.output_biases], jnp.float32)
        return params | {f"biases_{len(self.hidden)}": biases}

    def apply(self, params: Params, inputs: jax.Array) -> dict[str, jax.Array]:
        """Each output, of shape [n], from inputs of shape [features, n]."""
        *hidden, last = [
            (params[f"weights_{layer}"], params[f"biases_{layer}"])
            for layer in range(len(self.hidden) + 1)
        ]
        for layer in hidden:
            inputs = ACTIVATIONS[self.activation](affine(*layer, inputs))
        is_narrow = len(self.output_biases) <= _MOST_NARROW_OUTPUTS
        outputs = (narrow_affine if is_narrow else affine)(*last, inputs)
        return {name: outputs[row] for row, (name, _) in enumerate(self.output_biases)}


def affine(weights: jax.Array, biases: jax.Array, inputs: jax.Array) -> jax.Array:
    """[outputs, n] from weights [outputs, units], biases [outputs] and inputs [units, n]."""
    return _product(weights, inputs) + biases[:, None]


@jax.custom_vjp
def narrow_affine(weights: jax.Array, biases: jax.Array, inputs: jax.Array) -> jax.Array:
    """`affine` for a few outputs, with a backward pass that takes them one by one.

    Autodiff's two products have one side of two or three, where a matrix kernel spends longer
    packing its operands than multiplying them.
    """
    return affine(weights, biases, inputs)


def _narrow_forward(weights: jax.Array, biases: jax.Array, inputs: jax.Array) -> tuple:
    return affine(weights, biases, inputs), (weights, inputs)


def _narrow_backward(saved: tuple, by_outputs: jax.Array) -> tuple:
    weights, inputs = saved
    # Without the barrier XLA works out the loss's gradient again for every hidden unit.
    by_outputs = jax.lax.optimization_barrier(by_outputs)
    by_weights = jnp.stack([_product(inputs, by_output) for by_output in by_outputs])
    # Element by element, this fuses with the activation's derivative.
    by_inputs = sum(map(jnp.outer, weights, by_outputs))
    return by_weights, by_outputs.sum(axis=1), by_inputs


narrow_affine.defvjp(_narrow_forward, _narrow_backward)
