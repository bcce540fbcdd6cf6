"""The one runner: it takes trials, on tables or on images, from their plans to their folders."""

import contextlib
import functools
import shutil
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from piven_jax.core.errors import UserError, check_at_least, needs_extra, unknown
from piven_jax.core.messages import say, tell
from piven_jax.experiments import weights, workdir
from piven_jax.experiments.datasets import Benchmark, NamedData, SplitRows, num_splits
from piven_jax.experiments.outcomes import Outcome, tested
from piven_jax.experiments.own_code import with_code
from piven_jax.experiments.own_metrics import load_metrics
from piven_jax.experiments.results import describe, read_outcomes, record
from piven_jax.experiments.splits import fit_splits, prepare_split, with_validation
from piven_jax.learners import registry
from piven_jax.learners.conformal_baselines import Baseline
from piven_jax.learners.contract import Spec
from piven_jax.learners.networks import Networks
from piven_jax.model.fitting import Built, Plan
from piven_jax.neural import distributed
from piven_jax.neural.training.resuming import Resume

Results = dict[str, Any]
# Any other method is tested as its paper has it, without calibration.
_USUAL_CALIBRATION = {"auto": "cross"}


class Trial(NamedTuple):
    """One method on one dataset: its folder, its `config.json`, and what to fit.

    Attributes:
      train: in place of `plan`; from the data, the splits, the first of them to fit and a `Resume`
        to the outcomes.
    """

    folder: Path
    settings: dict[str, Any]
    plan: Plan
    train: Callable[..., list[Outcome]] | None = None


def keeping_weights(built: Built, data: Benchmark, split: SplitRows) -> Outcome:
    """The outcome on the test rows, with the model if a run keeps its kind."""
    model = built.model if weights.has_weights(built.model) else None
    return tested(built, data, split)._replace(model=model)


class Experiment(NamedTuple):
    """What sets one command's trials apart from another's.

    Attributes:
      more: from a trial's settings, folder and outcomes to more results. It may write more files.
      judge: from a split's model to its outcome.
      fit_options: from a trial to keywords of `fit_splits`.
      may_change: see `workdir.claim`. With "num_splits" among them a run keeps its checkpoints,
        and is extended from those. Otherwise it is extended from its finished splits' files.
    """

    name: str
    more: Callable[[dict[str, Any], Path, list[Outcome]], Results] = lambda *_: {"plots": []}
    judge: Callable[[Built, Benchmark, SplitRows], Outcome] = keeping_weights
    fit_options: Callable[[Trial], dict[str, Any]] = lambda trial: {}
    may_change: Collection[str] = ()

    @property
    def keeps_checkpoints(self) -> bool:
        """Whether they outlive the run."""
        return "num_splits" in self.may_change


def plan_for(fields: Mapping[str, Any], spec: Spec) -> Plan:
    """The spec with the config's calibration, or else the method's usual one."""
    usual = _USUAL_CALIBRATION.get(spec.method, "none")
    if fields["calibration"] == "auto":  # Splits of one run could choose differently.
        raise unknown("calibration", "auto", ("cross", "split", "none"))
    return Plan(spec, calibration=fields["calibration"] or usual)


def recorded(fields: Mapping[str, Any], plan: Plan) -> dict[str, Any]:
    """Each of the learner's settings, named as in a config. The usual calibration is None."""
    record: dict[str, Any] = dict.fromkeys(
        ("num_members", "epochs", "aggregation", "network", "optimizer", "value_loss", "patience")
    )
    learner = registry.get_learner(plan.spec.method)
    for name, value in learner.settings(plan.spec).items():
        section = "forest" if name in fields["forest"] else "options"
        (record if name in registry.OPTION_FIELDS else record.setdefault(section, {}))[name] = value
    if learner.has_qualities:
        record["quality"] = plan.spec.quality
    is_usual = plan.calibration == _USUAL_CALIBRATION.get(plan.spec.method, "none")
    load_metrics(fields["metrics"])
    return record | {
        "calibration": None if is_usual else plan.calibration,
        "metrics": fields["metrics"],
    }


def plan_trial(fields: Mapping[str, Any], data: NamedData, spec: Spec, folder: Path) -> Trial:
    """A checked trial on a table, in `folder`."""
    plan = plan_for(fields, spec)
    settings = data.settings | {name: getattr(spec, name) for name in ("method", "alpha", "seed")}
    settings = {"num_splits": num_splits(fields, data.name), **settings, "drop": fields["drop"]}
    settings |= recorded(fields, plan)
    if not 0 < fields["validation_share"] < 1:
        raise UserError("validation_share must lie between 0 and 1, such as 0.2.")
    # Any other method has nothing to stop, and keeps all of its training rows.
    stops = bool((fields["early_stopping"] or settings["patience"]) and trains_networks(settings))
    settings["early_stopping"] = stops
    settings["validation_share"] = fields["validation_share"] if stops else None
    return Trial(folder, with_code(settings), plan)


def trains_networks(settings: Mapping[str, Any]) -> bool:
    """Whether a run's method, or the base that it calibrates, is an ensemble of dense networks."""
    learner = registry.get_learner(settings["method"])
    if isinstance(learner, Baseline):
        learner = registry.get_learner(settings["options"]["base"])
    return isinstance(learner, Networks)


def folder_name(name: str) -> str:
    """A colon, as in module:name, is not allowed in a Windows path."""
    return name.replace(":", ".").replace("/", ".")


def folder_of(root: Path | str, dataset: str, spec: Spec, nested: bool, by_seed: bool) -> Path:
    """`root` itself or root/DATASET/METHOD, and below that a folder for the seed if asked."""
    place = Path(root, *map(folder_name, (dataset, spec.method) if nested else ()))
    return place / f"seed={spec.seed}" if by_seed else place


def load(named: NamedData, drop: Sequence[str]) -> Benchmark:
    """Reads a table. Of a user's own, it tells what `piven fit` would."""
    data = named.load().without(drop)
    if data.target and distributed.is_writer():
        from piven_jax.model.judging.diagnostics import review

        tell(*review(prepare_split(data, data.split(0), Plan(calibration="none"), 0)))
    return data


@contextlib.contextmanager
def tensorboard(folder: Path, name: str) -> Iterator[Callable[[int, Mapping[str, Any]], None]]:
    """Yields a function that logs an epoch's figures in a run's folder, under this name."""
    with needs_extra("images"):
        from piven_jax.neural.training.scalars import scalar_log

    with scalar_log(folder / "tensorboard" / name) as log:
        yield log


def _splits_done(trial: Trial) -> int:
    finished = (trial.folder / "results.json").exists()
    return len(workdir.read_results(trial.folder).get("splits", ())) if finished else 0


def _claimed(experiment: Experiment, trial: Trial) -> dict[str, Any]:
    """A finished run of fewer splits stays as it is until those that extend it are ready."""
    settings = {"experiment": experiment.name, **trial.settings}
    if not experiment.keeps_checkpoints and 0 < _splits_done(trial) < settings["num_splits"]:
        _check_can_be_extended(trial.folder)
        settings["num_splits"] = workdir.read_config(trial.folder).get("num_splits")
    return settings


def _check_can_be_extended(folder: Path) -> None:
    if why := workdir.read_config(folder).get("cannot_be_extended"):
        raise UserError(
            f"The run in {folder} still opens and reports, but cannot be extended: {why}. "
            "Name another --workdir, to run all of it again."
        )


def check_comparable(waiting: Iterable[Trial], folders: Iterable[Path]) -> None:
    """Refuses to set new calibrated trials beside finished ones that today's would differ from."""
    if any(trial.plan.calibration != "none" for trial in waiting):
        for folder in folders:
            if (folder / "results.json").exists():
                _check_can_be_extended(folder)


def is_finished(experiment: Experiment, trial: Trial) -> bool:
    """Whether its folder holds the whole trial. It refuses a folder of other work."""
    fits = workdir.check_fits(trial.folder, _claimed(experiment, trial), experiment.may_change)
    return fits and _splits_done(trial) >= trial.settings["num_splits"]


def run_each(
    experiment: Experiment,
    trials: Sequence[tuple[Callable[[], Benchmark], Trial]],
    *,
    checkpoint_minutes: float,
    checkpoint_steps: int = 0,
    show_scores: bool = True,
) -> list[Results]:
    """Runs the trials in turn, each with the function that loads its data, and prints the scores.

    Every folder is checked before anything runs.
    """
    check_at_least("checkpoint_minutes", checkpoint_minutes, 0)
    check_at_least("checkpoint_steps", checkpoint_steps, 0)
    finished, results = [is_finished(experiment, trial) for _, trial in trials], []
    if not experiment.keeps_checkpoints:  # Or else every split is scored afresh.
        waiting = [trial for (_, trial), done in zip(trials, finished, strict=True) if not done]
        check_comparable(waiting, [trial.folder for _, trial in trials])
    loaded = functools.lru_cache(1)(lambda load: load())
    for (load, trial), done in zip(trials, finished, strict=True):
        resume = Resume(trial.folder / "checkpoints", checkpoint_minutes)
        resume = resume._replace(every_steps=checkpoint_steps)
        results += run_trials(experiment, functools.partial(loaded, load), [trial], resume)
        if distributed.is_writer():
            texts = () if show_scores else [f"Trained {trial.plan.spec.method}."]
            say(describe(results[-1], trial.folder, done, texts))
    return results


def run_trials(
    experiment: Experiment,
    data: Callable[[], Benchmark],
    trials: Sequence[Trial],
    resume: Resume | None = None,
) -> list[Results]:
    """Runs together what is left of trials of one learner, and returns each one's results.

    Args:
      data: called only if there is work.
    """
    with contextlib.ExitStack() as held:
        waiting: dict[int, list[Trial]] = {}
        for trial in trials:
            settings, may_change = _claimed(experiment, trial), experiment.may_change
            held.enter_context(workdir.claim(trial.folder, experiment.name, settings, may_change))
            done = distributed.from_writer(_splits_done(trial))
            if done < trial.settings["num_splits"]:
                waiting.setdefault(done, []).append(trial)
        fresh: dict[Path, Results] = {}
        for done, own in waiting.items():
            fresh |= _extend(experiment, data, own, done, resume)
        if resume and distributed.is_writer() and not experiment.keeps_checkpoints:
            shutil.rmtree(resume.folder, ignore_errors=True)
        return [fresh.get(trial.folder) or workdir.read_results(trial.folder) for trial in trials]


def _extend(
    experiment: Experiment,
    load: Callable[[], Benchmark],
    trials: Sequence[Trial],
    done: int,
    resume: Resume | None,
) -> dict[Path, Results]:
    """Trains the splits after the first `done`, and writes each trial's folder."""
    started, data, fresh = time.perf_counter(), load(), {}
    before = [workdir.read_results(trial.folder) if done else {} for trial in trials]
    earlier = [
        read_outcomes(trial.folder, old) if old else []
        for trial, old in zip(trials, before, strict=True)
    ]
    try:
        trained = _train(experiment, data, trials, done, resume)
    except UserError as error:
        error.args = ("{method} on {dataset}: ".format(**trials[0].settings) + str(error),)
        raise
    seconds = (time.perf_counter() - started) / len(trials)
    for trial, old, first, rest in zip(trials, before, earlier, trained, strict=True):
        folder, outcomes = trial.folder if distributed.is_writer() else None, first + rest
        results = record(folder, trial.settings, outcomes, data.target_std)
        results["seconds"] = seconds + old.get("seconds", 0)
        if folder:
            _write_training(trial, outcomes)
            results |= experiment.more(trial.settings, folder, outcomes)
            workdir.write_config(folder, {"experiment": experiment.name} | trial.settings)
            results = workdir.write_results(folder, experiment.name, results)
        fresh[trial.folder] = results
    return fresh


def _train(
    experiment: Experiment,
    data: Benchmark,
    trials: Sequence[Trial],
    first: int,
    resume: Resume | None,
) -> list[list[Outcome]]:
    settings = trials[0].settings
    splits = [data.split(number) for number in range(settings["num_splits"])]
    if trials[0].train:
        return [trials[0].train(data, splits, first, resume)]
    how = {"first": first, "resume": resume} | experiment.fit_options(trials[0])
    if settings.get("early_stopping"):
        share, how["stop_early"] = settings["validation_share"], True
        splits = [with_validation(split, number, share) for number, split in enumerate(splits)]

    def judge(built: Built, number: int) -> Outcome:
        outcome = experiment.judge(built, data, splits[number])
        # Only a user's metric needs these, and a sweep holds thousands of outcomes.
        return outcome if settings["metrics"] else outcome._replace(forecast=None, inputs=None)

    return fit_splits(data, [trial.plan for trial in trials], splits, judge, **how)  # type: ignore[arg-type]


def _write_training(trial: Trial, outcomes: Sequence[Outcome]) -> None:
    for number, outcome in enumerate(outcomes):
        if outcome.model is not None and weights.has_weights(outcome.model):
            weights.write_weights(trial.folder, number, outcome.model)
