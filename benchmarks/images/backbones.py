"""Checks the pretrained backbones against their owners' code: timm, and Transformers for DINOv2.

    pip install torch timm transformers
    python -m benchmarks.images.backbones

If PyTorch lives in another environment, name that one's interpreter as the argument.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

WEIGHTS = {
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet18_tv": "timm/resnet18.tv_in1k",
    "resnet50": "timm/resnet50.a1_in1k",
    "vgg16": "timm/vgg16.tv_in1k",
    "dinov2": "facebook/dinov2-small",
}
SIZES = ((224, 224), (81, 120))  # Odd sides show any difference in padding.
TOLERANCE = 1e-4  # of the largest value


def images_of(size: tuple[int, int]) -> np.ndarray:
    return np.random.RandomState(0).rand(2, *size, 3).astype(np.float32)


def write_owners_maps(path: str) -> None:
    import timm
    import torch
    import transformers
    from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

    maps = {}
    torch.set_grad_enabled(False)
    for name, weights in WEIGHTS.items():
        if name == "dinov2":
            model = transformers.Dinov2Model.from_pretrained(weights).eval()
        else:
            model = timm.create_model(f"hf_hub:{weights}", pretrained=True).eval()
        for size in SIZES:
            standardised = (images_of(size) - IMAGENET_DEFAULT_MEAN) / IMAGENET_DEFAULT_STD
            inputs = torch.from_numpy(np.float32(standardised)).permute(0, 3, 1, 2)
            if name == "dinov2":
                patches = model(inputs).last_hidden_state[:, 1:]
                theirs = patches.unflatten(1, [side // 14 for side in size])
            else:
                theirs = model.forward_features(inputs).permute(0, 2, 3, 1)
            maps[f"{name} {size}"] = theirs.numpy()
    np.savez(path, **maps)
    print(*(f"{it.__name__} {it.__version__}" for it in (torch, timm, transformers)), sep=", ")


def main(python: str = sys.executable) -> None:
    import jax

    from piven_jax.neural.networks.image_network import PRETRAINED, Architecture
    from piven_jax.neural.networks.pretrained import load_weights

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "maps.npz")
        subprocess.run([python, __file__, "--owners", path], check=True)
        expected = dict(np.load(path))
    for name in WEIGHTS:
        design = Architecture(name, weights=PRETRAINED)
        variables = load_weights(backbone := design.make_backbone(), str(design.weights))
        for size in SIZES:
            with jax.default_matmul_precision("highest"):
                ours = jax.jit(backbone.apply)(variables, images_of(size))
            theirs = expected[f"{name} {size}"]
            gap, top = np.abs(ours - theirs).max(), np.abs(theirs).max()
            print(f"{name} at {size}: largest difference {gap:.1e}, in maps of up to {top:.1f}")
            if not gap < TOLERANCE * top:
                sys.exit(f"The difference is above {TOLERANCE} of that.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--owners"]:
        write_owners_maps(sys.argv[2])
    else:
        main(*sys.argv[1:])
