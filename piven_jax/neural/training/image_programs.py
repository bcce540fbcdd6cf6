"""The compiled programs of the streaming trainer: an ensemble's start, step and evaluation.

The batch is sharded over the devices and the weights are replicated. The programs are written for
the whole batch, so the loss and the batch statistics are those of the whole batch.

Inputs are uint8 images, or a frozen backbone's float32 maps of them.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec

from piven_jax import metrics
from piven_jax.data.images.pipeline import Layout
from piven_jax.masking import Array
from piven_jax.neural import sharding
from piven_jax.neural.methods import Method, Outputs
from piven_jax.neural.networks.image_network import ImageNetwork
from piven_jax.neural.training.augmentation import Augmentation, augment
from piven_jax.neural.training.step import Batch, MemberState, init_member, member_step

SCORES = ("loss", "mae", "mpiw", "picp")


@dataclasses.dataclass(frozen=True)
class Plan:
    """Everything that is fixed when the programs are compiled.

    Attributes:
      settings: the numbers of the method's loss.
      weight_decay: adds this times each kernel to its gradient.
      clip_norm: the most that a gradient's norm may be; None for no limit.
    """

    network: ImageNetwork
    method: Method
    settings: Mapping[str, float]
    augmentation: Augmentation
    weight_decay: float = 0.0
    clip_norm: float | None = None


class EnsembleState(NamedTuple):
    """What the next step needs. Every array's first axis is the members.

    Attributes:
      keys: each member's own, as numbers. A step's randomness is folded from these and its number.
      totals: the `SCORES` of this epoch's batches so far, summed.
    """

    members: MemberState
    keys: Array
    totals: Array


def variables_of(state: MemberState) -> dict[str, Any]:
    """The weights and batch statistics, as Flax takes them."""
    return {"params": state.params, "batch_stats": state.model_state}


def _each_member(function: Callable[..., Any], *stacked: Any) -> Any:
    """`vmap`, unrolled: mapped convolutions are several times slower on a CPU."""
    count = len(jax.tree.leaves(stacked)[0])
    once_traced = jax.jit(function)
    results = [once_traced(*jax.tree.map(lambda a, m=m: a[m], stacked)) for m in range(count)]
    return jax.tree.map(lambda *arrays: jnp.stack(arrays), *results)


def _optimizer(plan: Plan, rate: Array) -> optax.GradientTransformation:
    def kernels(params: Any) -> Any:
        return jax.tree.map(lambda array: array.ndim > 1, params)

    clipping = optax.clip_by_global_norm(plan.clip_norm or math.inf)
    return optax.chain(
        optax.add_decayed_weights(plan.weight_decay, kernels),
        optax.flatten(optax.chain(clipping, optax.scale_by_adam(), optax.scale(-rate))),
    )


def _network_inputs(plan: Plan, frozen: Any, inputs: Array, key: Array | None = None) -> Array:
    """Images are augmented if there is a key, and go through a frozen backbone."""
    if inputs.dtype != jnp.uint8:
        return inputs
    images = inputs / jnp.float32(255)
    if key is not None:
        images = augment(key, images, plan.augmentation)
    design = plan.network.architecture
    return design.make_backbone().apply(frozen, images) if design.frozen else images


def _scores(plan: Plan, outputs: Outputs, targets: Array, mask: Array | None) -> Array:
    interval = plan.method.interval(outputs, plan.settings)
    return jnp.stack(
        [
            plan.method.loss(outputs, targets, plan.settings, mask),
            metrics.mae(interval, targets, mask),
            metrics.mpiw(interval, mask),
            metrics.picp(interval, targets, mask),
        ]
    )


def _start(plan: Plan, size: tuple[int, int], pretrained: Any, key_data: Array) -> EnsembleState:
    inputs = _network_inputs(plan, pretrained, jnp.zeros((1, *size, 3), jnp.uint8))
    variables = {"batch_stats": {}, **plan.network.init(jax.random.wrap_key_data(key_data), inputs)}
    if not plan.network.architecture.frozen:
        for collection, weights in pretrained.items():
            variables[collection]["backbone"] = weights
    member = init_member(variables["params"], _optimizer(plan, 0.0), variables["batch_stats"])
    return EnsembleState(member, key_data, jnp.zeros(len(SCORES)))


def _step(
    plan: Plan, state: EnsembleState, frozen: Any, rates: Array, inputs: Array, targets: Array
) -> EnsembleState:
    def step_keys(own: EnsembleState) -> Array:
        return jax.random.split(
            jax.random.fold_in(jax.random.wrap_key_data(own.keys), own.members.step)
        )

    # Members share the augmented batch, so that a frozen backbone runs once for all of them.
    keys = jax.vmap(step_keys)(state)
    batch = Batch(_network_inputs(plan, frozen, inputs[: len(targets)], keys[0, 1]), targets)

    def one(own: EnsembleState, rate: Array, key: Array) -> EnsembleState:
        def forward(params: Any, statistics: Any, inputs: Array) -> tuple[Any, Any]:
            outputs, changed = plan.network.apply(
                {"params": params, "batch_stats": statistics},
                inputs,
                train=True,
                rngs={"dropout": key},
                mutable=["batch_stats"],
            )
            return outputs, changed["batch_stats"]

        member, info = member_step(
            own.members,
            batch,
            plan.settings,
            forward=forward,
            method=plan.method,
            optimizer=_optimizer(plan, rate),
            perturb=plan.method.perturbs(plan.settings),
        )
        totals = own.totals + _scores(plan, info.outputs, targets, None)
        return EnsembleState(member, own.keys, totals)

    return _each_member(one, state, rates, keys[:, 0])


def _evaluate(
    plan: Plan, variables: Any, frozen: Any, inputs: Array, targets: Array, mask: Array
) -> tuple[Outputs, Array]:
    inputs = _network_inputs(plan, frozen, inputs)
    outputs = _each_member(lambda own: plan.network.apply(own, inputs), variables)
    return outputs, jax.vmap(lambda own: _scores(plan, own, targets, mask))(outputs)


class Programs:
    """A plan's programs on every device of every process. All of a run's splits share them.

    Attributes:
      frozen: the frozen backbone's variables on the devices; empty if it is trained.
      start: (a member's key data) -> its `EnsembleState`, without the members' axis.
      step: (state, frozen, rates [members], inputs, targets) -> state. It takes over the state's
        memory. Inputs beyond the number of targets are padding.
      evaluate: (variables, frozen, inputs, targets, mask) -> (outputs, each member's `SCORES`).
      features: (key or None, images) -> the frozen backbone's maps, on one device.
    """

    def __init__(self, plan: Plan, size: tuple[int, int], pretrained: Mapping[str, Any]) -> None:
        self.plan, self.mesh = plan, sharding.device_mesh()
        whole = NamedSharding(self.mesh, PartitionSpec())
        self.frozen = self.replicate(pretrained if plan.network.architecture.frozen else {})
        self.start = functools.partial(jax.jit(functools.partial(_start, plan, size)), pretrained)
        self.step = jax.jit(functools.partial(_step, plan), out_shardings=whole, donate_argnums=0)
        self.evaluate = jax.jit(functools.partial(_evaluate, plan), out_shardings=whole)
        maps = jax.jit(functools.partial(_network_inputs, plan))
        local = jax.tree.map(lambda array: array.addressable_data(0), self.frozen)
        self.features = lambda key, images: maps(local, images, key)

    def replicate(self, tree: Any) -> Any:
        """Host arrays, whole on every device."""
        return sharding.replicate(tree, self.mesh)

    def layout(self, size: int) -> Layout:
        """How a batch of `size` is padded, and divided between the processes."""
        each = -(-size // self.mesh.size) * jax.local_device_count()
        first = each * jax.process_index()
        return Layout(size, each * jax.process_count(), slice(first, first + each))

    def shard(self, inputs: np.ndarray) -> jax.Array:
        """The whole batch on the devices, from this process's share of it."""
        by_example = NamedSharding(self.mesh, PartitionSpec(sharding.AXIS))
        return jax.make_array_from_process_local_data(by_example, inputs)
