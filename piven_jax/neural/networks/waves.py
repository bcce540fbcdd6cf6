"""A dense network that also sees periodic functions of its leading features.

A plain network is slow to learn sharp detail along one feature, which trees find at once. Waves
at random frequencies (Tancik et al. 2020; Gorishniy et al. 2022) hand it that detail.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from piven_jax.neural.networks.dense import DenseNetwork


def wave(turns: jax.Array) -> jax.Array:
    """Two parabolas within 0.06 of sin(2 pi turns), at a fraction of a sine's cost on a CPU."""
    phase = turns - jnp.floor(turns + 0.5)
    return 8 * phase * (1 - 2 * jnp.abs(phase))


@dataclasses.dataclass(frozen=True)
class WaveNetwork:
    """`dense` on the features and on `num_waves` waves of each of the first `num_waved`.

    The waves are drawn once and not trained. A member's tuning sets their typical "frequency", in
    turns for each unit of a feature, and their "amplitude". Its "gains", one for each feature,
    quieten a feature together with its waves.
    """

    dense: DenseNetwork
    num_waved: int
    num_waves: int

    def init(self, key: jax.Array, num_features: int, tuning: Mapping[str, Any]) -> dict[str, Any]:
        """The dense network's parameters, and the fixed ones."""
        dense_key, wave_key = jax.random.split(key)
        jitter, phases = jax.random.uniform(wave_key, (2, self.num_waves, self.num_waved))
        # One frequency in each band, so that no feature is left with only slow or only fast ones.
        bands = (jnp.arange(self.num_waves)[:, None] + jitter) / self.num_waves
        return {
            **self.dense.init(dense_key, num_features + jitter.size, tuning),
            "frequencies": tuning["frequency"] * 8 ** (bands - 0.5),
            "phases": phases,
            "amplitudes": tuning["amplitude"] * tuning["gains"][: self.num_waved],
            "gains": tuning["gains"],
        }

    def apply(self, params: Mapping[str, Any], inputs: jax.Array) -> dict[str, jax.Array]:
        """Each output, of shape [n], from inputs of shape [features, n]."""
        frequencies, phases, amplitudes, gains = (
            jax.lax.stop_gradient(params[name])[..., None]
            for name in ("frequencies", "phases", "amplitudes", "gains")
        )
        waves = amplitudes * wave(frequencies * inputs[: self.num_waved] + phases)
        waves = waves.reshape(self.num_waves * self.num_waved, inputs.shape[1])
        return self.dense.apply(params, jnp.concatenate([gains * inputs, waves]))
