"""`piven images`: an ensemble of convolutional networks over the splits of an image dataset."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from piven_jax.data.images.pixels import list_problems
from piven_jax.data.images.prepared import ImageSet
from piven_jax.data.tables.options import ReadOptions
from piven_jax.errors import UserError, check_at_least
from piven_jax.experiments import image_inputs
from piven_jax.experiments.image_inputs import Split
from piven_jax.experiments.image_model import ImageModel, save_model
from piven_jax.experiments.image_settings import Setup, resolve_each, set_up
from piven_jax.experiments.scoring import score_split, summarise
from piven_jax.experiments.workdir import (
    check_fits,
    claim,
    read_results,
    write_history,
    write_predictions,
    write_results,
)
from piven_jax.intervals import Interval
from piven_jax.messages import say, tell
from piven_jax.neural import distributed
from piven_jax.neural.networks.pretrained import load_weights
from piven_jax.neural.training import streaming
from piven_jax.neural.training.checkpoints import Checkpoints
from piven_jax.neural.training.image_programs import Programs
from piven_jax.neural.training.scalars import scalar_log
from piven_jax.neural.training.streaming import HISTORY, Examples, Saving
from piven_jax.progress import progress_bar
from piven_jax.reports import image_plots, plots
from piven_jax.reports.paper import paper_image_row
from piven_jax.scaling import fit_scaler

# The first two extend a run. The files may move, since fingerprints stand for their contents.
_MAY_CHANGE = ("epochs", "num_splits", "data.labels", "data.folder", "network.weights")


class _Job(NamedTuple):
    """One method's run, with everything read and checked."""

    settings: Mapping[str, Any]
    setup: Setup
    images: ImageSet
    splits: list[Split]
    pretrained: dict[str, Any]
    saving: Saving


class _Outcome(NamedTuple):
    """One split's ensemble, its intervals in the target's units, and its history by epoch."""

    model: ImageModel
    test: Interval
    validation: Interval
    history: dict[str, np.ndarray]
    trained: streaming.Trained


def run(
    config: ConfigDict,
    workdir: Path | str,
    methods: Sequence[str] | None = None,
    *,
    checkpoint_steps: int = 0,
    checkpoint_minutes: float = 5.0,
    options: ReadOptions | None = None,
) -> list[dict[str, Any]]:
    """Trains what `workdir` does not hold yet, prints the scores, and returns each run's results.

    Args:
      config: from `configs.images`.
      workdir: with `methods`, each run has the folder workdir/DATASET/METHOD.
      methods: in place of `config.method`.
      checkpoint_steps: save every so many steps; 0 for never.
      checkpoint_minutes: and every so many minutes. A signal and a split's end always save.
      options: how to read the label table of a user's own images.
    """
    check_at_least("checkpoint_steps", checkpoint_steps, 0)
    check_at_least("checkpoint_minutes", checkpoint_minutes, 0)
    runs = {}
    for settings in resolve_each(config, methods or [config.method]):
        nested = Path(workdir, config.dataset, settings["method"].replace(":", "."))
        runs[nested if methods else Path(workdir)] = settings, set_up(settings)
    for folder, (settings, _) in runs.items():  # Now, as preparing a dataset can take an hour.
        check_fits(folder, {"experiment": "images", **settings}, _MAY_CHANGE)

    _, setup = next(iter(runs.values()))
    design = setup.plan.network.architecture
    design.map_shape(setup.data.size)
    pretrained = load_weights(design.make_backbone(), design.weights) if design.weights else {}
    notes: list[str] = []
    images = image_inputs.open_dataset(
        config.dataset, setup.data, options or ReadOptions(), notes.append
    )
    splits = image_inputs.make_splits(images, setup.data, config.num_splits)
    if np.ptp(images.targets) == 0:
        raise UserError(
            f"Every image's target is {images.targets[0]:g}, so there is nothing to learn. "
            "Check the labels and --config.data.target_column."
        )
    if distributed.is_writer():
        left_out = f"Left out {len(images.skipped):,}: {list_problems(images.skipped)}."
        tell(notes, [left_out] if images.skipped else [])
    fingerprint = {
        "of_images_and_labels": images.digest,
        "of_weights": image_inputs.weights_checksum(pretrained),
    }
    every_result = []
    for folder, (settings, setup) in runs.items():
        saving = Saving(folder / "checkpoints", checkpoint_steps, checkpoint_minutes)
        job = _Job(
            settings | {"fingerprint": fingerprint}, setup, images, splits, pretrained, saving
        )
        _check_not_shortened(job)
        with claim(folder, "images", job.settings, _MAY_CHANGE) as finished:
            results = read_results(folder) if finished else _run_one(folder, job)
        if distributed.is_writer():
            say(_describe(results, folder, finished))
        every_result.append(results)
    return every_result


def _check_not_shortened(job: _Job) -> None:
    course, root = job.setup.course, job.saving.folder
    refusal = f"{root.parent} has been trained beyond {{}}. Raise it, or name another --workdir."
    if Checkpoints(root / f"split_{len(job.splits)}").steps():
        raise UserError(refusal.replace("{}", f"num_splits={len(job.splits)}"))
    for number, split in enumerate(job.splits):
        done = max(Checkpoints(root / f"split_{number}").steps(), default=0)
        if done > course.epochs * course.epoch_steps(len(split.training)):
            raise UserError(refusal.replace("{}", f"epochs={course.epochs}"))


def _run_one(folder: Path, job: _Job) -> dict[str, Any]:
    started, settings, images = time.perf_counter(), job.settings, job.images
    programs = Programs(job.setup.plan, job.setup.data.size, job.pretrained)
    outcomes = [_run_split(folder, job, programs, number) for number in range(len(job.splits))]
    units = {"alpha": settings["alpha"], "target_std": float(images.targets.std())}
    has_bounds = job.setup.plan.method.has_bounds

    def scores(part: str) -> list[dict[str, float]]:
        truths = (images.targets[getattr(split, part)] for split in job.splits)
        return [
            score_split(getattr(outcome, part), truth, **units, has_bounds=has_bounds)
            for outcome, truth in zip(outcomes, truths, strict=True)
        ]

    tested = scores("test")
    results = {
        **{name: settings[name] for name in ("dataset", "method", "num_members", "aggregation")},
        **units,
        "unit": images.unit,
        "summary": summarise(tested),
        "validation": summarise(scores("validation")),
        "paper": paper_image_row(settings["dataset"], settings["method"], alpha=settings["alpha"]),
        "splits": [
            {
                "split": number,
                **tested[number],
                "images": {part: len(positions) for part, positions in split._asdict().items()},
                "best_epochs": outcomes[number].trained.best.epoch,
            }
            for number, split in enumerate(job.splits)
        ],
        "diverged": [
            {"split": number, "member": int(member)}
            for number, outcome in enumerate(outcomes)
            for member in np.flatnonzero(~outcome.trained.sound)
        ],
        "skipped": images.skipped,
    }
    if not distributed.is_writer():
        return results
    results["plots"] = _write_files(folder, job, outcomes)
    return write_results(folder, "images", results | {"seconds": time.perf_counter() - started})


def _run_split(folder: Path, job: _Job, programs: Programs, number: int) -> _Outcome:
    """Trains the rest of a split, which may be nothing, and tests each member's best state."""
    (plan, course, data), images, split = job.setup, job.images, job.splits[number]
    checksum = job.settings["fingerprint"]["of_weights"]
    augmented, plain = image_inputs.make_sources(programs, images, data, split, checksum)
    scaler = fit_scaler(images.targets, split.training)
    targets = np.asarray(scaler.apply(images.targets), np.float32)
    validation = Examples(plain, split.validation, targets)
    units = {"mae": scaler.std, "mpiw": scaler.std / images.targets.std()}

    def named(scores: np.ndarray) -> dict[str, np.ndarray]:
        """From [..., `HISTORY`], in the units of `results.json`."""
        kinds = {name: name.removeprefix("validation_") for name in HISTORY}
        return {
            name: scores[..., place] * units.get(kind, 1)
            for place, (name, kind) in enumerate(kinds.items())
            if plan.method.has_bounds or kind not in ("mpiw", "picp")
        }

    title = f"{job.settings['method']}, split {number + 1} of {len(job.splits)}"
    with (
        progress_bar(course.epochs, title, distributed.is_writer()) as bar,
        _scalars(folder / "tensorboard" / f"split_{number}") as log,
    ):

        def on_epoch(epoch: int, scores: np.ndarray) -> None:
            means = named(scores[np.isfinite(scores).all(axis=1)].mean(axis=0))
            log(epoch, means)
            bar.set_description_str(f"{title}, validation MAE {means['validation_mae']:.4g}")

        trained = streaming.train(
            programs,
            course,
            Examples(augmented, split.training, targets),
            validation,
            job.saving._replace(folder=job.saving.folder / f"split_{number}"),
            seed=job.settings["seed"],
            split=number,
            on_step=lambda epochs_done: bar.update(epochs_done - bar.n),
            on_epoch=on_epoch,
        )
    members = jax.tree.map(lambda array: array[trained.sound], trained.best.variables)
    model = ImageModel(members, job.pretrained if plan.network.architecture.frozen else {}, scaler)
    how = job.settings["aggregation"], course.batch_for(len(split.training))
    return _Outcome(
        model,
        model.predict(programs, Examples(plain, split.test, targets), *how),
        model.predict(programs, validation, *how),
        named(trained.history[:, trained.sound].mean(axis=1)),
        trained,
    )


@contextlib.contextmanager
def _scalars(folder: Path) -> Iterator[Callable[[int, Mapping[str, Any]], None]]:
    if distributed.is_writer():
        with scalar_log(folder) as log:
            yield log
    else:
        yield lambda epoch, scalars: None


def _write_files(folder: Path, job: _Job, outcomes: Sequence[_Outcome]) -> list[str]:
    """All but `results.json`. Returns the names of the plots."""
    images, tests = job.images, [split.test for split in job.splits]
    by_row = np.zeros(images.rows.max() + 1)
    for test in tests:  # An owners' test set has a label file, and so row numbers, of its own.
        by_row[images.rows[test]] = images.targets[test]
    intervals = [outcome.test for outcome in outcomes]
    write_predictions(folder, [images.rows[test] for test in tests], by_row, intervals)
    write_history(folder, [outcome.history for outcome in outcomes])
    save_model(folder, outcomes[0].model)

    tested = np.unique(np.concatenate(tests))
    shown = tested[image_plots.choose_examples(images.targets[tested])]
    image_plots.write_examples(folder, images.rows[shown], images.read(shown), images.unit)
    drawn = image_plots.draw_run(folder, job.settings["method"])
    plots.sorted_intervals(
        folder / "intervals.png",
        intervals[0],
        images.targets[tests[0]],
        title=f"{job.settings['method']} on {job.settings['dataset']}: first split",
        has_bounds=job.setup.plan.method.has_bounds,
    )
    return [*drawn, "intervals.png"]


def _describe(results: Mapping[str, Any], folder: Path, from_before: bool) -> str:
    summary, paper, count = results["summary"], results["paper"] or {}, len(results["splits"])
    unit = f" ({results['unit']})" if results["unit"] else ""
    tested = sum(split["images"]["test"] for split in results["splits"])
    level = 100 * (1 - results["alpha"])
    lines = [
        f"{results['method']} on {results['dataset']}, {level:g}% intervals, "
        f"{tested:,} test images: "
        + (f"mean ± standard error over {count} splits" if count > 1 else "one split")
    ]
    rows = [
        ("PICP", "picp", 1, paper),
        ("MPIW (std)", "mpiw", 1, paper),
        (f"mean width{unit}", "mpiw", results["target_std"], {}),
        (f"MAE{unit}", "mae", 1, paper),
    ]
    for label, name, scale, theirs in rows:
        if name in summary:
            figures = (summary[name]["mean"], summary[name]["stderr"])
            ours = " ± ".join(f"{scale * value:.3f}" for value in figures if value is not None)
            beside = f"paper {theirs[name][0]:.2f}" if name in theirs else ""
            lines.append(f"  {label:<22}{ours:<20}{beside}".rstrip())
    if results["diverged"]:
        named = "; ".join("split {split} member {member}".format(**d) for d in results["diverged"])
        lines.append(f"  Diverged and left out: {named}.")
    lines.append(f"  {'Already finished in' if from_before else 'Written to'} {folder}")
    return "\n".join(lines)
