"""What a model of images trains by default, in `piven fit --image` and `PivenRegressor(image=)`.

Its settings were chosen on validation images. docs/results/images.md has its scores.
"""

from typing import Any

METHOD = "beta_nll"
# The images are shifted and turned a little, and never flipped.
OPTIONS: dict[str, Any] = {
    "num_members": 1,
    "batch_size": 32,
    "learning_rate": 0.003,
    "weight_decay": 0.0,
    "clip_norm": 1.0,
    "bound_bias": 2.0,
    "refit_widths": True,
    "predicted_views": 3,
    "schedule": {"kind": "annealed", "factor": 0.01},
    "data": {"size": (128, 128)},
    "network": {
        **{"backbone": "resnet18_tv", "stages": 3, "weights": "pretrained", "frozen": True},
        **{"fine_tune": None, "fine_tune_rate": 0.3},  # None: as many as suit the backbone
        **{"convolutions": (48, 48), "hidden": (64,), "dropout": (0.0, 0.0)},
    },
    "augmentation": {"rotation": 10.0, "shift": 0.08},
}
# By method, the numbers of its loss that suit small batches of images.
TUNED: dict[str, Any] = {
    **{method: {"softness": 40.0} for method in ("qd", "qd_plus")},
    **{method: {"softness": 40.0, "beta": 0.1} for method in ("piven", "poo", "moi")},
}

STORE_BYTES = 1.4e9
_MOST_VIEWS = 8
_IMAGES_SEEN, _FEATURES_SEEN, _EPOCHS = 80_000, 800_000, (2, 30)
# From here on a fifth calibrates well, and one long training beats five short ones.
UNITS_FOR_SPLIT = 2000


def usual_epochs(images_an_epoch: int, trains_backbone: bool) -> int:
    """Fewer for more images, counted over all folds, so that the time of a fit levels off."""
    seen = _IMAGES_SEEN if trains_backbone else _FEATURES_SEEN
    return min(max(round(seen / images_an_epoch), _EPOCHS[0]), _EPOCHS[1])


def usual_views(num_images: int, bytes_a_view: int) -> int:
    """As many as `STORE_BYTES` has room for, and at least the image itself."""
    return min(max(int(STORE_BYTES / (num_images * bytes_a_view)), 1), _MOST_VIEWS)
