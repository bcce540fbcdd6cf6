"""A neural method on images: an ensemble of convolutional networks for each split or fold."""

import contextlib
import dataclasses
import math
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from piven_jax.core.arrays import Arrays, from_arrays, to_arrays, under
from piven_jax.core.errors import UserError, check_at_least
from piven_jax.core.forecasts import Forecast, average, levels_for, out_of_fold
from piven_jax.core.imports import import_object
from piven_jax.core.intervals import Interval
from piven_jax.core.progress import progress_bar
from piven_jax.core.rows import Inputs, Rows
from piven_jax.core.runtime import check_not_forked
from piven_jax.core.scaling import Scaler, fit_scaler
from piven_jax.data.images.pipeline import Source
from piven_jax.evaluation.divergence import climbing_loss, worse_than_no_model
from piven_jax.learners.contract import Fitted, Job, Learner, Options, Spec, fold_rows
from piven_jax.learners.image_columns import Columns, Novelty, fit_columns, fit_novelty
from piven_jax.learners.image_inputs import make_sources, view_source
from piven_jax.learners.image_recipe import UNITS_FOR_SPLIT, usual_epochs
from piven_jax.learners.image_widths import Widths, cross_fit_widths
from piven_jax.neural import distributed, sharding
from piven_jax.neural.contract import Method
from piven_jax.neural.networks.image_network import Architecture, ImageNetwork, nest
from piven_jax.neural.training import streaming
from piven_jax.neural.training.augmentation import Augmentation
from piven_jax.neural.training.checkpoints import Checkpoints
from piven_jax.neural.training.image_programs import Blueprint, Programs
from piven_jax.neural.training.programs import bounded_jit, bucket
from piven_jax.neural.training.resuming import Resume
from piven_jax.neural.training.schedules import Schedule
from piven_jax.neural.training.streaming import HISTORY, Course, Examples

MOST_SIDE = 2048
MOST_VIEWS = 1000
_MOST_FOLDS = 100
_JUDGED_ROWS = 256

# A name such as "split_0" -> a context that gives a function of an epoch and its figures.
Logs = Callable[[str], contextlib.AbstractContextManager[Callable[[int, Options], object]]]


class Setup(NamedTuple):
    """A spec's settings, checked, in the forms that the trainer takes.

    Attributes:
      views: with a frozen backbone, its features are stored for this many augmented copies of
        each image, the first unchanged. 0 augments afresh, and runs the backbone, at every step.
        None is 0 with fine-tuning, and otherwise as many as there is room for.
      predicted_views: a forecast is the mean over so many views.
    """

    blueprint: Blueprint
    course: Course
    views: int | None
    aggregation: str
    predicted_views: int = 1


class ImageEnsemble(NamedTuple):
    """The members that did not diverge, stacked and on the devices, and their targets' scaler."""

    members: dict[str, Any]
    scaler: Scaler


class Beside(NamedTuple):
    """What a fit learns beside its networks. A stored model may have none of it."""

    columns: Columns | None = None
    widths: Widths | None = None
    novelty: Novelty | None = None


class ImageEnsembles(NamedTuple):
    """One ensemble, or the mean of an ensemble for each fold left out.

    Attributes:
      stored: the training collection's checksums and features, while they are at hand.
      best_epochs: of each member, just after training.
    """

    setup: Setup
    programs: Programs
    ensembles: list[ImageEnsemble]
    beside: Beside
    stored: tuple[np.ndarray, Source] | None = None
    best_epochs: Sequence[int] = ()

    def predict(self, inputs: Inputs) -> Forecast:
        """The uncalibrated forecast."""
        check_not_forked()
        with sharding.without_callers_mesh():
            by_view = [self._in_view(inputs, view) for view in range(self.setup.predicted_views)]
        each = list(map(average, zip(*by_view, strict=True)))
        _, widths, novelty = self.beside
        forecast = average(list(map(widths.apply, each)) if widths else each)
        return novelty.widen(forecast, inputs) if novelty else forecast

    def _in_view(self, inputs: Inputs, view: int) -> list[Forecast]:
        """Each ensemble's forecast."""
        images, stored = inputs.images, None
        if self.stored is not None and self.stored[0] is images.checksums:
            stored = self.stored[1]
        examples = Examples(
            view_source(self.programs, images, stored, view),
            np.arange(len(inputs)),
            np.zeros(len(inputs), np.float32),
            columns=self.beside.columns.apply(inputs) if self.beside.columns else None,
        )
        members = [ensemble.members for ensemble in self.ensembles]
        batch = self.setup.course.batch_for(len(images.checksums))
        outputs, _ = streaming.evaluate(self.programs, members, examples, batch)
        scalers = (ensemble.scaler for ensemble in self.ensembles)
        return [self._forecast(*pair) for pair in zip(outputs, scalers, strict=True)]

    def _forecast(self, outputs: Arrays, scaler: Scaler) -> Forecast:
        method, settings = self.setup.blueprint.method, self.setup.blueprint.settings
        count, name = len(next(iter(outputs.values())).T), self.setup.aggregation
        # Padded, so that sets of nearby sizes share a program.
        outputs = jax.tree.map(lambda a: a[:, np.arange(bucket(count, 1)) % count], outputs)
        interval = bounded_jit(method.aggregations[name])(outputs, _arrays(settings))
        interval = interval.map(lambda values: scaler.invert(values)[:count])
        if method.quantiles is None or name != method.aggregation_name(None):
            return Forecast.from_interval(interval, settings["alpha"])
        levels = levels_for(settings["alpha"])
        values = bounded_jit(method.quantiles)(outputs, _arrays(settings), np.float32(levels))
        return Forecast.from_quantiles(levels, scaler.invert(values).T[:count], interval.point)

    def describe(self) -> str:
        """How many networks there are, and on what."""
        design = self.setup.blueprint.network.architecture
        kept = sum(len(jax.tree.leaves(ensemble.members)[0]) for ensemble in self.ensembles)
        lost = len(self.ensembles) * self.setup.course.num_members - kept
        is_frozen = design.frozen and not design.fine_tune
        words = f"{kept} network{'s' * (kept > 1)} on {'frozen ' * is_frozen}{design.backbone}"
        words += f" with {design.fine_tune} of its blocks fine-tuned" * bool(design.fine_tune)
        return words + f", without {lost} that diverged" * bool(lost)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Arrays that need no pickle. A frozen backbone is among them."""
        parts = {f"ensemble{fold}": own for fold, own in enumerate(self.ensembles)}
        others = {"backbone": self.programs.frozen, "num_ensembles": len(parts)}
        return to_arrays(parts | others | self.beside._asdict())


class ImageNetworks(Learner):
    """Ensembles of convolutional networks with one method's head and loss.

    Its defaults are the plainest. The recipes are in `image_recipe` and `configs/images.py`.
    Without `epochs` or `data.views`, they follow from the number of images.
    """

    def __init__(self, method: Method) -> None:
        if method.wrap is not None:
            raise UserError("That method changes the network, so it is for tables. Choose another.")
        self.method, self.has_bounds = method, method.has_bounds

    def defaults(self) -> dict[str, Any]:
        return {
            **{"num_members": 5, "epochs": None, "batch_size": 64, "learning_rate": 0.01},
            **{"weight_decay": 0.0, "clip_norm": None, "bound_bias": 3.0, "optimizer": None},
            "aggregation": self.method.aggregation_name(None),
            "loss": dict(self.method.settings),
            **{"refit_widths": False, "predicted_views": 1},
            "schedule": dataclasses.asdict(Schedule()) | {"epochs": None},
            "data": {"size": (128, 128), "views": None},
            "network": dataclasses.asdict(Architecture("densenet")) | {"fine_tune": None},
            "augmentation": dataclasses.asdict(Augmentation()),
        }

    def tuned(self, method: str, tuned: Options) -> dict[str, Any]:
        return {"loss": tuned.get(method, {})}

    def takes(self, name: str, value: Any) -> bool:
        return name != "aggregation" or value in self.method.aggregations

    def settings(self, spec: Spec) -> dict[str, Any]:
        setup = self.set_up(spec)
        loss = {name: setup.blueprint.settings[name] for name in self.method.settings}
        network = dataclasses.asdict(setup.blueprint.network.architecture)
        return super().settings(spec) | {"loss": loss, "network": network}

    def prefers_split(self, num_units: int) -> bool:
        return num_units >= UNITS_FOR_SPLIT

    def set_up(self, spec: Spec, job: Job | None = None, columns: Columns | None = None) -> Setup:
        """Refuses any setting that is out of range."""
        given = super().settings(spec)
        for name in ("weight_decay", "bound_bias", "clip_norm"):
            if not 0 <= (given[name] or 0) < math.inf:
                raise UserError(f"{name} must be a number of at least 0, not {given[name]}.")
        size, views = tuple(given["data"]["size"]), given["data"]["views"]
        if len(size) != 2 or not all(isinstance(n, int) and 0 < n <= MOST_SIDE for n in size):
            raise UserError(f"data.size must be HEIGHT,WIDTH, each from 1 to {MOST_SIDE}.")
        if not 0 <= (views or 0) <= MOST_VIEWS:
            raise UserError(f"data.views must be from 0 to {MOST_VIEWS}, not {views}.")
        biases = tuple(self.method.biases(given["bound_bias"]).items())
        design = Architecture(**given["network"])
        blueprint = Blueprint(
            ImageNetwork(design, biases, columns.dense.width if columns else 0),
            size,
            self.method,
            self.method.resolve(spec.alpha, given["loss"]),
            Augmentation(**given["augmentation"]),
            given["weight_decay"],
            given["clip_norm"],
            given["optimizer"] and import_object(given["optimizer"], "optimizer"),
        )
        if (epochs := given["epochs"]) is None:
            count = sum(map(len, fold_rows(job))) if job else 1
            epochs = usual_epochs(count, bool(design.fine_tune) or not design.frozen)
        check_at_least("epochs", epochs)
        schedule = dict(given["schedule"])
        if schedule["epochs"] is None:
            schedule["epochs"] = epochs
        sizes = given["num_members"], epochs, given["batch_size"]
        course = Course(*sizes, given["learning_rate"], Schedule(**schedule))
        check_at_least("predicted_views", predicted := given["predicted_views"])
        has_views = design.frozen and blueprint.augmentation.changes_images
        predicted = min(predicted, views or MOST_VIEWS) if has_views else 1
        aggregation = self.method.aggregation_name(given["aggregation"])
        return Setup(blueprint, course, views, aggregation, predicted)

    def fit(
        self,
        jobs: Sequence[Job],
        *,
        progress: bool = False,
        resume: Resume | None = None,
        logs: Logs = lambda name: contextlib.nullcontext(lambda epoch, figures: None),
    ) -> list[Fitted]:
        """The jobs are splits with one spec. Each has its checkpoints under its own name."""
        pretrained, fitted = self.set_up(jobs[0].spec).blueprint.load_pretrained(), []
        with tempfile.TemporaryDirectory() as scratch, sharding.without_callers_mesh():
            how = progress and distributed.is_writer(), resume or Resume(Path(scratch), 0), logs
            for job in jobs:
                columns = fit_columns(job.rows.inputs)
                setup = self.set_up(job.spec, job, columns)
                own = _fit_job(job, setup, Programs(setup.blueprint, pretrained), columns, *how)
                fitted.append(_finished(own, job))
        return fitted

    def is_beyond(self, job: Job, folder: Path) -> bool:
        """Whether the checkpoints in `folder` have had more epochs than the job asks for."""
        course = self.set_up(job.spec, job).course
        return any(
            max(Checkpoints(folder / name).steps(), default=0)
            > course.epochs * course.epoch_steps(len(rows))
            for name, _, rows in _trainings(job)
        )

    def load(self, spec: Spec, arrays: Arrays) -> ImageEnsembles:
        beside = from_arrays(Beside, arrays)
        setup = self.set_up(spec, columns=beside.columns)
        programs = Programs(setup.blueprint, nest(under("backbone", arrays)))
        ensembles = [
            ImageEnsemble(
                programs.replicate(nest(under(f"ensemble{fold}.members", arrays))),
                from_arrays(Scaler, under(f"ensemble{fold}.scaler", arrays)),
            )
            for fold in range(int(arrays["num_ensembles"]))
        ]
        return ImageEnsembles(setup, programs, ensembles, beside)


def _arrays(settings: Options) -> dict[str, Any]:
    return jax.tree.map(np.float32, dict(settings))


def _trainings(job: Job) -> Iterator[tuple[str, int, np.ndarray]]:
    """Each ensemble's name, the number that sets its randomness, and its rows."""
    for fold, rows in enumerate(fold_rows(job)):
        name = f"split_{job.split}" + f"/fold_{fold}" * job.cross
        yield name, job.split * _MOST_FOLDS + fold if job.cross else job.split, rows


def _divergence(fitted: Fitted, rows: Rows) -> str | None:
    """For a user's fit. A benchmark, which has validation images, is judged on its test images."""
    if reason := climbing_loss(fitted.history["loss"]):
        return reason
    # Without folds, some training rows: a network that diverged is wrong on those too.
    some = slice(None, None, 1 if fitted.held_out else -(-len(rows) // _JUDGED_ROWS))
    forecast = fitted.held_out or fitted.predictor.predict(rows.inputs.take(some))
    points = Interval(*[forecast.point] * 3)
    return worse_than_no_model(points, rows.targets[some], rows.targets, None)


def _finished(fitted: Fitted, job: Job) -> Fitted:
    """With what is learnt after the networks. Without held-out folds, their own widths stay."""
    predictor, held_out, rows = cast(ImageEnsembles, fitted.predictor), fitted.held_out, job.rows
    beside, first = predictor.beside, predictor._replace(ensembles=predictor.ensembles[:1])
    if job.validation is None and (reason := _divergence(fitted, rows)):
        warnings.warn(f"Training diverged: {reason}. Lower learning_rate.", stacklevel=2)
    if beside.columns:
        novelty = fit_novelty(rows.inputs, lambda inputs: first.predict(inputs).point)
        beside = beside._replace(novelty=novelty)
    if held_out is not None and job.spec.options.get("refit_widths"):
        widths, held_out = cross_fit_widths(held_out, rows.targets, rows.weights, rows.folds)
        beside = beside._replace(widths=widths)
    return fitted._replace(predictor=predictor._replace(beside=beside), held_out=held_out)


def _fit_job(
    job: Job,
    setup: Setup,
    programs: Programs,
    columns: Columns | None,
    progress: bool,
    resume: Resume,
    logs: Logs,
) -> Fitted:
    rows, images = job.rows, job.rows.inputs.images
    augmented, plain = make_sources(programs, job, setup.views)
    targets, numbers = np.zeros(len(images.checksums)), None
    if columns:
        numbers = np.zeros((len(targets), columns.dense.width), np.float32)
    for known in filter(None, (rows, job.validation)):
        targets[known.inputs.images.positions] = known.targets
        if columns and numbers is not None:
            numbers[known.inputs.images.positions] = columns.apply(known.inputs)

    def train(name: str, number: int, some: np.ndarray) -> tuple[streaming.Trained, Scaler]:
        scaler = fit_scaler(rows.targets, some)
        scaled = np.asarray(scaler.apply(targets), np.float32)
        validation = None
        if job.validation is not None:
            validation = Examples(
                plain, job.validation.inputs.images.positions, scaled, None, numbers
            )
        title = f"{job.spec.method}, {name.replace('_', ' ').replace('/', ', ')}"
        with progress_bar(setup.course.epochs, title, progress) as bar, logs(name) as log:

            def on_epoch(epoch: int, scores: np.ndarray) -> None:
                means = _named(scores[np.isfinite(scores).all(axis=1)].mean(axis=0), scaler, setup)
                log(epoch, means)
                which = "validation" if validation else "training"
                bar.set_description_str(f"{title}, {which} MAE {means['validation_mae']:.4g}")

            return streaming.train(
                programs,
                setup.course,
                Examples(
                    augmented, images.positions[some], scaled, rows.take(some).weights, numbers
                ),
                validation,
                resume._replace(folder=resume.folder / name),
                seed=job.spec.seed,
                split=number,
                on_step=lambda epochs_done: bar.update(epochs_done - bar.n),
                on_epoch=on_epoch,
            ), scaler

    trained = [train(*training) for training in _trainings(job)]
    predictor = ImageEnsembles(
        setup,
        programs,
        [ImageEnsemble(programs.replicate(own.sound_members()), scaler) for own, scaler in trained],
        Beside(columns),
        (images.checksums, plain) if augmented is plain else None,
        np.concatenate([own.best.epoch for own, _ in trained]).tolist(),
    )
    held_out = None
    if job.cross:
        each = [
            predictor._replace(ensembles=[own]).predict(rows.inputs.take(rows.folds == fold))
            for fold, own in enumerate(predictor.ensembles)
        ]
        held_out = out_of_fold(each, rows.folds)
    histories = [_named(own.history[:, own.sound].mean(axis=1), s, setup) for own, s in trained]
    history = {name: np.mean([each[name] for each in histories], axis=0) for name in histories[0]}
    diverged = np.flatnonzero(~np.concatenate([own.sound for own, _ in trained]))
    return Fitted(predictor, held_out, history, tuple(diverged.tolist()))


def _named(scores: np.ndarray, scaler: Scaler, setup: Setup) -> Mapping[str, np.ndarray]:
    """From [..., `HISTORY`], with errors and widths in the target's units."""
    kinds = {name: name.removeprefix("validation_") for name in HISTORY}
    return {
        name: scores[..., place] * (scaler.std if kind in ("mae", "mpiw") else 1)
        for place, (name, kind) in enumerate(kinds.items())
        if setup.blueprint.method.has_bounds or kind not in ("mpiw", "picp")
    }
