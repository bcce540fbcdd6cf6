"""Backbones: images [n, height, width, 3] in 0 to 1 -> feature maps [n, h, w, c].

Layers carry their owners' names, with "_" for ".", so that `pretrained` needs no table of them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from piven_jax.neural.networks.convolutions import convolution
from piven_jax.neural.networks.dense import cpu_barrier

_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)
# PyTorch's constants for batch normalisation, which pretrained weights assume.
MOMENTUM, EPSILON = 0.9, 1e-5

Block = Callable[[jax.Array], jax.Array]


def batch_norm(train: bool, dtype: Any = jnp.float32, name: str | None = None) -> nn.BatchNorm:
    """Its statistics stay in float32."""
    return nn.BatchNorm(not train, momentum=MOMENTUM, epsilon=EPSILON, dtype=dtype, name=name)


class Backbone(nn.Module):
    """A row of blocks, which can be cut into a frozen start and a trained end.

    Attributes:
      WEIGHTS: the name of its usual pretrained weights on the Hugging Face Hub.
      FINE_TUNE: how many of its last blocks a CPU can afford to train. Stored models rely on it.
      stages: how many to keep. Earlier ones give plainer features, for less work.
      dtype: of the arithmetic. Weights and the returned maps are float32.
      taps: above 0, the maps of so many of the last blocks lie side by side, if it can do that.
      start, stop: run only `blocks[start:stop]`. After a start, the inputs are maps.
    """

    STAGES: ClassVar[range]
    WEIGHTS: ClassVar[str | None] = None
    FINE_TUNE: ClassVar[int] = 0
    LEAST_SIDE: ClassVar[int] = 1

    stages: int
    dtype: Any = jnp.float32
    taps: int = 0
    start: int | None = None
    stop: int | None = None

    @nn.compact
    def __call__(self, inputs: jax.Array, train: bool = False) -> jax.Array:
        if self.start is None:
            inputs = (inputs - _IMAGENET_MEAN) / _IMAGENET_STD
        outputs = [inputs.astype(self.dtype)]
        for block in self.blocks(train)[self.start : self.stop]:
            outputs.append(block(outputs[-1]))
        if self.stop is not None:
            return outputs[-1].astype(jnp.float32)
        return self.join(outputs[self.start is None :]).astype(jnp.float32)

    @nn.nowrap
    def blocks(self, train: bool) -> list[Block]:
        """The network itself. A block makes its layers when it is called."""
        raise NotImplementedError

    @nn.nowrap
    def join(self, outputs: list[jax.Array]) -> jax.Array:
        """The maps to return, from those after each block."""
        return outputs[-1]


def _halved(maps: jax.Array) -> jax.Array:
    """Pools 2 x 2 by the mean, which a CPU does far faster like this than with `avg_pool`."""
    count, height, width, channels = maps.shape
    even = maps[:, : height // 2 * 2, : width // 2 * 2]
    return even.reshape(count, height // 2, 2, width // 2, 2, channels).mean((2, 4))


class DenseNet(Backbone):
    """The paper's DenseNet of depth 13: growth 12, three layers a block, no bottleneck."""

    STAGES = range(4)
    LEAST_SIDE = 4

    @nn.nowrap
    def blocks(self, train: bool) -> list[Block]:
        def activate(maps: jax.Array) -> jax.Array:
            return nn.relu(batch_norm(train, self.dtype)(maps))

        def whole(maps: jax.Array) -> jax.Array:
            maps = convolution(24, 3, self.dtype)(maps)
            for block in range(self.stages):
                if block:
                    maps = convolution(maps.shape[-1], 1, self.dtype)(activate(maps))
                    maps = _halved(maps)
                for _ in range(3):
                    grown = convolution(12, 3, self.dtype)(activate(maps))
                    maps = jnp.concatenate([maps, grown], axis=-1)
            return activate(maps)

        return [whole]


class VGG16(Backbone):
    """The convolutions of VGG-16. Each stage, with its pooling, is a block."""

    STAGES = range(1, 6)
    WEIGHTS = "timm/vgg16.tv_in1k"
    # Each stage's filters, and its convolutions' places in PyTorch's one list of layers.
    _LAYERS: ClassVar = (
        *((64, (0, 2)), (128, (5, 7)), (256, (10, 12, 14))),
        *((512, (17, 19, 21)), (512, (24, 26, 28))),
    )

    @nn.nowrap
    def blocks(self, train: bool) -> list[Block]:
        def stage(filters: int, places: Sequence[int], maps: jax.Array) -> jax.Array:
            for place in places:
                conv = convolution(filters, 3, self.dtype, f"features_{place}", use_bias=True)
                maps = nn.relu(conv(maps))
            if self.dtype == jnp.bfloat16:
                # Fused with the pooling, this convolution gives NaN on a CPU under JAX 0.12.1.
                maps = cpu_barrier(maps)
            return nn.max_pool(maps, (2, 2), (2, 2))

        return [functools.partial(stage, *layers) for layers in self._LAYERS[: self.stages]]


class _ResidualBlock(nn.Module):
    """Convolutions of these (filters, size) beside a shortcut. The first 3 x 3 has the stride."""

    layers: tuple[tuple[int, int], ...]
    stride: int
    dtype: Any

    @nn.compact
    def __call__(self, maps: jax.Array, train: bool) -> jax.Array:
        branch, strided = maps, [size for _, size in self.layers].index(3)
        for place, (filters, size) in enumerate(self.layers):
            stride = self.stride if place == strided else 1
            conv = convolution(filters, size, self.dtype, f"conv{place + 1}", stride=stride)
            branch = conv(nn.relu(branch) if place else branch)
            branch = batch_norm(train, self.dtype, f"bn{place + 1}")(branch)
        if self.stride > 1 or maps.shape[-1] != filters:
            maps = convolution(filters, 1, self.dtype, "downsample_0", stride=self.stride)(maps)
            maps = batch_norm(train, self.dtype, "downsample_1")(maps)
        return nn.relu(maps + branch)


class _ResNet(Backbone):
    """Without the pooling and the classifier.

    Attributes:
      DEPTHS: the blocks of each stage.
      LAYERS: the (filters, size) of a block's convolutions in the first stage.
    """

    STAGES = range(5)
    DEPTHS: ClassVar[tuple[int, ...]]
    LAYERS: ClassVar[tuple[tuple[int, int], ...]]

    @nn.nowrap
    def blocks(self, train: bool) -> list[Block]:
        def stem(maps: jax.Array) -> jax.Array:
            maps = convolution(64, 7, self.dtype, "conv1", stride=2)(maps)
            maps = nn.relu(batch_norm(train, self.dtype, "bn1")(maps))
            return nn.max_pool(maps, (3, 3), (2, 2), ((1, 1), (1, 1)))

        def residual(stage: int, place: int, maps: jax.Array) -> jax.Array:
            layers = tuple((filters * 2**stage, size) for filters, size in self.LAYERS)
            stride, name = 2 if stage and not place else 1, f"layer{stage + 1}_{place}"
            return _ResidualBlock(layers, stride, self.dtype, name=name)(maps, train)

        places = [(stage, n) for stage in range(self.stages) for n in range(self.DEPTHS[stage])]
        return [stem, *(functools.partial(residual, *place) for place in places)]

    @nn.nowrap
    def join(self, outputs: list[jax.Array]) -> jax.Array:
        """Taps are pooled to one size. A few large values would drown the rest, hence the root."""
        if not self.taps:
            return outputs[-1]
        pooled = []
        for tap in outputs[-self.taps :]:
            while tap.shape[1:3] != outputs[-1].shape[1:3]:
                tap = nn.avg_pool(tap, (2, 2), (2, 2), "SAME", count_include_pad=False)
            pooled.append(tap)
        # Its slope at 0 stays finite.
        return jnp.sqrt(jnp.maximum(jnp.concatenate(pooled, axis=-1), 0) + 1e-3)


class ResNet18(_ResNet):
    """He et al. 2016, with basic blocks."""

    WEIGHTS = "timm/resnet18.a1_in1k"
    DEPTHS, LAYERS = (2, 2, 2, 2), ((64, 3), (64, 3))


class TorchvisionResNet18(ResNet18):
    """With torchvision's first weights, which take to fine-tuning far sooner than later ones."""

    WEIGHTS, FINE_TUNE = "timm/resnet18.tv_in1k", 4


class ResNet50(_ResNet):
    """He et al. 2016, with bottleneck blocks."""

    WEIGHTS = "timm/resnet50.a1_in1k"
    DEPTHS, LAYERS = (3, 4, 6, 3), ((64, 1), (64, 3), (256, 1))
