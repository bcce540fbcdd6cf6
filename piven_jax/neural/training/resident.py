"""The in-memory trainer: every member's initialisation, shuffles and steps in one program.

Members are independent, so each device takes its share and none waits for another. The host calls
the program on a block of members and a few epochs at a time, with no copy of the state, and in
between draws a progress bar and saves checkpoints.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, PartitionSpec

from piven_jax import metrics
from piven_jax.neural import sharding
from piven_jax.neural.methods import Method, Outputs, Settings
from piven_jax.neural.training import shuffling
from piven_jax.neural.training.blocks import Blocks, choose_blocks
from piven_jax.neural.training.resuming import Bookmark, Resume
from piven_jax.neural.training.step import Batch, MemberState, init_member, member_key, member_step

HISTORY = ("loss", "picp", "mpiw", "rmse")


class Network(Protocol):
    """One member's model. It must be hashable."""

    def init(self, key: jax.Array, num_features: int, settings: Settings) -> Any:
        """The initial parameters."""

    def apply(self, params: Any, inputs: jax.Array) -> Outputs:
        """The outputs, of shape [n], for inputs of shape [features, n]."""


@dataclasses.dataclass(frozen=True)
class Trainer:
    """What is static: equal trainers on arrays of equal shapes share one compiled program."""

    network: Network
    method: Method
    optimizer: Callable[[Settings], optax.GradientTransformation]
    batch_size: int
    steps_per_epoch: int
    perturb: bool = False


class Member(NamedTuple):
    """What tells a member from the others. Many members are the same with a leading axis.

    Attributes:
      identity: (seed, split, member), which gives the member's key.
      first_row: where the member's training rows start in the table.
      num_rows: how many follow. They may run past the table's end and on from its start.
      settings: the numbers of the loss.
      tuning: the numbers of the optimiser and of the network's initialisation.
    """

    identity: Any
    first_row: Any
    num_rows: Any
    settings: Mapping[str, Any]
    tuning: Mapping[str, Any]


def initial_state(trainer: Trainer, num_features: int, member: Member) -> MemberState:
    """One member before its first step."""
    params = trainer.network.init(member_key(*member.identity), num_features, member.tuning)
    return init_member(params, trainer.optimizer(member.tuning))


def _epoch(
    trainer: Trainer,
    table: jax.Array,
    epoch: jax.Array,
    state: MemberState,
    member: Member,
    strides: jax.Array,
) -> tuple[MemberState, jax.Array]:
    """One epoch of one member, and the `HISTORY` of its last batch."""
    step = functools.partial(
        member_step,
        forward=lambda params, _, inputs: (trainer.network.apply(params, inputs), None),
        method=trainer.method,
        optimizer=trainer.optimizer(member.tuning),
        perturb=trainer.perturb,
    )

    def next_step(_: Any, carry: tuple) -> tuple:
        state, cursor, *_ = carry
        rows = shuffling.wrap(member.first_row + cursor.rows, len(table))
        columns = table.at[rows].get(mode="promise_in_bounds").T
        # The barrier gives the targets a vector of their own, or the loss reads them with a stride.
        targets = jax.lax.optimization_barrier(columns[-1])
        state, info = step(state, Batch(columns[:-1], targets), member.settings)
        return state, shuffling.next_batch(cursor, member.num_rows), info.outputs, targets

    key = member_key(*member.identity)
    cursor = shuffling.first_batch(key, epoch, strides, member.num_rows, trainer.batch_size)
    blank = jnp.zeros(trainer.batch_size)
    carry = state, cursor, dict.fromkeys(trainer.method.output_biases, blank), blank
    state, _, outputs, targets = jax.lax.fori_loop(0, trainer.steps_per_epoch, next_step, carry)
    interval = trainer.method.interval(outputs, member.settings)
    record = (
        trainer.method.loss(outputs, targets, member.settings, None),
        metrics.picp(interval, targets),
        metrics.mpiw(interval),
        metrics.rmse(interval, targets),
    )
    return state, jnp.stack(record)


def _epochs(
    trainer: Trainer,
    most_epochs: int,
    state: MemberState,
    members: Member,
    strides: jax.Array,
    table: jax.Array,
    span: jax.Array,
) -> tuple[MemberState, jax.Array]:
    """One device's members from epoch span[0] up to span[1]. At epoch 0 it initialises them."""
    initialise = jax.vmap(functools.partial(initial_state, trainer, table.shape[1] - 1))
    state = jax.lax.cond(span[0] == 0, lambda: initialise(members), lambda: state)

    def next_epoch(epoch: jax.Array, carry: tuple) -> tuple:
        state, history = carry
        one_member = functools.partial(_epoch, trainer, table, epoch)
        state, record = jax.vmap(one_member)(state, members, strides)
        return state, history.at[:, epoch - span[0]].set(record)

    history = jnp.zeros((len(strides), most_epochs, len(HISTORY)))
    return jax.lax.fori_loop(span[0], span[1], next_epoch, (state, history))


def compiler_options(platform: str, local_devices: int) -> dict[str, Any]:
    """XLA's options for the training program. Only a CPU has any."""
    if platform != "cpu":
        return {}
    # Before JAX 0.11 or so this pass drops barriers ahead of fusion, where they are meant to act.
    passes = ["cse_barrier_expander"]
    options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
    if local_devices > 1:
        # The other cores have members of their own, so sharing out a kernel only makes them wait.
        passes.append("cpu-parallel-task-assigner")
        options["xla_cpu_multi_thread_eigen"] = False
    return options | {"xla_disable_hlo_passes": ",".join(passes)}


@functools.lru_cache(maxsize=32)
def program(trainer: Trainer, mesh: Mesh, most_epochs: int) -> Any:
    """`_epochs` on every device, compiled."""
    split, whole = PartitionSpec(sharding.AXIS), PartitionSpec()
    on_every_device = jax.shard_map(
        functools.partial(_epochs, trainer, most_epochs),
        mesh=mesh,
        in_specs=(split, split, split, whole, whole),
        out_specs=split,
        check_vma=False,
    )
    options = compiler_options(mesh.local_devices[0].platform, len(mesh.local_devices))
    return jax.jit(on_every_device, donate_argnums=0, compiler_options=options)


def program_inputs(trainer: Trainer, num_features: int, members: Member) -> tuple[Any, Member, Any]:
    """Each member's blank state, the members in the program's types, and their strides."""
    whole = [np.asarray(numbers, np.uint32) for numbers in members[:3]]
    real = [{k: np.asarray(v, np.float32) for k, v in named.items()} for named in members[3:]]
    members = Member._make([*whole, *real])
    sizes, which = np.unique(members.num_rows, return_inverse=True)
    strides = np.stack([shuffling.coprime_strides(int(n), trainer.batch_size) for n in sizes])
    shapes = jax.eval_shape(
        jax.vmap(functools.partial(initial_state, trainer, num_features)), members
    )
    return jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), shapes), members, strides[which]


def _split(tree: Any, blocks: Blocks) -> list[Any]:
    """Arrays of every member, as blocks. The last is filled up with the first members again."""
    places = np.arange(blocks.num_blocks * blocks.width).reshape(blocks.num_blocks, blocks.width)
    return [jax.tree.map(lambda a, at=at: a[at % len(a)], tree) for at in places]


def _join(trees: list[Any], count: int) -> Any:
    """The inverse of `_split`, from any devices to NumPy."""
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *sharding.gather(trees))


def train(
    trainer: Trainer,
    table: np.ndarray,
    members: Member,
    epochs: int,
    advance: Callable[[float], object] = lambda epochs: None,
    resume: Resume | None = None,
) -> tuple[Any, np.ndarray]:
    """Trains every member. With several processes, all must make the same call.

    Args:
      trainer: the network, method and optimiser.
      table: float32 [rows, features + 1], standardised, in random order, with the target last.
        Members share it.
      members: who trains, and on which rows.
      epochs: for how long.
      advance: told how many more epochs have finished, on average over the members.
      resume: where to keep checkpoints. They can be resumed on any number of devices.

    Returns:
      The parameters, with a leading axis of members, and [members, epochs, `HISTORY`], in NumPy.
    """
    mesh, count = sharding.device_mesh(), len(members.num_rows)
    blank, *constants = program_inputs(trainer, table.shape[1] - 1, members)
    blocks = choose_blocks(
        jax.tree.map(lambda array: array[0], blank),
        count,
        batch_size=trainer.batch_size,
        steps_per_epoch=trainer.steps_per_epoch,
        num_devices=mesh.size,
        on_cpu=mesh.local_devices[0].platform == "cpu",
    )
    run, shared_table = (
        program(trainer, mesh, blocks.epochs_a_call),
        sharding.replicate(table, mesh),
    )
    constants = sharding.shard(_split(constants, blocks), mesh)
    with Bookmark(resume, epochs) as bookmark:
        done, (whole, history) = bookmark.restore(
            (blank, np.zeros((count, epochs, len(HISTORY)), np.float32))
        )
        states = _split(whole, blocks)
        advance(done)
        for start in range(done, epochs, blocks.epochs_a_call):
            stop = min(start + blocks.epochs_a_call, epochs)
            span, records = np.array([start, stop], np.int32), []
            # Calls return at once, so the devices have the next block queued while one is read.
            for block, constant in enumerate(constants):
                state, record = run(
                    sharding.shard(states[block], mesh), *constant, shared_table, span
                )
                states[block] = sharding.gather(state) if blocks.parked else state
                records.append(record)
                if block:
                    records[block - 1].block_until_ready()
                    advance((stop - start) / blocks.num_blocks)
            history[:, start:stop] = _join(records, count)[:, : stop - start]
            advance((stop - start) / blocks.num_blocks)
            bookmark.reached(stop, lambda: (_join(states, count), history))
    return _join([state.params for state in states], count), history
