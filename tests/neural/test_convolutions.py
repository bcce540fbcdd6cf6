import jax
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from piven_jax.neural.networks.convolutions import convolution


def in_numpy(maps, kernel, cotangent, stride):
    """The outputs, and the gradients of their product with the cotangent."""
    size, edge = len(kernel), len(kernel) // 2
    padded = np.pad(np.float64(maps), ((0, 0), (edge, edge), (edge, edge), (0, 0)))
    outputs, of_maps, of_kernel = 0, np.zeros(padded.shape), np.zeros(kernel.shape)
    _, height, width, _ = maps.shape
    for y, x in np.ndindex(size, size):
        place = np.s_[:, y : y + height : stride, x : x + width : stride]
        outputs += padded[place] @ kernel[y, x]
        of_maps[place] += cotangent @ kernel[y, x].T
        of_kernel[y, x] = np.einsum("nhwc,nhwf->cf", padded[place], cotangent)
    return outputs, of_maps[:, edge : edge + height, edge : edge + width], of_kernel


@pytest.mark.parametrize(
    ("size", "stride", "channels", "filters"),
    [(3, 1, 64, 65), (3, 1, 24, 12), (3, 1, 3, 8), (3, 2, 9, 8), (1, 2, 9, 8), (7, 2, 3, 8)],
)
@settings(max_examples=1)
@example(9, 7)  # in tiles of 4, with some left over
@example(3, 6)
@given(st.integers(1, 12), st.integers(1, 12))
def test_each_way_to_convolve_gives_the_sums_and_their_gradients(
    size, stride, channels, filters, height, width
):
    random, layer = np.random.default_rng(0), convolution(filters, size, "float32", stride=stride)
    maps = random.standard_normal((2, height, width, channels), np.float32)
    kernel = random.standard_normal((size, size, channels, filters), np.float32)
    cotangent = random.standard_normal((*maps[:, ::stride, ::stride].shape[:3], filters), "f")

    @jax.jit
    def ours(*inputs):
        outputs, back = jax.vjp(lambda x, k: layer.apply({"params": {"kernel": k}}, x), *inputs)
        return outputs, *back(cotangent)

    expected = in_numpy(maps, kernel, cotangent, stride)
    for found, right in zip(ours(maps, kernel), expected, strict=True):
        np.testing.assert_allclose(found, right, atol=2e-5 * np.abs(right).max())
