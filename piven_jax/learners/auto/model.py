"""A fitted `auto` model: how it predicts, and the arrays that it is stored as."""

import dataclasses
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from piven_jax.data.tables.dense import Dense
from piven_jax.errors import UserError
from piven_jax.intervals import Interval
from piven_jax.learners.auto.blending import Blend
from piven_jax.learners.auto.boosting import Boosters
from piven_jax.learners.auto.networks import CANDIDATES, ScaledColumns, WaveEnsembles
from piven_jax.learners.auto.targets import TargetScale
from piven_jax.learners.trees.arrays import Trees
from piven_jax.learners.trees.bagging import for_trees
from piven_jax.learners.trees.forests import Forest

FORMAT_VERSION = 1
PART_NAMES = ("forest", "boosted trees", *CANDIDATES)


def stack_parts(forest: Interval, boosted: np.ndarray, networks: Interval) -> Interval:
    """[parts, n] in the order of `PART_NAMES`. The boosted trees give a point and no width."""
    pairs = zip(forest, networks, strict=True)
    return Interval(
        *(np.vstack([by_forest, boosted, by_networks]) for by_forest, by_networks in pairs)
    )


def with_parts(parts: Interval, more: Sequence[Interval]) -> Interval:
    """[parts, n] with further parts, each [n], at its end."""
    return Interval(*(np.vstack(arrays) for arrays in zip(parts, *more, strict=True)))


class Parts(NamedTuple):
    """The models that are blended, and the target's scale on which the last two learnt."""

    forest: Forest
    target_scale: TargetScale
    boosters: Boosters
    networks: WaveEnsembles

    def predict(self, features: np.ndarray, alpha: float) -> list[Interval]:
        """[parts, n] for each fold, in the target's units. The folds share one forest."""
        boosted = self.target_scale.invert(
            self.boosters.predict(for_trees(self.forest.scaler, features))
        )
        networks = self.networks.predict(features).map(self.target_scale.invert)
        by_forest = self.forest.predict(features, alpha)
        return [
            stack_parts(by_forest, by_trees, networks.map(itemgetter(np.s_[:, fold])))
            for fold, by_trees in enumerate(boosted)
        ]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class AutoModel:
    """What `fit_auto` returns."""

    dense: Dense
    parts: Parts
    blend: Blend

    def predict(self, features: np.ndarray, more: Sequence[Interval] = ()) -> Interval:
        """Ordered, uncalibrated intervals. `more` are those of any further parts of the blend."""
        dense = self.dense.apply(features)
        by_fold = self.parts.predict(dense, self.blend.alpha)
        return self.blend.predict(dense, [with_parts(parts, more) for parts in by_fold])

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Plain arrays for `numpy.savez`."""
        blend, boosters = self.blend._asdict(), self.parts.boosters
        error_forest = blend.pop("error_forest")
        sections = {
            "auto": {"format_version": FORMAT_VERSION},
            "dense": self.dense.to_arrays(),
            "forest": self.parts.forest.to_arrays(),
            "target_scale": self.parts.target_scale._asdict(),
            "boosted": {**boosters.trees.to_arrays(), "first_trees": boosters.first_trees},
            "inputs": self.parts.networks.inputs._asdict(),
            "networks": self.parts.networks.params,
            "blend": blend,
            "error_forest": error_forest.to_arrays(),
        }
        return {
            f"{section}.{name}": np.asarray(array)
            for section, arrays in sections.items()
            for name, array in arrays.items()
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "AutoModel":
        """The inverse of `to_arrays`."""

        def section(name: str) -> dict:
            keys = (key for key in arrays if key.startswith(f"{name}."))
            return {key.removeprefix(f"{name}."): arrays[key][()] for key in keys}

        if int(arrays["auto.format_version"]) > FORMAT_VERSION:
            raise UserError("This model was saved by a later release. Upgrade piven-jax.")
        parts = Parts(
            Forest.from_arrays(section("forest")),
            TargetScale(**section("target_scale")),
            Boosters(Trees.from_arrays(section("boosted")), arrays["boosted.first_trees"]),
            WaveEnsembles(ScaledColumns(**section("inputs")), section("networks")),
        )
        blend = Blend(**section("blend"), error_forest=Forest.from_arrays(section("error_forest")))
        return cls(Dense.from_arrays(section("dense")), parts, blend)
