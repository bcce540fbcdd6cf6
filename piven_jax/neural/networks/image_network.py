"""The network for images: a backbone, pooling, dense layers and a method's head."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import unflatten_dict

from piven_jax.core.errors import UserError, check_at_least, unknown
from piven_jax.core.imports import import_object
from piven_jax.neural.networks.attention import AttentionPooling
from piven_jax.neural.networks.backbones import (
    VGG16,
    Backbone,
    DenseNet,
    ResNet18,
    ResNet50,
    TorchvisionResNet18,
    batch_norm,
)
from piven_jax.neural.networks.convolutions import convolution
from piven_jax.neural.networks.dinov2 import DINOv2
from piven_jax.neural.networks.heads import Head
from piven_jax.neural.networks.modules import ModuleBackbone

BACKBONES: dict[str, type[Backbone]] = {
    **{"densenet": DenseNet, "vgg16": VGG16, "dinov2": DINOv2},
    **{"resnet18": ResNet18, "resnet18_tv": TorchvisionResNet18, "resnet50": ResNet50},
}
PRETRAINED = "pretrained"  # as `weights`, the backbone's usual ones
_ACTIVATIONS = {"relu": nn.relu, "elu": nn.elu, "silu": nn.silu}
_GENTLY = nn.initializers.variance_scaling(0.1, "fan_in", "normal")  # The image leads at first.
_POOLINGS = ("mean", "attention")


def nest(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Flax's variables, from arrays under their dotted names."""
    return unflatten_dict(dict(arrays), sep=".")


@dataclasses.dataclass(frozen=True)
class Architecture:
    """The `network` section of a config.

    Attributes:
      backbone: a key of `BACKBONES`, or the "module:name" of a `ModuleBackbone`'s module. That has
        no stages or blocks, and without a safetensors file of its own it is not frozen.
      stages: how many of the backbone's to keep; None for all.
      taps: for a ResNet or DINOv2; see `Backbone`.
      weights: `PRETRAINED`, a name on the Hugging Face Hub, or a safetensors file; None to start
        from scratch.
      frozen: whether the backbone keeps those weights. All members then share it.
      fine_tune: how many of a frozen backbone's last blocks each member trains all the same.
        None stands for its usual number.
      fine_tune_rate: their learning rate, as a share of the other layers'.
      bfloat16: whether the backbone computes in it.
      convolutions: the filters of trained layers on the backbone's maps: 1 x 1, then 3 x 3.
      pooling: "mean", or the paper's "attention".
      hidden: the units of each dense layer.
      dropout: the rate before each dense layer and before the head.
      activation: of the dense layers.
    """

    backbone: str
    stages: int | None = None
    weights: str | None = None
    frozen: bool = False
    bfloat16: bool = False
    convolutions: tuple[int, ...] = ()
    pooling: str = "mean"
    hidden: tuple[int, ...] = ()
    dropout: tuple[float, ...] = (0.0,)
    activation: str = "relu"
    taps: int = 0
    fine_tune: int | None = 0
    fine_tune_rate: float = 0.1

    def __post_init__(self) -> None:
        for name in ("convolutions", "hidden", "dropout"):
            object.__setattr__(self, name, tuple(getattr(self, name)))
        backbones = [*BACKBONES, self.backbone if self.is_own else "module:name"]
        choices = {"backbone": backbones, "pooling": _POOLINGS, "activation": _ACTIVATIONS}
        for name, known in choices.items():
            if getattr(self, name) not in known:
                raise unknown(f"network.{name}", getattr(self, name), known)
        if self.is_own:
            # What a config says of its usual backbone must not freeze random weights.
            has_weights = (self.weights or "").endswith(".safetensors")
            for name in ("stages", "fine_tune", *(() if has_weights else ("weights", "frozen"))):
                object.__setattr__(self, name, getattr(Architecture, name))
        else:
            self._check_backbone(BACKBONES[self.backbone])
        for name in ("convolutions", "hidden"):
            if not all(isinstance(units, int) and units > 0 for units in getattr(self, name)):
                raise UserError(f"network.{name} must list whole numbers above 0.")
        check_at_least("network.taps", self.taps, 0)
        are_rates = all(isinstance(rate, int | float) and 0 <= rate < 1 for rate in self.dropout)
        if not are_rates or len(self.dropout) != len(self.hidden) + 1:
            raise UserError(
                f"network.dropout must list {len(self.hidden) + 1} rates from 0 to under 1: one "
                "before each layer of network.hidden, and one before the head."
            )
        if self.frozen and not self.weights:
            raise UserError(
                "A frozen backbone needs network.weights. Give them, or set network.frozen=false."
            )

    def _check_backbone(self, kind: type[Backbone]) -> None:
        if self.stages not in (None, *kind.STAGES):
            raise UserError(
                f"network.stages must be from {kind.STAGES[0]} to {kind.STAGES[-1]} for "
                f"{self.backbone}, not {self.stages}."
            )
        if self.weights == PRETRAINED:
            object.__setattr__(self, "weights", kind.WEIGHTS)
        most, count = len(self.make_backbone().blocks(False)) - 1, self.fine_tune
        if count is None:
            count = min(kind.FINE_TUNE, most)
        if not self.frozen:  # Every block is trained.
            count = 0
        object.__setattr__(self, "fine_tune", count)
        if not 0 <= count <= most:
            raise UserError(
                f"network.fine_tune must be from 0 to {most} for these stages of {self.backbone}, "
                f"not {self.fine_tune}. To train every block, set network.frozen=false."
            )
        if not 0 < self.fine_tune_rate <= 1:
            raise UserError("network.fine_tune_rate must be above 0 and at most 1.")

    @property
    def is_own(self) -> bool:
        """Whether the backbone is a user's."""
        return ":" in self.backbone

    def make_backbone(
        self, name: str | None = None, *, start: int | None = None, stop: int | None = None
    ) -> Any:
        """The whole backbone, or the part of it from a start or up to a stop."""
        if self.is_own:
            return ModuleBackbone(import_object(self.backbone, "backbone"), name=name)
        kind = BACKBONES[self.backbone]
        stages = kind.STAGES[-1] if self.stages is None else self.stages
        dtype = jnp.bfloat16 if self.bfloat16 else jnp.float32
        return kind(stages, dtype, self.taps, start, stop, name=name)

    def shared_backbone(self) -> nn.Module:
        """Of a frozen backbone, the blocks that no member trains."""
        return self.make_backbone(stop=-self.fine_tune) if self.fine_tune else self.make_backbone()

    def map_shape(self, size: tuple[int, int]) -> tuple[int, ...]:
        """The shape of the `shared_backbone`'s maps of one image of this height and width."""
        # A user's module may have been edited since the last call.
        shape = functools.partial(_map_shape.__wrapped__ if self.is_own else _map_shape, size)
        least = 1 if self.is_own else BACKBONES[self.backbone].LEAST_SIDE
        if min(size) < least or 0 in (whole := shape(self.make_backbone())):
            raise UserError(
                f"Images of {size[0]} x {size[1]} are too small for {self.backbone}. "
                "Raise data.size, or lower network.stages."
            )
        return shape(self.shared_backbone()) if self.fine_tune else whole


@functools.lru_cache(maxsize=16)
def _map_shape(size: tuple[int, int], backbone: nn.Module) -> tuple[int, ...]:
    images = jax.ShapeDtypeStruct((1, *size, 3), jnp.float32)
    return jax.eval_shape(backbone.init_with_output, jax.random.key(0), images)[0].shape[1:]


class ImageNetwork(nn.Module):
    """The part that one member trains: from images, or from a frozen backbone's maps of them.

    Attributes:
      biases: the name and initial bias of each output.
      num_columns: how many numbers from the table's other columns come with each image. They join
        the first convolution, so that they can change what it looks for, and the dense layers.
    """

    architecture: Architecture
    biases: tuple[tuple[str, float], ...]
    num_columns: int = 0

    @nn.compact
    def __call__(
        self, inputs: jax.Array, train: bool = False, columns: Any = None
    ) -> dict[str, Any]:
        design, maps = self.architecture, inputs
        if design.fine_tune:
            maps = design.make_backbone("backbone", start=-design.fine_tune)(inputs, train)
        elif not design.frozen:
            maps = design.make_backbone("backbone")(inputs, train)
        for place, filters in enumerate(design.convolutions):
            maps = convolution(filters, 3 if place else 1, jnp.float32)(maps)
            if self.num_columns and not place:
                from_columns = nn.Dense(filters, False, kernel_init=_GENTLY, name="columns")
                maps += from_columns(columns)[:, None, None]
            maps = nn.relu(batch_norm(train)(maps))
        attends = design.pooling == "attention"
        features = AttentionPooling()(maps, train) if attends else maps.mean((1, 2))
        if self.num_columns:
            features = jnp.concatenate([features, columns], axis=-1)
        for units, rate in zip(design.hidden, design.dropout, strict=False):
            features = nn.Dropout(rate, deterministic=not train)(features)
            features = _ACTIVATIONS[design.activation](nn.Dense(units)(features))
        return Head(dict(self.biases))(
            nn.Dropout(design.dropout[-1], deterministic=not train)(features)
        )
