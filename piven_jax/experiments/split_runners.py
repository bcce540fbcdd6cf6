"""The three kinds of model that `piven tabular` runs over splits, behind one signature."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from piven_jax.data.uci import Dataset
from piven_jax.errors import UserError, check_alpha, check_seed, unknown
from piven_jax.experiments.settings import RECIPE_FIELDS, Neural, given, resolve_neural
from piven_jax.intervals import Interval
from piven_jax.learners.auto.budget import QUALITIES
from piven_jax.learners.trees.forests import FORESTS, fit_forest
from piven_jax.neural.ensemble import Task, fit_ensembles
from piven_jax.neural.methods import METHODS
from piven_jax.neural.training.resuming import Resume
from piven_jax.progress import progress_bar

Splits = Sequence[tuple[np.ndarray, np.ndarray]]


class Outcome(NamedTuple):
    """One split's test intervals, and what is known about its training."""

    interval: Interval
    history: Mapping[str, np.ndarray] = {}
    diverged: tuple[int, ...] = ()


class Runner(NamedTuple):
    """A method with its settings resolved and checked.

    `run` takes the data, the splits and optionally a `Resume`, which only dense ensembles use.
    """

    settings: dict[str, Any]
    run: Callable[..., list[Outcome]]
    has_bounds: bool = True


def _run_neural(
    neural: Neural, seed: int, data: Dataset, splits: Splits, resume: Resume | None = None
) -> list[Outcome]:
    tasks = [Task(train, split, neural.settings) for split, (train, _) in enumerate(splits)]
    ensembles = fit_ensembles(
        *data,
        tasks,
        method=neural.method,
        recipe=neural.recipe,
        seed=seed,
        progress=True,
        resume=resume,
    )
    return [
        Outcome(fit.predict(data.features[test], neural.aggregation), fit.history, fit.diverged)
        for fit, (_, test) in zip(ensembles, splits, strict=True)
    ]


def _one_by_one(
    predict: Callable[..., Interval], data: Dataset, splits: Splits, resume: Resume | None = None
) -> list[Outcome]:
    outcomes = []
    with progress_bar(len(splits), "Fitting", True) as bar:
        for train, test in splits:
            arrays = data.features[train], data.targets[train], data.features[test]
            outcomes.append(Outcome(predict(*arrays)))
            bar.update()
    return outcomes


def _forest(features: Any, targets: Any, queries: Any, *, alpha: float, **fields: Any) -> Interval:
    return fit_forest(features, targets, **fields).predict(queries, alpha)


def _auto(*arrays: np.ndarray, **fields: Any) -> Interval:
    from piven_jax.learners.auto.recipe import calibrated_intervals

    return calibrated_intervals(*arrays, **fields)


def _refuse_unused(config: ConfigDict, method: str, used: Sequence[str]) -> None:
    names = [name for name in given(config) if name in (*RECIPE_FIELDS, "aggregation")]
    for name in names + [f"loss.{name}" for name in given(config.loss)]:
        if name not in used:
            raise UserError(f"The method {method} has no use for {name}. Leave that field out.")


def make_runner(config: ConfigDict, dataset: str, method: str, *, strict: bool) -> Runner:
    """Checks the config for this method. Unless `strict`, fields for other methods are let by."""
    check_alpha(config.alpha)
    check_seed(config.seed)
    common = {"alpha": config.alpha, "seed": config.seed}
    if method in METHODS or ":" in method:
        neural = resolve_neural(config, dataset, method, strict=strict)
        run = functools.partial(_run_neural, neural, config.seed)
        return Runner(neural.to_json(), run, neural.method.has_bounds)
    if method in FORESTS:
        used: tuple[str, ...] = ()
        settings = {"forest": config.forest.to_dict()}
        predict = functools.partial(_forest, kind=method, **settings["forest"], **common)
    elif method == "auto":
        if config.quality not in QUALITIES:
            raise unknown("quality", config.quality, QUALITIES)
        used = ("num_members", "epochs")
        settings = {name: config[name] for name in ("quality", *used)}
        predict = functools.partial(_auto, **settings, **common)
    else:
        raise unknown("method", method, [*METHODS, *FORESTS, "auto", "module:name"])
    if strict:
        _refuse_unused(config, method, used)
    unset = {"num_members": None, "epochs": None}
    return Runner(unset | settings, functools.partial(_one_by_one, predict))
