"""The streaming trainer: an ensemble on batches read from disk, resumable at any step."""

import dataclasses
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from piven_jax.core.errors import UserError, check_at_least
from piven_jax.data.images import pipeline
from piven_jax.data.images.pipeline import Source
from piven_jax.neural import distributed, sharding
from piven_jax.neural.training.checkpoints import Checkpoints
from piven_jax.neural.training.image_programs import SCORES, EnsembleState, Programs, variables_of
from piven_jax.neural.training.interruptions import InterruptedRunError, SavePolicy
from piven_jax.neural.training.resuming import Resume
from piven_jax.neural.training.schedules import Rates, Schedule
from piven_jax.neural.training.step import member_key

MOST_MEMBERS = 64  # on a CPU each is compiled on its own
_QUEUED = 32  # steps that an accelerator runs before the host looks for a signal
HISTORY = (*SCORES, *(f"validation_{name}" for name in SCORES), "learning_rate")
_REMEDY = "Lower learning_rate, in a new workdir."


@dataclasses.dataclass(frozen=True)
class Course:
    """How long and how fast to train."""

    num_members: int
    epochs: int
    batch_size: int
    learning_rate: float
    schedule: Schedule

    def __post_init__(self) -> None:
        for name, least in {"num_members": 1, "epochs": 1, "batch_size": 2}.items():
            check_at_least(name, getattr(self, name), least)
        if not 0 < self.learning_rate < math.inf:
            raise UserError(f"learning_rate must be a positive number, not {self.learning_rate}.")
        if self.num_members > MOST_MEMBERS:
            raise UserError(f"num_members must be at most {MOST_MEMBERS} on images.")

    def batch_for(self, images: int) -> int:
        """The size of a batch, given so many training images."""
        return min(self.batch_size, images)

    def epoch_steps(self, images: int) -> int:
        """The steps of an epoch over so many training images."""
        return round(images / self.batch_for(images))


class Examples(NamedTuple):
    """The images at `positions` of a source. `targets` and `columns` are by position.

    In training, an image is drawn in proportion to its entry in `weights`, if there are any.
    """

    source: Source
    positions: np.ndarray
    targets: np.ndarray
    weights: np.ndarray | None = None
    columns: np.ndarray | None = None

    def columns_at(self, positions: np.ndarray) -> np.ndarray | None:
        """The numbers from the table's other columns, if the network takes any."""
        return None if self.columns is None else self.columns[positions]


class Best(NamedTuple):
    """By member: its variables at its lowest validation loss so far, that loss, and the epoch."""

    variables: Any
    loss: np.ndarray
    epoch: np.ndarray


class Progress(NamedTuple):
    """All that a checkpoint holds, but for the history. Its step is the place in the data."""

    state: EnsembleState
    rates: Rates
    best: Best


class Trained(NamedTuple):
    """The result of `train`.

    Attributes:
      history: [epochs, members, `HISTORY`]. Scores are in standard deviations of the target.
      sound: bool [members], false for one that diverged.
    """

    best: Best
    history: np.ndarray
    sound: np.ndarray

    def sound_members(self) -> dict[str, Any]:
        """The best variables of the members that did not diverge."""
        return jax.tree.map(lambda array: array[self.sound], self.best.variables)


def evaluate(
    programs: Programs, ensembles: Sequence[Any], examples: Examples, batch_size: int
) -> tuple[list[dict[str, np.ndarray]], list[np.ndarray]]:
    """For each ensemble's variables: the outputs, [members, n], and the members' mean `SCORES`."""
    layout, count = programs.layout(batch_size), len(examples.positions)
    read = pipeline.evaluation_batches(examples.source, examples.positions, layout)
    ensembles, parts, sizes = programs.replicate(ensembles), [], []
    with pipeline.prefetched(read, range(-(-count // batch_size))) as batches:
        for batch, positions in batches:
            padded, mask = np.resize(positions, layout.padded), np.arange(layout.padded)
            labels = examples.targets[padded], mask < len(positions), examples.columns_at(padded)
            labels = programs.replicate(labels)
            # A frozen backbone runs once for all ensembles.
            inputs = programs.inputs(programs.frozen, programs.shard(batch))
            results = [programs.evaluate(own, inputs, *labels) for own in ensembles]
            parts.append(tuple(zip(*results, strict=True)))
            if not programs.accelerated or len(parts) % _QUEUED == 0:
                jax.block_until_ready(results)
            sizes.append(len(positions))
    outputs, scores = zip(*jax.device_get(parts), strict=True)
    outputs = jax.tree.map(lambda *each: np.hstack([a[:, :batch_size] for a in each]), *outputs)
    scores = jax.tree.map(lambda *each: np.average(each, axis=0, weights=sizes), *scores)
    return list(jax.tree.map(lambda array: array[:, :count], outputs)), list(scores)


def first_progress(programs: Programs, course: Course, seed: int, split: int) -> Progress:
    """The ensemble before its first step, on the host."""
    count = course.num_members
    keys = [jax.random.key_data(member_key(seed, split, member)) for member in range(count)]
    state = jax.tree.map(lambda *arrays: np.stack(arrays), *map(programs.start, keys))
    rates = Rates(np.full(count, course.learning_rate), np.zeros(count, int))
    best = Best(variables_of(state.members), np.full(count, np.inf), np.zeros(count, int))
    return Progress(state, rates, best)


def device_batches(
    programs: Programs, batches: Iterator[pipeline.HostBatch], examples: Examples
) -> Iterator[tuple[Any, ...]]:
    """Each batch's inputs, targets and columns, on the devices."""
    for inputs, positions in batches:
        labels = examples.targets[positions], examples.columns_at(positions)
        yield programs.shard(inputs), *programs.replicate(labels)


def _end_epoch(
    progress: Progress, loss: np.ndarray, schedule: Schedule, epoch: int, keep_latest: bool
) -> Progress:
    """Keeps each member's best variables, and sets its next rate. `progress` is on the host."""
    state, rates, best = progress
    improved = loss < best.loss  # never true of a NaN

    def where_better(new: np.ndarray, old: np.ndarray) -> np.ndarray:
        return np.where((improved | keep_latest).reshape(-1, *[1] * (old.ndim - 1)), new, old)

    now = Best(variables_of(state.members), loss, np.array(epoch))
    return Progress(
        state._replace(totals=np.zeros_like(state.totals)),
        schedule.after_epoch(rates, improved),
        jax.tree.map(where_better, now, best),
    )


def _sound_members(best: Best, history: np.ndarray) -> np.ndarray:
    """Those that are still finite, and were not absurd even at their best."""
    at_best = dict(zip(HISTORY, history[best.epoch - 1, range(len(best.epoch))].T, strict=True))
    plausible = (at_best["validation_mae"] < 10) & (np.abs(at_best["validation_mpiw"]) < 100)
    return np.isfinite(history[-1]).all(axis=1) & plausible


def train(
    programs: Programs,
    course: Course,
    training: Examples,
    validation: Examples | None,
    saving: Resume,
    *,
    seed: int = 0,
    split: int = 0,
    on_step: Callable[[float], object] = lambda epochs_done: None,
    on_epoch: Callable[[int, np.ndarray], object] = lambda epoch, scores: None,
) -> Trained:
    """Trains from the newest checkpoint in `saving.folder`, or from the start.

    `on_epoch` gets each epoch's number and its row of the history, restored epochs included.
    Without `validation` the training batches' scores stand in, and the last epoch is the best.
    """
    layout = programs.layout(course.batch_for(len(training.positions)))
    epoch_steps = course.epoch_steps(len(training.positions))
    last = course.epochs * epoch_steps
    order = int(np.random.default_rng([seed, split]).integers(2**31))
    source, positions, weights = training.source, training.positions, training.weights
    read = pipeline.training_batches(source, positions, layout, seed=order, weights=weights)
    progress, done, history = first_progress(programs, course, seed, split), 0, []
    with Checkpoints(saving.folder) as checkpoints:
        if saved := checkpoints.restore(progress):
            progress, done, history = saved.tree, saved.step, saved.notes["history"]
            if distributed.is_writer() and done < last:
                print(f"Resuming split {split} after step {done} of {last}.", file=sys.stderr)
        for epoch, row in enumerate(history, 1):
            on_epoch(epoch, np.array(row))
        state = programs.replicate(progress.state)
        with (
            pipeline.prefetched(read, range(done, last)) as host_batches,
            SavePolicy(saving.every_steps, saving.every_minutes) as policy,
        ):
            batches = device_batches(programs, host_batches, training)
            batch = next(batches, ())
            for step in range(done + 1, last + 1):
                share = ((step - 1) % epoch_steps + 1) / epoch_steps
                rates = course.schedule.during_epoch(progress.rates, share)
                rates = programs.replicate(np.float32(rates))
                state = programs.step(state, programs.frozen, rates, *batch)
                batch = next(batches, ())  # It travels while the step runs.
                # Queued steps would only hold memory on a CPU, whose cores the readers share.
                is_due = saving.every_steps and step % saving.every_steps == 0
                if programs.accelerated and step % epoch_steps and step % _QUEUED and not is_due:
                    continue
                state.totals.block_until_ready()
                if step % epoch_steps == 0:
                    progress = progress._replace(state=sharding.gather(state))
                    seen = scores = progress.state.totals / epoch_steps
                    if validation:
                        variables = [variables_of(state.members)]
                        _, (scores,) = evaluate(programs, variables, validation, layout.size)
                    row = np.column_stack([seen, scores, progress.rates.rate])
                    if not np.isfinite(row).all(axis=1).any():
                        raise UserError(f"Every member of split {split} diverged. {_REMEDY}")
                    history.append(row.tolist())
                    progress = _end_epoch(
                        progress, scores[:, 0], course.schedule, len(history), not validation
                    )
                    state = state._replace(totals=programs.replicate(progress.state.totals))
                    on_epoch(len(history), row)
                on_step(step / epoch_steps)
                move = policy.after(step)
                if move.save or step == last:
                    checkpoints.save(step, progress._replace(state=state), {"history": history})
                if step == last:  # A signal during the last save must neither cut it nor be lost.
                    checkpoints.wait()
                if move.stop or (step == last and policy.after(step).stop):
                    raise InterruptedRunError(
                        f"Stopped and saved after step {step} of {last} of split {split}. "
                        "Run the same command again to go on."
                    )
    sound = _sound_members(progress.best, np.array(history))
    if not sound.any():
        raise UserError(f"Every member of split {split} diverged. {_REMEDY}")
    return Trained(progress.best, np.array(history), sound)
