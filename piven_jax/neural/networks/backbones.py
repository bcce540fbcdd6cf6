"""Convolutional backbones: images [n, height, width, 3] in 0 to 1 -> feature maps [n, h, w, c].

Layers carry timm's names, with "_" for its ".", so that `pretrained` needs no table of them.
"""

from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from piven_jax.neural.networks.dense import cpu_barrier

_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)


def batch_norm(train: bool, dtype: Any = jnp.float32, name: str | None = None) -> nn.BatchNorm:
    """With PyTorch's constants, which pretrained weights assume. Statistics stay in float32."""
    return nn.BatchNorm(not train, momentum=0.9, epsilon=1e-5, dtype=dtype, name=name)


def convolution(
    filters: int, size: int, dtype: Any, name: str | None = None, *, stride: int = 1
) -> nn.Conv:
    """Padded evenly, as in PyTorch: "SAME" would pad a strided convolution on one side only."""
    return nn.Conv(
        filters,
        (size, size),
        stride,
        padding=size // 2,
        use_bias=False,
        kernel_init=nn.initializers.he_normal(),
        dtype=dtype,
        name=name,
    )


class Backbone(nn.Module):
    """What the backbones share.

    Attributes:
      stages: how many to keep. Earlier ones give finer maps of plainer features, for less work.
      dtype: of the arithmetic. Weights and the returned maps are float32.
    """

    STAGES: ClassVar[range]

    stages: int
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, images: jax.Array, train: bool = False) -> jax.Array:
        standardised = (images - _IMAGENET_MEAN) / _IMAGENET_STD
        return self.layers(standardised.astype(self.dtype), train).astype(jnp.float32)

    @nn.nowrap
    def layers(self, maps: jax.Array, train: bool) -> jax.Array:
        """The network itself."""
        raise NotImplementedError


class DenseNet(Backbone):
    """The paper's DenseNet of depth 13: growth 12, three layers a block, no bottleneck."""

    STAGES = range(4)

    @nn.nowrap
    def layers(self, maps: jax.Array, train: bool) -> jax.Array:
        def activate(maps: jax.Array) -> jax.Array:
            return nn.relu(batch_norm(train, self.dtype)(maps))

        maps = convolution(24, 3, self.dtype)(maps)
        for block in range(self.stages):
            if block:
                maps = convolution(maps.shape[-1], 1, self.dtype)(activate(maps))
                maps = nn.avg_pool(maps, (2, 2), (2, 2))
            for _ in range(3):
                maps = jnp.concatenate(
                    [maps, convolution(12, 3, self.dtype)(activate(maps))], axis=-1
                )
        return activate(maps)


class VGG16(Backbone):
    """The convolutions of VGG-16, with the pooling after each stage."""

    STAGES = range(1, 6)

    @nn.nowrap
    def layers(self, maps: jax.Array, train: bool) -> jax.Array:
        place = 0  # in PyTorch's one list of convolutions, activations and poolings
        for filters, depth in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))[: self.stages]:
            for _ in range(depth):
                conv = nn.Conv(
                    filters,
                    (3, 3),
                    kernel_init=nn.initializers.he_normal(),
                    dtype=self.dtype,
                    name=f"features_{place}",
                )
                maps, place = nn.relu(conv(maps)), place + 2
            if self.dtype == jnp.bfloat16:
                # Fused with the pooling, this convolution gives NaN on a CPU under JAX 0.12.1.
                maps = cpu_barrier(maps)
            maps, place = nn.max_pool(maps, (2, 2), (2, 2)), place + 1
        return maps


class _ResidualBlock(nn.Module):
    filters: int
    stride: int
    dtype: Any

    @nn.compact
    def __call__(self, maps: jax.Array, train: bool) -> jax.Array:
        branch = convolution(self.filters, 3, self.dtype, "conv1", stride=self.stride)(maps)
        branch = nn.relu(batch_norm(train, self.dtype, "bn1")(branch))
        branch = convolution(self.filters, 3, self.dtype, "conv2")(branch)
        branch = batch_norm(train, self.dtype, "bn2")(branch)
        if self.stride > 1:
            maps = convolution(self.filters, 1, self.dtype, "downsample_0", stride=self.stride)(
                maps
            )
            maps = batch_norm(train, self.dtype, "downsample_1")(maps)
        return nn.relu(maps + branch)


class ResNet18(Backbone):
    """ResNet-18 without its pooling and classifier.

    Attributes:
      taps: above 0, the maps of so many of the last blocks lie side by side, pooled to one size.
        Their square roots are taken, since a few large values would drown the rest.
    """

    STAGES = range(5)

    taps: int = 0

    @nn.nowrap
    def layers(self, maps: jax.Array, train: bool) -> jax.Array:
        maps = convolution(64, 7, self.dtype, "conv1", stride=2)(maps)
        maps = nn.relu(batch_norm(train, self.dtype, "bn1")(maps))
        maps = nn.max_pool(maps, (3, 3), (2, 2), ((1, 1), (1, 1)))
        outputs = [maps]
        for stage in range(self.stages):
            for block, stride in enumerate((2 if stage else 1, 1)):
                name = f"layer{stage + 1}_{block}"
                maps = _ResidualBlock(64 * 2**stage, stride, self.dtype, name=name)(maps, train)
                outputs.append(maps)
        if not self.taps:
            return maps
        pooled = []
        for tap in outputs[-self.taps :]:
            while tap.shape[1:3] != maps.shape[1:3]:
                tap = nn.avg_pool(tap, (2, 2), (2, 2), "SAME", count_include_pad=False)
            pooled.append(tap)
        return jnp.sqrt(jnp.concatenate(pooled, axis=-1) + 1e-3)  # Its slope at 0 stays finite.


BACKBONES: dict[str, type[Backbone]] = {"densenet": DenseNet, "vgg16": VGG16, "resnet18": ResNet18}
