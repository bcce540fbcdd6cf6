"""The in-memory trainer: every member's initialisation, shuffles and steps in one program.

Members are independent, so each device takes its share and none waits for another. The host calls
the program a few epochs at a time, with no copy of the state, to draw a progress bar.
"""

import dataclasses
import functools
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, PartitionSpec

from piven_jax import metrics, sharding
from piven_jax.methods import Method, Outputs, Settings
from piven_jax.training import shuffling
from piven_jax.training.step import Batch, MemberState, init_member, member_key, member_step

HISTORY = ("loss", "picp", "mpiw", "rmse")
_MOST_EPOCHS_A_CALL = 128
_SECONDS_A_CALL = 0.5


class Network(Protocol):
    """One member's model. It must be hashable."""

    def init(self, key: jax.Array, num_features: int, settings: Settings) -> Any:
        """The initial parameters."""

    def apply(self, params: Any, inputs: jax.Array) -> Outputs:
        """The outputs, of shape [n], for inputs of shape [features, n]."""


@dataclasses.dataclass(frozen=True)
class Plan:
    """What is static: equal plans on arrays of equal shapes share one compiled program."""

    network: Network
    method: Method
    optimizer: Callable[[Settings], optax.GradientTransformation]
    batch_size: int
    steps_per_epoch: int
    perturb: bool = False


class Members(NamedTuple):
    """What tells the members apart, each with a leading axis of members.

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


def initial_state(plan: Plan, num_features: int, member: Members) -> MemberState:
    """One member before its first step."""
    params = plan.network.init(member_key(*member.identity), num_features, member.tuning)
    return init_member(params, plan.optimizer(member.tuning))


def _epoch(
    plan: Plan,
    table: jax.Array,
    epoch: jax.Array,
    state: MemberState,
    member: Members,
    key: jax.Array,
    strides: jax.Array,
) -> tuple[MemberState, jax.Array]:
    """One epoch of one member, and the `HISTORY` of its last batch."""
    step = functools.partial(
        member_step,
        forward=lambda params, _, inputs: (plan.network.apply(params, inputs), None),
        method=plan.method,
        optimizer=plan.optimizer(member.tuning),
        perturb=plan.perturb,
    )

    def next_step(_: Any, carry: tuple) -> tuple:
        state, cursor, *_ = carry
        rows = shuffling.wrap(member.first_row + cursor.rows, len(table))
        columns = table.at[rows].get(mode="promise_in_bounds").T
        state, info = step(state, Batch(columns[:-1], columns[-1]), member.settings)
        return state, shuffling.next_batch(cursor, member.num_rows), info.outputs, columns[-1]

    cursor = shuffling.first_batch(key, epoch, strides, member.num_rows, plan.batch_size)
    blank = jnp.zeros(plan.batch_size)
    carry = state, cursor, dict.fromkeys(plan.method.output_biases, blank), blank
    state, _, outputs, targets = jax.lax.fori_loop(0, plan.steps_per_epoch, next_step, carry)
    interval = plan.method.interval(outputs, member.settings)
    record = (
        plan.method.loss(outputs, targets, member.settings, None),
        metrics.picp(interval, targets),
        metrics.mpiw(interval),
        metrics.rmse(interval, targets),
    )
    return state, jnp.stack(record)


def _epochs(
    plan: Plan, state: MemberState, members: Members, strides: Any, table: Any, span: jax.Array
) -> tuple[MemberState, jax.Array]:
    """One device's members from epoch span[0] up to span[1]. At epoch 0 it initialises them."""
    initialise = jax.vmap(functools.partial(initial_state, plan, table.shape[1] - 1))
    state = jax.lax.cond(span[0] == 0, lambda: initialise(members), lambda: state)
    keys = jax.vmap(lambda identity: member_key(*identity))(members.identity)

    def next_epoch(epoch: jax.Array, carry: tuple) -> tuple:
        state, history = carry
        one_member = functools.partial(_epoch, plan, table, epoch)
        state, record = jax.vmap(one_member)(state, members, keys, strides)
        return state, history.at[:, epoch - span[0]].set(record)

    history = jnp.zeros((len(strides), _MOST_EPOCHS_A_CALL, len(HISTORY)))
    return jax.lax.fori_loop(span[0], span[1], next_epoch, (state, history))


@functools.lru_cache(maxsize=32)
def program(plan: Plan, mesh: Mesh) -> Any:
    """`_epochs` on every device, compiled."""
    split, whole = PartitionSpec(sharding.AXIS), PartitionSpec()
    on_every_device = jax.shard_map(
        functools.partial(_epochs, plan),
        mesh=mesh,
        in_specs=(split, split, split, whole, whole),
        out_specs=split,
        check_vma=False,
    )
    return jax.jit(on_every_device, donate_argnums=0)


def _padded(plan: Plan, members: Members, num_devices: int) -> tuple[Members, np.ndarray]:
    """The members in the program's types, repeated to fill every device, and their strides."""
    count = len(members.num_rows)
    order = np.arange(-(-count // num_devices) * num_devices) % count
    members = Members(
        *(np.asarray(whole, np.uint32)[order] for whole in members[:3]),
        *({k: np.asarray(v, np.float32)[order] for k, v in real.items()} for real in members[3:]),
    )
    sizes, which = np.unique(members.num_rows, return_inverse=True)
    strides = np.stack([shuffling.coprime_strides(int(n), plan.batch_size) for n in sizes])
    return members, strides[which]


def train(
    plan: Plan,
    table: np.ndarray,
    members: Members,
    epochs: int,
    advance: Callable[[int], object] = lambda epochs: None,
) -> tuple[Any, np.ndarray]:
    """Trains every member.

    Args:
      plan: the network, method and optimiser.
      table: float32 [rows, features + 1], standardised, in random order, with the target last.
        Members share it.
      members: who trains, and on which rows.
      epochs: for how long.
      advance: told how many more epochs have finished.

    Returns:
      The parameters, with a leading axis of members, and [members, epochs, `HISTORY`], in NumPy.
    """
    mesh, count = sharding.device_mesh(), len(members.num_rows)
    members, strides = _padded(plan, members, mesh.size)
    initialise = jax.vmap(functools.partial(initial_state, plan, table.shape[1] - 1))
    blank = jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), jax.eval_shape(initialise, members))
    state, *shared = (
        *sharding.shard((blank, members, strides), mesh),
        sharding.replicate(table, mesh),
    )
    done, stride, histories = 0, 1, []
    while done < epochs:
        stop, started = min(done + stride, epochs), time.perf_counter()
        state, history = program(plan, mesh)(state, *shared, np.array([done, stop], np.int32))
        histories.append(sharding.gather(history)[:count, : stop - done])
        advance(stop - done)
        pace = (stop - done) / (time.perf_counter() - started)
        done, stride = stop, int(np.clip(pace * _SECONDS_A_CALL, 1, _MOST_EPOCHS_A_CALL))
    params = jax.tree.map(lambda array: array[:count], sharding.gather(state.params))
    return params, np.concatenate(histories, axis=1)
