"""`auto` as a learner: its own parts, any that the option "parts" names, and a blend."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from piven_jax.forecasts import Forecast
from piven_jax.learners.auto.budget import num_folds
from piven_jax.learners.auto.model import PART_NAMES, AutoModel, with_parts
from piven_jax.learners.contract import Arrays, Fitted, Job, Predictor, Spec, prefixed, under
from piven_jax.learners.one_by_one import OneByOne
from piven_jax.learners.registry import get_learner
from piven_jax.progress import progress_bar
from piven_jax.rows import Inputs


class Blended(NamedTuple):
    """The fitted recipe, with the user's parts under their names."""

    model: AutoModel
    parts: dict[str, Predictor]

    def predict(self, inputs: Inputs) -> Forecast:
        """The uncalibrated forecast."""
        alpha = self.model.blend.alpha
        more = [part.predict(inputs).interval(alpha) for part in self.parts.values()]
        return Forecast.from_interval(self.model.predict(inputs.features, more), alpha)

    def describe(self) -> str:
        """Each part's share of the point."""
        shares = zip(self.model.blend.point_weights, [*PART_NAMES, *self.parts], strict=True)
        return ", ".join(f"{w:.0%} {part}" for w, part in sorted(shares)[::-1] if w >= 0.005)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Arrays that need no pickle."""
        arrays = self.model.to_arrays()
        for name, part in self.parts.items():
            arrays |= prefixed(f"part.{name}", part.to_arrays())
        return arrays


def _part_specs(spec: Spec) -> list[Spec]:
    names = spec.options.get("parts", ())
    names = names.split(",") if isinstance(names, str) else names
    return [dataclasses.replace(spec, method=n, quality="default", options={}) for n in names]


class Auto(OneByOne):
    """The one recipe for any table."""

    has_qualities = True
    learns_text = True

    def defaults(self) -> dict[str, Any]:
        return {"num_members": None, "epochs": None, "parts": ()}

    def num_folds(self, spec: Spec, num_rows: int) -> int:
        return num_folds(num_rows, spec.quality)

    def fit_one(self, job: Job, progress: bool) -> Fitted:
        from piven_jax.learners.auto.recipe import fit_parts

        rows, spec, settings = job.rows, job.spec, self.settings(job.spec)
        more = {
            part.method: get_learner(part.method).fit([job._replace(spec=part, cross=True)])[0]
            for part in _part_specs(spec)
        }
        with progress_bar(1.001, "Fitting", progress) as bar:
            own = fit_parts(
                rows.inputs.features,
                rows.targets,
                categorical=rows.inputs.categorical,
                folds=None if rows.independent else rows.folds,
                **{name: getattr(spec, name) for name in ("alpha", "quality", "seed")},
                **{name: settings[name] for name in ("num_members", "epochs")},
                advance=bar.update,
            )
            theirs = [part.held_out.interval(spec.alpha) for part in more.values() if part.held_out]
            blend, held_out = own.fit_blend(with_parts(own.out_of_fold, theirs))
        parts = {name: part.predictor for name, part in more.items()}
        predictor = Blended(AutoModel(own.dense, own.parts, blend), parts)
        return Fitted(predictor, Forecast.from_interval(held_out, spec.alpha))

    def load(self, spec: Spec, arrays: Arrays) -> Predictor:
        parts = {
            part.method: get_learner(part.method).load(part, under(f"part.{part.method}", arrays))
            for part in _part_specs(spec)
        }
        return Blended(AutoModel.from_arrays(arrays), parts)


def make(name: str) -> Auto:
    """For the registry."""
    return Auto()
