"""The recipe's networks. Folds, candidate settings and seeds are all members of one program.

They keep PIVEN's idea of a point learnt inside its interval, with a head that cannot cross, and
train on the interval score, which unlike PIVEN's loss counts how far a miss falls.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from piven_jax import metrics
from piven_jax.intervals import Interval
from piven_jax.learners.auto.budget import Budget
from piven_jax.masking import Array, masked_mean
from piven_jax.neural.contract import Method, Outputs, Settings
from piven_jax.neural.networks.dense import DenseNetwork
from piven_jax.neural.networks.waves import WaveNetwork
from piven_jax.neural.training import resident
from piven_jax.neural.training.inference import in_chunks
from piven_jax.neural.training.teams import Team, fold_stretches, train_teams
from piven_jax.scaling import fit_scaler, row_chunks

_MOST_FEATURES = 128
_MOST_WAVED = 16
_NUM_WAVES = 6
_LEARNING_RATE = 0.015
_SQUASH = 4.0


class Candidate(NamedTuple):
    """The numbers in which the networks differ. Weight decay is that for 1,000 rows."""

    amplitude: float
    frequency: float
    weight_decay: float
    beta: float


CANDIDATES = {
    "smooth networks": Candidate(amplitude=0.0, frequency=0.3, weight_decay=0.05, beta=0.05),
    "wavy networks": Candidate(amplitude=0.5, frequency=0.3, weight_decay=0.4, beta=0.05),
    "sharp networks": Candidate(amplitude=0.5, frequency=0.9, weight_decay=0.5, beta=0.1),
}


def _interval(outputs: Outputs, settings: Settings) -> Interval:
    point, width = outputs["point"], jax.nn.softplus(outputs["width"])
    below = jax.nn.sigmoid(outputs["share"]) * width
    return Interval(lower=point - below, upper=point + (width - below), point=point)


def _loss(outputs: Outputs, targets: Array, settings: Settings, mask: Array | None) -> Array:
    interval = _interval(outputs, settings)
    # Squared inside the interval and absolute beyond, so the two terms keep their balance however
    # small the noise is, and a wild target pulls no harder than a near one.
    bend = jax.lax.stop_gradient(interval.width) / 4 + 1e-4
    error = masked_mean(jnp.sqrt((interval.point - targets) ** 2 + bend**2), mask)
    score = metrics.interval_score(interval, targets, mask, alpha=settings["alpha"])
    return settings["beta"] * score + (1 - settings["beta"]) * error


_METHOD = Method({"point": 0.0, "width": 2.0, "share": 0.0}, _loss, _interval)


def _adamw(tuning: Settings) -> optax.GradientTransformation:
    def rate(step: Array) -> Array:
        done = step / tuning["steps"]
        return _LEARNING_RATE * jnp.minimum(done / 0.05 + 0.01, 1) * (1 - done)

    def decayed(params: Mapping[str, Any]) -> dict[str, bool]:
        return {name: name.startswith("weights") for name in params}

    return optax.adamw(rate, b2=0.98, weight_decay=tuning["weight_decay"], mask=decayed)


def _network(hidden: tuple[int, ...], num_waved: int, num_waves: int) -> WaveNetwork:
    dense = DenseNetwork(hidden, tuple(_METHOD.output_biases.items()), "silu")
    return WaveNetwork(dense, num_waved, num_waves)


class ScaledColumns(NamedTuple):
    """The columns that the networks see, the waved ones first, and their scaling."""

    columns: np.ndarray
    mean: np.ndarray
    std: np.ndarray

    def apply(self, features: np.ndarray) -> np.ndarray:
        """Standardised and softly bounded, so that no wild value can run away with a network."""
        scaled = np.clip((features[:, self.columns] - self.mean) / self.std, -1e9, 1e9)
        return scaled / np.sqrt(1 + (scaled / _SQUASH) ** 2)


def _fit_inputs(features: np.ndarray, importance: np.ndarray) -> tuple[ScaledColumns, int]:
    """The most important columns, and how many of them get waves."""
    columns = np.argsort(-importance, kind="stable")[:_MOST_FEATURES]
    scalers, graded = [], []
    for values in (features[:, column] for column in columns):
        low, high = np.quantile(values, [0.005, 0.995], method="nearest")
        low, high = (low, high) if high > low else (values.min(), values.max())
        graded.append(((low < values) & (values < high)).any())
        scalers.append(fit_scaler(np.clip(values, low, high)))
    mean, std = np.array(scalers, np.float64).T
    # Dividing a rare category's column by its small deviation would make it shout.
    std = np.where(graded, std, np.maximum(std, np.ptp(features, axis=0)[columns] / 2))
    order = np.argsort(~np.array(graded), kind="stable")
    return ScaledColumns(columns[order], mean[order], std[order]), int(
        np.clip(sum(graded), 1, _MOST_WAVED)
    )


@functools.partial(jax.jit, static_argnums=0)
def _mean_intervals(network: WaveNetwork, params: Any, inputs: Array) -> Interval:
    """[candidates, folds, n] from parameters of shape [candidates, folds, members, ...]."""
    outputs = jax.vmap(jax.vmap(jax.vmap(lambda member: network.apply(member, inputs))))(params)
    return _interval(outputs, {}).map(lambda values: values.mean(axis=2))


class WaveEnsembles(NamedTuple):
    """Trained networks, whose parameters have the axes [candidates, folds, members, ...]."""

    inputs: ScaledColumns
    params: Mapping[str, np.ndarray]

    def predict(self, features: np.ndarray) -> Interval:
        """The members' mean intervals, [candidates, folds, n], on the scale that they learnt."""
        *members, num_waves, num_waved = self.params["phases"].shape
        layers = sum(name.startswith("biases") for name in self.params)
        hidden = tuple(self.params[f"biases_{layer}"].shape[-1] for layer in range(layers - 1))
        network = _network(hidden, num_waved, num_waves)
        predict = functools.partial(_mean_intervals, network, dict(self.params))
        widest = max(self.params["weights_0"].shape[-2:])
        return in_chunks(predict, self.inputs.apply, features, math.prod(members) * widest)


def fit_networks(
    features: np.ndarray,
    targets: np.ndarray,
    folds: np.ndarray,
    importance: np.ndarray,
    *,
    alpha: float,
    budget: Budget,
    epochs: int | None,
    seed: int,
    advance: Callable[[float], object],
) -> tuple[WaveEnsembles, Interval]:
    """The networks, and each candidate's out-of-fold intervals, of shape [candidates, n].

    Args:
      features: [n, d], finite.
      targets: [n], standardised.
      folds: [n], from 0, with no fold empty.
      importance: [folds, d], each found without that fold. It quietens irrelevant columns.
      alpha: the miss rate.
      budget: the sizes.
      epochs: in place of the budget's steps.
      seed: of the weights and the shuffles.
      advance: told each further share of the work that is done.
    """
    rows, sizes = len(targets), np.bincount(folds)
    inputs, num_waved = _fit_inputs(features, importance.sum(axis=0))
    order, stretches = fold_stretches(folds, seed)
    table = np.empty((rows, len(inputs.columns) + 1), np.float32)
    for places in row_chunks(np.arange(rows)):
        table[places, :-1] = inputs.apply(features[order[places]])
    table[:, -1] = targets[order]

    batch_size = int(min(budget.batch_size, rows - sizes.max()))
    steps_per_epoch = round(rows * (1 - 1 / len(sizes)) / batch_size)
    epochs = epochs or -(-budget.steps // steps_per_epoch)
    relative = importance[:, inputs.columns] / (importance.max(axis=1, keepdims=True) + 1e-300)
    gains = np.clip(1.5 * relative**0.25, 0.1, 1)
    steps, decay = epochs * steps_per_epoch, min(1.5, (1000 / rows) ** 0.6)

    def team(fold: int) -> Team:
        members = []
        for (place, chosen), copy in itertools.product(
            enumerate(CANDIDATES.values()), range(budget.num_members)
        ):
            identity = seed, fold, copy * len(CANDIDATES) + place
            tuning = chosen._asdict() | {"steps": steps, "gains": gains[fold]}
            tuning["weight_decay"] *= decay
            settings = {"alpha": alpha, "beta": tuning.pop("beta")}
            members.append(resident.Member(identity, *stretches[fold], settings, tuning))
        return Team(f"fold {fold}", members)

    network = _network(budget.hidden, num_waved, _NUM_WAVES)
    trainer = resident.Trainer(network, _METHOD, _adamw, batch_size, steps_per_epoch)
    teams = [team(fold) for fold in range(len(sizes))]
    trained = train_teams(trainer, table, teams, epochs, lambda n: advance(n / epochs))
    shape = len(CANDIDATES), budget.num_members
    by_fold = jax.tree.map(
        lambda *arrays: np.stack([a.reshape(*shape, *a.shape[1:]) for a in arrays], axis=1),
        *(own.with_stand_ins() for own in trained),
    )
    out_of_fold = np.empty((3, shape[0], rows))
    for held in range(len(sizes)):
        own = WaveEnsembles(inputs, {name: array[:, [held]] for name, array in by_fold.items()})
        out_of_fold[:, :, folds == held] = np.squeeze(own.predict(features[folds == held]), 2)
    return WaveEnsembles(inputs, by_fold), Interval(*out_of_fold)
