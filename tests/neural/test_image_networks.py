import dataclasses

import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, special
from small_images import set_up, tiny, write_vgg16, write_weights

from piven_jax import losses
from piven_jax.core.errors import UserError
from piven_jax.data.images.pipeline import Source
from piven_jax.neural.methods import METHODS
from piven_jax.neural.networks.attention import AttentionPooling
from piven_jax.neural.networks.backbones import VGG16, DenseNet, ResNet18, ResNet50, batch_norm
from piven_jax.neural.networks.dinov2 import DINOv2
from piven_jax.neural.networks.image_network import Architecture
from piven_jax.neural.networks.pretrained import find_weights, load_weights
from piven_jax.neural.training import streaming
from piven_jax.neural.training.augmentation import Augmentation, augment, warp
from piven_jax.neural.training.image_programs import Programs
from piven_jax.neural.training.quantisation import dequantise, quantise, quantised_shape
from piven_jax.neural.training.schedules import Rates, Schedule

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.integers(0, 256, (23, 8, 8, 3), np.uint8)
TARGETS = RANDOM.normal(size=23).astype(np.float32)
STILL = {"augmentation__flip": 0, "augmentation__shift": 0, "network__dropout": "0,0"}


def setup(**fields):
    return set_up(tiny("unused", **fields))


def member(tree, number):
    return jax.tree.map(lambda array: np.asarray(array)[number], tree)


@pytest.fixture(scope="module")
def started():
    blueprint, course = setup(**STILL)
    programs = Programs(blueprint, {})
    return programs, streaming.first_progress(programs, course, seed=0, split=0)


# torchvision's counts less their classifiers; DenseNet's is summed from its description.
DENSE_INPUTS = [24 + 12 * layer for layer in range(9)]
DENSE_COUNT = 27 * 24 + sum(110 * c for c in DENSE_INPUTS) + 60 * 62 + 96 * 98 + 2 * 132


@pytest.mark.parametrize(
    ("backbone", "count", "shape"),
    [
        (ResNet18(4), 11_176_512, (2, 2, 512)),
        (ResNet18(4, taps=4), 11_176_512, (2, 2, 2 * 256 + 2 * 512)),
        (ResNet50(4), 23_508_032, (2, 2, 2048)),
        (DINOv2(4), 22_056_576 - 384, (4, 4, 384)),  # without its mask token
        (VGG16(5), 14_714_688, (2, 2, 512)),
        (DenseNet(3), DENSE_COUNT, (16, 16, 132)),
    ],
)
def test_backbones_have_their_published_sizes(backbone, count, shape):
    images = np.zeros((1, 64, 64, 3), np.float32)
    maps, variables = jax.eval_shape(backbone.init_with_output, jax.random.key(0), images)
    assert sum(array.size for array in jax.tree.leaves(variables["params"])) == count
    assert maps.shape[1:] == shape


def test_loaded_vgg_weights_compute_what_pytorch_would(tmp_path):
    tensors = write_vgg16(path := tmp_path / "vgg.safetensors", stages=1)
    maps = (IMAGES[:2] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    for place in (0, 2):
        padded = np.pad(maps, ((0, 0), (1, 1), (1, 1), (0, 0)))
        windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(1, 2))
        maps = np.einsum("nhwiyx,oiyx->nhwo", windows, tensors[f"features.{place}.weight"])
        maps = np.maximum(maps + tensors[f"features.{place}.bias"], 0)
    expected = maps.reshape(2, 4, 2, 4, 2, 64).max((2, 4))
    variables = load_weights(VGG16(1), str(path))
    for bfloat16, (least, most) in {False: (0, 1e-4), True: (1e-4, 0.1)}.items():
        backbone = Architecture("vgg16", 1, bfloat16=bfloat16).make_backbone()
        ours = jax.jit(backbone.apply)(variables, np.float32(IMAGES[:2] / 255))
        assert ours.dtype == np.float32 and least <= np.abs(ours - expected).max() < most


# From timm 1.0.32 and Transformers 5.27 with the same made-up tensors and the same image.
@pytest.mark.parametrize(
    ("name", "stages", "expected"),
    [
        ("resnet18", 2, [1.3101, 1.6077, 1.8568, 1.9294, 1.8663, 1.6971]),
        ("resnet50", 2, [1.4670, 1.8166, 1.8712, 2.0359, 1.9963, 1.6108]),
        ("dinov2", 1, [1.1567, -0.5590, 0.2825, -0.3642, -1.0603, -1.3024]),
    ],
)
def test_a_backbone_cut_in_two_computes_what_its_owners_code_does(name, stages, expected, tmp_path):
    design = Architecture(name, stages, weights="made up", frozen=True, fine_tune=1)
    whole = design.make_backbone()
    variables = load_weights(whole, write_weights(tmp_path / "w.safetensors", whole))

    @jax.jit
    def both(variables, image):
        shared = design.shared_backbone().apply(variables, image)
        return design.make_backbone(start=-1).apply(variables, shared)

    (maps,) = np.asarray(both(variables, np.float32(np.random.RandomState(0).rand(1, 30, 44, 3))))
    ours = maps[..., 5].ravel() if name == "dinov2" else maps[-1].mean(axis=-1)
    np.testing.assert_allclose(ours, expected, atol=2e-4)


def test_fine_tuning_trains_the_last_block_alone_and_more_slowly(tmp_path):
    tensors = write_vgg16(path := tmp_path / "vgg.safetensors", stages=2)
    network = {"backbone": "vgg16", "stages": 2, "weights": path, "frozen": True, "fine_tune": 1}
    fields = {f"network__{name}": value for name, value in network.items()}
    blueprint, course = setup(num_members=1, **STILL, **fields)
    programs = Programs(blueprint, blueprint.load_pretrained())
    before = streaming.first_progress(programs, course, 0, 0).state
    state, rates, targets = programs.replicate((before, np.float32([0.01]), TARGETS[:10]))
    stored = programs.shard(np.asarray(programs.features(IMAGES[:10])))
    after = programs.step(state, programs.frozen, rates, stored, targets).members.params
    assert set(after["backbone"]) == {"features_5", "features_7"}
    # Adam's first step is as long as the learning rate.
    moved = after["backbone"]["features_7"]["bias"][0] - tensors["features.7.bias"]
    assert np.abs(moved).max() == pytest.approx(0.1 * 0.01, rel=0.01)
    moved = after["Dense_0"]["bias"] - before.members.params["Dense_0"]["bias"]
    assert np.abs(moved).max() == pytest.approx(0.01, rel=0.01)
    with pytest.raises(UserError, match="fine_tune must be from 0 to 1"):
        setup(**fields | {"network__fine_tune": 2})


@given(st.integers(0, 100), st.integers(-20, 20))
def test_stored_maps_keep_each_channel_of_each_image_to_eight_bits(seed, power):
    random = np.random.default_rng(seed)
    scales = 10.0 ** (power + random.integers(-3, 3, (2, 1, 1, 5)))
    maps = np.float32(random.normal(size=(2, 3, 4, 5)) * scales)
    maps[0, ..., 0] = maps[0, 0, 0, 0]
    stored = jax.jit(quantise)(maps)
    assert (stored.dtype, stored.shape[1:]) == (np.int8, quantised_shape(maps.shape[1:]))
    errors = np.abs(jax.jit(dequantise, static_argnums=1)(stored, maps.shape[1:]) - maps)
    assert (errors.max((1, 2)) <= np.ptp(maps, (1, 2)) / 500).all()


def test_wrong_weights_are_named(tmp_path):
    write_vgg16(path := tmp_path / "vgg.safetensors", stages=1)
    with pytest.raises(UserError, match=r"features\.5\.bias is missing"):
        load_weights(VGG16(2), str(path))
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(UserError, match="damaged"):
        load_weights(VGG16(1), str(path))
    with pytest.raises(UserError, match="no weights file"):
        load_weights(VGG16(1), str(tmp_path / "other.safetensors"))


def test_a_name_goes_to_the_hub_and_a_failure_says_what_to_fetch(tmp_path, monkeypatch):
    def download(name, file):
        if name != "owner/model":
            raise ConnectionError
        return str(tmp_path / file)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    with pytest.raises(UserError, match="PIVEN_OFFLINE is set"):
        find_weights("owner/model")
    monkeypatch.delenv("PIVEN_OFFLINE")
    assert find_weights("owner/model") == tmp_path / "model.safetensors"
    with pytest.raises(UserError, match=r"owner/other/resolve/main/model\.safetensors"):
        find_weights("owner/other")


def test_fine_tuning_starts_every_member_from_the_pretrained_weights(tmp_path):
    tensors = write_vgg16(path := tmp_path / "vgg.safetensors", stages=1)
    blueprint, course = setup(network__backbone="vgg16", network__stages=1, network__weights=path)
    programs = Programs(blueprint, load_weights(VGG16(1), str(path)))
    params = streaming.first_progress(programs, course, 0, 0).state.members.params
    biases = params["backbone"]["features_2"]["bias"]
    np.testing.assert_array_equal(biases, [tensors["features.2.bias"]] * 2)
    assert not np.array_equal(*params["Dense_0"]["kernel"])


def test_taps_are_the_roots_of_earlier_maps_pooled_to_the_last():
    images = np.float32(RANDOM.random((1, 12, 12, 3)))
    shapes = jax.eval_shape(ResNet18(2).init, jax.random.key(0), images)
    variables = jax.tree.map(lambda a: np.float32(0.02 * RANDOM.random(a.shape)), shapes)
    backbones = ResNet18(1), ResNet18(2), ResNet18(2, taps=3)
    early, last, tapped = jax.jit(lambda v: [it.apply(v, images) for it in backbones])(variables)
    np.testing.assert_allclose(tapped[..., -128:] ** 2, last + 1e-3, rtol=1e-4)
    for cell, cells in {0: slice(2), 1: slice(2, 3)}.items():  # Three columns pool to two.
        mean = np.mean(early[0, cells, cells], axis=(0, 1))
        np.testing.assert_allclose(tapped[0, cell, cell, :64] ** 2, mean + 1e-3, rtol=1e-4)


@pytest.mark.parametrize(("backbone", "side"), [("vgg16", 8), ("densenet", 1), ("dinov2", 13)])
def test_images_that_are_too_small_are_refused(backbone, side):
    with pytest.raises(UserError, match="too small"):
        Architecture(backbone).map_shape((side, side))


def test_attention_is_a_weighted_mean():
    maps = np.broadcast_to(np.float32([1, -2, 3]), (2, 4, 4, 3))
    pool = jax.jit(lambda key: AttentionPooling().init_with_output(key, maps, False)[0])
    np.testing.assert_allclose(pool(jax.random.key(0)), maps[:, 0, 0], rtol=1e-4)


def test_attention_normalises_as_flax_does():
    maps, pooling = np.float32(RANDOM.normal(3, 2, (6, 2, 3, 5))), AttentionPooling()
    shapes = jax.eval_shape(lambda: pooling.init(jax.random.key(0), maps, False))
    variables = jax.tree.map(lambda it: np.float32(RANDOM.uniform(0.1, 0.3, it.shape)), shapes)
    own = variables["params"]
    for train in (False, True):
        norm = {name: layers["BatchNorm_0"] for name, layers in variables.items()}
        normed, expected = batch_norm(train).apply(norm, maps, mutable="batch_stats")
        hidden = np.asarray(normed)
        for name in ("Dense_1", "Dense_0"):
            hidden = np.maximum(hidden @ own[name]["kernel"] + own[name]["bias"], 0)
        weights = special.expit((hidden * own["kernel"]).sum(-1, keepdims=True) + own["bias"])
        pooled, changed = pooling.apply(variables, maps, train, mutable="batch_stats")
        means = (weights * normed).sum((1, 2)) / weights.sum((1, 2))
        np.testing.assert_allclose(pooled, means, atol=1e-5)
        for name, values in expected["batch_stats"].items():
            np.testing.assert_allclose(changed["batch_stats"]["BatchNorm_0"][name], values, 1e-5)


def test_a_warp_agrees_with_scipy():
    image = np.float32(RANDOM.random((9, 12, 1)))
    matrix, offset, centre = np.array([[0.9, -0.3], [0.4, 1.1]]), np.array([1.5, -2]), [4, 5.5]
    expected = ndimage.affine_transform(
        image[..., 0], matrix, offset + centre - matrix @ centre, order=1, mode="nearest"
    )
    np.testing.assert_allclose(jax.jit(warp)(image, matrix, offset)[..., 0], expected, atol=1e-5)


def test_flips_and_warps_happen_as_often_as_asked():
    images = np.broadcast_to(np.float32(IMAGES[0]), (2000, 8, 8, 3))
    settings = Augmentation(0.5, rotation=20, shear=0.2, shift=0.2, zoom=0.2, probability=0.25)
    changed = np.asarray(jax.jit(augment, static_argnums=2)(jax.random.key(0), images, settings))
    for unwarped in (images, images[:, :, ::-1]):
        share = np.isclose(changed, unwarped, atol=1e-3).all((1, 2, 3)).mean()
        assert share == pytest.approx(0.5 * 0.75**4, abs=0.025)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("step", [8, 4, 4, 2, 2, 1]),
        ("plateau", [8, 8, 8, 8, 4, 4]),
        ("annealed", [6, 4, 4, 4, 4, 4]),
    ],
)
def test_schedules(kind, expected):
    rates, seen = Rates(np.array([8.0]), np.array([0])), []
    for improved in (True, False, True, False, False, False):
        rates = Schedule(kind, 2, 0.5).after_epoch(rates, np.array([improved]))
        seen.append(rates.rate[0])
    assert seen == pytest.approx(expected)


def test_an_annealed_rate_warms_up_and_then_follows_a_cosine_step_by_step():
    schedule, rates, seen = Schedule("annealed", 4, 0.01), Rates(np.array([8.0]), np.array([0])), []
    for _ in range(5):
        seen += [schedule.during_epoch(rates, step / 25)[0] for step in range(1, 26)]
        rates = schedule.after_epoch(rates, np.array([True]))
    steps = np.arange(1, 126)
    expected = optax.cosine_decay_schedule(8.0, 100, 0.01)(steps) * np.minimum(steps / 5, 1)
    np.testing.assert_allclose(seen, expected, rtol=1e-4)


def test_a_sharded_padded_step_follows_the_gradient_of_the_whole_batch(started):
    programs, progress = started
    padded = programs.shard(np.concatenate([IMAGES[:9], IMAGES[20:21]]))
    assert len(padded.addressable_shards) == 2
    state, rates, targets = programs.replicate((progress.state, np.float32([0.1] * 2), TARGETS[:9]))
    after = programs.step(state, programs.frozen, rates, padded, targets).members

    def loss(params, statistics):
        out, changed = programs.blueprint.network.apply(
            {"params": params, "batch_stats": statistics},
            IMAGES[:9] / np.float32(255),
            train=True,
            mutable=["batch_stats"],
        )
        interval = losses.piven_interval(out["lower"], out["upper"], jax.nn.sigmoid(out["share"]))
        return losses.piven_loss(interval, TARGETS[:9]), changed["batch_stats"]

    gradient = jax.jit(jax.grad(loss, has_aux=True))
    for number in range(2):
        before, now = member(progress.state.members, number), member(after, number)
        grads, statistics = gradient(before.params, before.model_state)
        flat = np.concatenate([np.ravel(array) for array in jax.tree.leaves(grads)])
        moment = optax.tree.get(now.opt_state, "mu")
        np.testing.assert_allclose(moment, 0.1 * flat, rtol=1e-3, atol=1e-6)
        jax.tree.map(
            lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), now.model_state, statistics
        )


def test_evaluation_counts_every_image_once(started):
    programs, progress = started
    examples = streaming.Examples(Source(lambda at, views: IMAGES[at]), np.arange(23), TARGETS)
    (outputs,), (scores,) = streaming.evaluate(programs, [progress.best.variables], examples, 9)
    apply = jax.jit(programs.blueprint.network.apply)
    expected = jax.device_get(apply(member(progress.best.variables, 1), IMAGES / np.float32(255)))
    np.testing.assert_allclose(outputs["upper"][1], expected["upper"], atol=1e-5)
    inside = (expected["lower"] <= TARGETS) & (expected["upper"] >= TARGETS)
    width = (expected["upper"] - expected["lower"]).mean()
    np.testing.assert_allclose(scores[1, 2:], [width, inside.mean()], rtol=1e-5)


@pytest.mark.parametrize("name", [name for name in METHODS if not METHODS[name].wrap])
def test_every_method_takes_a_step(name):
    """On stored features, with the smallest of networks. DE's adversarial step is on."""
    fields = {"loss__perturbation": 0.01} if name == "deep_ensemble" else {}
    blueprint, course = setup(method=name, num_members=1, **fields)
    design = Architecture("densenet", 0, weights="unused", frozen=True)
    blueprint = dataclasses.replace(blueprint, network=blueprint.network.clone(architecture=design))
    shapes = jax.eval_shape(design.make_backbone().init, jax.random.key(0), IMAGES / 255)
    programs = Programs(blueprint, jax.tree.map(lambda a: np.ones(a.shape, a.dtype), shapes))
    before = streaming.first_progress(programs, course, 0, 0).state
    maps = programs.shard(np.float32(RANDOM.normal(size=(10, 1, 1, 24))))
    state, rates, targets = programs.replicate((before, np.float32([1e-4]), TARGETS[:10]))
    first = programs.step(state, programs.frozen, rates, maps, targets)
    first_loss = float(first.totals[0, 0])
    second = programs.step(first, programs.frozen, rates, maps, targets)
    assert float(second.totals[0, 0]) - first_loss < first_loss


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("epochs", 0),
        ("batch_size", 1),
        ("num_members", 1000),
        ("learning_rate", "nan"),
        ("weight_decay", -1),
        ("aggregation", "snm"),
        ("loss.gamma", 1),
        ("schedule.kind", "cosine"),
        ("data.size", "64"),
        ("data.validation_share", 1),
        ("network.backbone", "resnet51"),
        ("network.fine_tune_rate", 0),
        ("network.dropout", "0.5"),
        ("network.frozen", "true"),
        ("augmentation.flip", 2),
    ],
)
def test_a_bad_setting_is_named(field, value):
    with pytest.raises(UserError, match=field.removeprefix("loss.")):
        setup(**{field: value})
