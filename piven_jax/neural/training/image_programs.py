"""The compiled programs of the streaming trainer: an ensemble's start, step and evaluation.

The batch is sharded over the devices and the weights are replicated. The programs are written for
the whole batch, so the loss and the batch statistics are those of the whole batch.

Inputs are uint8 images, or a frozen backbone's float32 maps of them.
"""

import dataclasses
import functools
import math
import zlib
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
from piven_jax.neural.networks.pretrained import load_weights
from piven_jax.neural.training.augmentation import Augmentation, augment
from piven_jax.neural.training.step import Batch, MemberState, init_member, member_step

SCORES = ("loss", "mae", "mpiw", "picp")


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """Everything that is fixed when the programs are compiled.

    Attributes:
      size: the height and width to which every image is stretched.
      settings: the numbers of the method's loss.
      weight_decay: adds this times each kernel to its gradient.
      clip_norm: the most that a gradient's norm may be; None for no limit.
    """

    network: ImageNetwork
    size: tuple[int, int]
    method: Method
    settings: Mapping[str, float]
    augmentation: Augmentation
    weight_decay: float = 0.0
    clip_norm: float | None = None

    def load_pretrained(self) -> dict[str, Any]:
        """The backbone's first variables; empty if it starts from scratch."""
        design = self.network.architecture
        design.map_shape(self.size)
        return load_weights(design.make_backbone(), design.weights) if design.weights else {}


def weights_checksum(variables: Any) -> int:
    """Of a backbone's pretrained weights, wherever they came from."""
    each = [zlib.crc32(array) for array in jax.tree.leaves(variables)]
    return zlib.crc32(np.array(each, np.uint32).data)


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


def _optimizer(blueprint: Blueprint, rate: Array) -> optax.GradientTransformation:
    def kernels(params: Any) -> Any:
        return jax.tree.map(lambda array: array.ndim > 1, params)

    clipping = optax.clip_by_global_norm(blueprint.clip_norm or math.inf)
    return optax.chain(
        optax.add_decayed_weights(blueprint.weight_decay, kernels),
        optax.flatten(optax.chain(clipping, optax.scale_by_adam(), optax.scale(-rate))),
    )


def _network_inputs(
    blueprint: Blueprint, frozen: Any, inputs: Array, key: Array | None = None
) -> Array:
    """Images are augmented if there is a key, and go through a frozen backbone."""
    if inputs.dtype != jnp.uint8:
        return inputs
    images = inputs / jnp.float32(255)
    if key is not None:
        images = augment(key, images, blueprint.augmentation)
    design = blueprint.network.architecture
    return design.make_backbone().apply(frozen, images) if design.frozen else images


def _scores(blueprint: Blueprint, outputs: Outputs, targets: Array, mask: Array | None) -> Array:
    interval = blueprint.method.interval(outputs, blueprint.settings)
    return jnp.stack(
        [
            blueprint.method.loss(outputs, targets, blueprint.settings, mask),
            metrics.mae(interval, targets, mask),
            metrics.mpiw(interval, mask),
            metrics.picp(interval, targets, mask),
        ]
    )


def _start(blueprint: Blueprint, pretrained: Any, key_data: Array) -> EnsembleState:
    inputs = _network_inputs(blueprint, pretrained, jnp.zeros((1, *blueprint.size, 3), jnp.uint8))
    variables = {
        "batch_stats": {},
        **blueprint.network.init(jax.random.wrap_key_data(key_data), inputs),
    }
    if not blueprint.network.architecture.frozen:
        for collection, weights in pretrained.items():
            variables[collection]["backbone"] = weights
    member = init_member(variables["params"], _optimizer(blueprint, 0.0), variables["batch_stats"])
    return EnsembleState(member, key_data, jnp.zeros(len(SCORES)))


def _step(
    blueprint: Blueprint,
    state: EnsembleState,
    frozen: Any,
    rates: Array,
    inputs: Array,
    targets: Array,
) -> EnsembleState:
    def step_keys(own: EnsembleState) -> Array:
        return jax.random.split(
            jax.random.fold_in(jax.random.wrap_key_data(own.keys), own.members.step)
        )

    # Members share the augmented batch, so that a frozen backbone runs once for all of them.
    keys = jax.vmap(step_keys)(state)
    batch = Batch(_network_inputs(blueprint, frozen, inputs[: len(targets)], keys[0, 1]), targets)

    def one(own: EnsembleState, rate: Array, key: Array) -> EnsembleState:
        def forward(params: Any, statistics: Any, inputs: Array) -> tuple[Any, Any]:
            outputs, changed = blueprint.network.apply(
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
            blueprint.settings,
            forward=forward,
            method=blueprint.method,
            optimizer=_optimizer(blueprint, rate),
            perturb=blueprint.method.perturbs(blueprint.settings),
        )
        totals = own.totals + _scores(blueprint, info.outputs, targets, None)
        return EnsembleState(member, own.keys, totals)

    return _each_member(one, state, rates, keys[:, 0])


def _evaluate(
    blueprint: Blueprint, variables: Any, inputs: Array, targets: Array, mask: Array
) -> tuple[Outputs, Array]:
    outputs = _each_member(lambda own: blueprint.network.apply(own, inputs), variables)
    return outputs, jax.vmap(lambda own: _scores(blueprint, own, targets, mask))(outputs)


class Programs:
    """A blueprint's programs on every device of every process. All of a run's splits share them.

    Attributes:
      frozen: the frozen backbone's variables on the devices; empty if it is trained.
      start: (a member's key data) -> its `EnsembleState`, without the members' axis.
      step: (state, frozen, rates [members], inputs, targets) -> state. It takes over the state's
        memory. Inputs beyond the number of targets are padding.
      inputs: (frozen, images or stored maps) -> what the members take, without augmentation.
      evaluate: (variables, inputs, targets, mask) -> (outputs, each member's `SCORES`).
      features: (key or None, images) -> the frozen backbone's maps, on one device.
    """

    def __init__(self, blueprint: Blueprint, pretrained: Mapping[str, Any]) -> None:
        self.blueprint, self.mesh = blueprint, sharding.device_mesh()
        whole = NamedSharding(self.mesh, PartitionSpec())
        self.frozen = self.replicate(pretrained if blueprint.network.architecture.frozen else {})
        self.start = functools.partial(jax.jit(functools.partial(_start, blueprint)), pretrained)
        self.step = jax.jit(
            functools.partial(_step, blueprint), out_shardings=whole, donate_argnums=0
        )
        self.evaluate = jax.jit(functools.partial(_evaluate, blueprint), out_shardings=whole)
        self.inputs = jax.jit(functools.partial(_network_inputs, blueprint))
        self.checksum = weights_checksum(pretrained)
        local = jax.tree.map(lambda array: array.addressable_data(0), self.frozen)
        self.features = lambda key, images: self.inputs(local, images, key)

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
