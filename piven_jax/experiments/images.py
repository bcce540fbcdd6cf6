"""`piven images`: an ensemble of convolutional networks over the splits of an image dataset."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd
from ml_collections import ConfigDict

from piven_jax.data.images.files import ImageFiles, Images
from piven_jax.data.images.listings import DataSettings, find_listing
from piven_jax.data.images.pixels import list_problems
from piven_jax.data.images.prepared import ImageSet, prepare
from piven_jax.data.images.splits import Split, make_splits
from piven_jax.data.tables.options import ReadOptions
from piven_jax.data.tables.schema import Encoded
from piven_jax.data.tables.table import Table, as_table
from piven_jax.errors import UserError, check_at_least
from piven_jax.experiments.results import Outcome, assemble, describe, write_outcomes
from piven_jax.experiments.workdir import check_fits, claim, read_results, write_results
from piven_jax.intervals import Interval
from piven_jax.learners.contract import Spec, merged
from piven_jax.learners.images import ImageEnsembles, ImageNetworks
from piven_jax.learners.registry import get_learner, resolve_config
from piven_jax.messages import say, tell
from piven_jax.model import fitting, image_workdirs, saving
from piven_jax.model.fitting import Built, Plan, Prepared
from piven_jax.model.model import Model
from piven_jax.neural import distributed
from piven_jax.neural.training.checkpoints import Checkpoints
from piven_jax.neural.training.image_programs import weights_checksum
from piven_jax.neural.training.resuming import Resume
from piven_jax.neural.training.scalars import scalar_log
from piven_jax.reports import image_plots, plots
from piven_jax.reports.paper import paper_image_row
from piven_jax.rows import Rows

# The first two extend a run. The files may move, since fingerprints stand for their contents.
_MAY_CHANGE = ("epochs", "num_splits", "data.labels", "data.folder", "network.weights")


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _PreparedFiles(ImageFiles):
    """Its column holds positions in a prepared dataset. It is stored as a plain `ImageFiles`."""

    images: ImageSet

    def encode(self, data: Any) -> Encoded:
        positions = data.frame[self.column].to_numpy()
        return Images(self.images.read, self.images.checksums, positions).encoded()


class ImageBenchmark(NamedTuple):
    """A dataset and its splits."""

    images: ImageSet
    data: DataSettings
    splits: list[Split]

    @classmethod
    def open(cls, config: ConfigDict, options: ReadOptions | None = None) -> "ImageBenchmark":
        """Reads and checks every image, unless the cache has them."""
        data, notes = DataSettings(**config.data), list[str]()
        images = prepare(
            find_listing(config.dataset, data, options or ReadOptions(), notes.append), data
        )
        splits = make_splits(images, data, config.num_splits)
        if np.ptp(images.targets) == 0:
            raise UserError(
                f"Every image's target is {images.targets[0]:g}, so there is nothing to learn. "
                "Check the labels and --config.data.target_column."
            )
        if distributed.is_writer():
            left_out = f"Left out {len(images.skipped):,}: {list_problems(images.skipped)}."
            tell(notes, [left_out] if images.skipped else [])
        return cls(images, data, splits)

    def table(self, positions: np.ndarray) -> Table:
        """These images, as the models of `prepare` take them."""
        subject, units = self.data.subject_column or "subject", self.images.units()[positions]
        return as_table(pd.DataFrame({self.data.file_column: positions, subject: units}))

    def prepare(self, plan: Plan) -> list[Prepared]:
        """Each split's training images, of which calibration may take some, and its validation."""
        files = _PreparedFiles(self.data.file_column, tuple(self.data.size), images=self.images)
        roles = image_workdirs.roles_of(dataclasses.asdict(self.data))
        roles = dataclasses.replace(roles, subject=roles.subject or "subject")
        plan, targets, prepared = dataclasses.replace(plan, roles=roles), self.images.targets, []
        for number, (training, validation, _) in enumerate(self.splits):
            how: dict[str, Any] = {"fit_encoder": lambda table, plan: files, "split": number}
            own = fitting.prepare(self.table(training), targets[training], plan, **how)
            inputs = files.encode(self.table(validation)).inputs
            rows = Rows(inputs, targets[validation], None, np.zeros_like(validation), False)
            prepared.append(own._replace(validation=rows))
        return prepared

    def interval(self, model: Model, positions: np.ndarray, *, raw: bool = False) -> Interval:
        """A split's model's intervals. Without calibration they are just as the networks gave."""
        forecast = model.uncalibrated(table := self.table(positions))
        if raw or model.calibrated_by == "none":
            return forecast.interval(model.alpha)
        return model.bounds(model.calibrated(table, forecast), model.alpha)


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
    check_at_least("num_splits", config.num_splits)
    runs = {}
    for spec in resolve_config(config.to_dict(), methods):
        nested = Path(workdir, config.dataset, spec.method.replace(":", "."))
        own = {**_learner(spec).settings(spec), "method": spec.method}
        settings = merged({k: v for k, v in config.to_dict().items() if k != "tuned"}, own)
        settings["loss"], folder = own["loss"], nested if methods else Path(workdir)
        # Now, as preparing a dataset can take an hour.
        check_fits(folder, {"experiment": "images", **settings}, _MAY_CHANGE)
        runs[folder] = Plan(spec, calibration=config.calibration), settings

    checksum = weights_checksum(_learner(spec).set_up(spec).blueprint.load_pretrained())
    benchmark = ImageBenchmark.open(config, options)
    fingerprint = {"of_images_and_labels": benchmark.images.digest, "of_weights": checksum}
    every_result = []
    for folder, (plan, settings) in runs.items():
        resume = Resume(folder / "checkpoints", checkpoint_minutes, every_steps=checkpoint_steps)
        prepared = benchmark.prepare(plan)
        _check_not_shortened(prepared, resume.folder, config.epochs)
        with claim(folder, "images", settings | {"fingerprint": fingerprint}, _MAY_CHANGE) as done:
            results = (
                read_results(folder) if done else _run_one(benchmark, prepared, settings, resume)
            )
        if distributed.is_writer():
            say(describe(results, folder, done))
        every_result.append(results)
    return every_result


def _learner(spec: Spec) -> ImageNetworks:
    return cast(ImageNetworks, get_learner(spec.method, spec.inputs))


def _check_not_shortened(prepared: Sequence[Prepared], root: Path, epochs: int) -> None:
    after, past = root / f"split_{len(prepared)}", None
    if Checkpoints(after).steps() or Checkpoints(after / "fold_0").steps():
        past = f"num_splits={len(prepared)}"
    elif any(_learner(own.plan.spec).is_beyond(own.job(), root) for own in prepared):
        past = f"epochs={epochs}"
    if past:
        raise UserError(
            f"{root.parent} has been trained beyond {past}. Raise it, or name another --workdir."
        )


def _run_one(
    benchmark: ImageBenchmark,
    prepared: Sequence[Prepared],
    settings: Mapping[str, Any],
    resume: Resume,
) -> dict[str, Any]:
    """Trains the rest of each split, which may be nothing, and tests each member's best state."""
    started, folder, (images, _, splits) = time.perf_counter(), resume.folder.parent, benchmark
    target_std = float(images.targets.std())

    def rescaled(figures: Mapping[str, Any]) -> dict[str, Any]:
        return {k: v / target_std if "mpiw" in k else v for k, v in figures.items()}

    @contextlib.contextmanager
    def logs(name: str) -> Iterator[Callable[[int, Mapping[str, Any]], None]]:
        with scalar_log(folder / "tensorboard" / name) as log:
            yield lambda epoch, figures: log(epoch, rescaled(figures))

    how = {"logs": logs} if distributed.is_writer() else {}
    built = fitting.fit_all(prepared, progress=True, resume=resume, **how)
    has_bounds = _learner(prepared[0].plan.spec).has_bounds or settings["calibration"] != "none"

    def outcome(own: Built, split: Split, part: str) -> Outcome:
        at, history = getattr(split, part), rescaled(own.fitted.history)
        extras = {
            "images": {name: len(positions) for name, positions in split._asdict().items()},
            "best_epochs": cast(ImageEnsembles, own.model.predictor).best_epochs,
        }
        tested = images.rows[at], images.targets[at], benchmark.interval(own.model, at)
        return Outcome(*tested, has_bounds, history, own.fitted.diverged, extras)

    tested, validated = (
        [outcome(*pair, part) for pair in zip(built, splits, strict=True)]
        for part in ("test", "validation")
    )
    results = assemble(settings, tested, target_std) | {
        "unit": images.unit,
        "validation": assemble(settings, validated, target_std)["summary"],
        "paper": paper_image_row(settings["dataset"], settings["method"], alpha=settings["alpha"]),
        "skipped": images.skipped,
    }
    if not distributed.is_writer():
        return results
    results["plots"] = _write_files(folder, benchmark, built[0], tested, results)
    return write_results(folder, "images", results | {"seconds": time.perf_counter() - started})


def _write_files(
    folder: Path,
    benchmark: ImageBenchmark,
    first: Built,
    outcomes: Sequence[Outcome],
    results: Mapping[str, Any],
) -> list[str]:
    """All but `results.json`. Returns the names of the plots."""
    images, tests = benchmark.images, [split.test for split in benchmark.splits]
    write_outcomes(folder, outcomes)
    saving.save_model(first.model, folder / image_workdirs.MODEL_FOLDER, overwrite=True)
    (folder / image_workdirs.OLD_FILE).unlink(missing_ok=True)

    tested = np.unique(np.concatenate(tests))
    shown = tested[image_plots.choose_examples(images.targets[tested])]
    image_plots.write_examples(folder, images.rows[shown], images.read(shown), images.unit)
    drawn = image_plots.draw_run(folder, results["method"])
    plots.sorted_intervals(
        folder / "intervals.png",
        outcomes[0].interval,
        outcomes[0].targets,
        title=f"{results['method']} on {results['dataset']}: first split",
        has_bounds=outcomes[0].has_bounds,
    )
    return [*drawn, "intervals.png"]
