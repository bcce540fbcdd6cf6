"""Convolutional networks on images.

    piven images --config=images:hc18 --workdir=runs/hc18

`images:imdb`, `images:utkface` and `images:bone_age` have the paper's settings, and want a GPU.
`images:folder` takes your own images. docs/reference/images.md has every field, and
docs/results/images.md the durations and scores.
"""

from typing import Any

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from piven_jax.configs.base import base_config
from piven_jax.core.errors import unknown
from piven_jax.learners import image_recipe

# Small trained convolutions on stored ResNet-18 features, which suits a CPU and few images. The
# numbers were chosen on HC18's validation subjects, which no split tests.
_TRANSFER = {
    "epochs": 45,
    "batch_size": 64,
    "learning_rate": 0.01,
    "weight_decay": 5e-4,
    "clip_norm": 1.0,
    "bound_bias": 2.0,
    "schedule": {"kind": "step", "epochs": 15, "factor": 0.3},
    "network": {
        **{"backbone": "resnet18", "stages": 3, "weights": "pretrained", "frozen": True},
        **{"convolutions": (48, 48), "hidden": (64,), "dropout": (0.0, 0.0)},
    },
    "tuned": image_recipe.TUNED,
}
_FACES: dict[str, Any] = {
    "num_splits": 5,
    "epochs": 90,
    "batch_size": 128,
    "learning_rate": 0.002,
    "weight_decay": 1e-4,
    "bound_bias": 5.0,
    "schedule": {"kind": "step", "epochs": 30, "factor": 0.1},
    "data": {"size": (64, 64)},
    "network": {"backbone": "densenet", "hidden": (128, 32), "dropout": (0.0, 0.2, 0.0)},
    "augmentation": {
        **{"flip": 0.5, "rotation": 20.0, "shear": 0.2, "shift": 0.2, "zoom": 0.2},
        "probability": 0.25,
    },
    "tuned": {method: {"beta": 0.1} for method in ("piven", "poo", "moi")},
}
_VARIANTS: dict[str, dict[str, Any]] = {
    "hc18": {
        **_TRANSFER,
        "num_splits": 5,
        "data": {
            "size": (81, 120),
            "validation_share": 0.15,
            "shared_validation": True,
            "views": 8,
        },
        # No zoom, which would change what is being measured.
        "augmentation": {"flip": 0.5, "rotation": 15.0, "shift": 0.08},
    },
    # No augmentation: only you know which changes to an image keep its target.
    "folder": {**_TRANSFER, "data": {"size": (128, 128), "views": 8}},
    "imdb": _FACES,
    "utkface": _FACES,
    "bone_age": {
        "epochs": 50,
        "batch_size": 100,
        "learning_rate": 0.001,  # as in the authors' program; the paper's 0.01 diverges
        "clip_norm": 1.0,  # or the rare, huge gradients of the coverage penalty drown the rest
        "bound_bias": 2.0,
        "schedule": {"kind": "plateau", "epochs": 10, "factor": 0.7},
        "data": {"size": (384, 384)},
        "network": {
            **{"backbone": "vgg16", "weights": "pretrained", "frozen": True},
            **{"pooling": "attention", "hidden": (1024,), "dropout": (0.5, 0.25)},
            "activation": "elu",
        },
        # The paper names these three and gives no amounts.
        "augmentation": {"flip": 0.5, "rotation": 5.0, "shift": 0.15},
    },
}


def _fields() -> ConfigDict:
    """Every field, with the values that the variants share."""
    config = base_config()
    config.dataset = placeholder(str)
    config.num_splits = 1
    config.calibration = placeholder(str)
    config.metrics = ()
    config.epochs = placeholder(int)
    config.batch_size = placeholder(int)
    config.learning_rate = placeholder(float)
    config.weight_decay = 0.0
    config.clip_norm = placeholder(float)
    config.bound_bias = 3.0
    config.optimizer = placeholder(str)
    config.aggregation = placeholder(str)
    config.loss = ConfigDict()
    config.tuned = ConfigDict()  # by method, the numbers of its loss that `loss` does not give
    config.schedule = {"kind": "step", "epochs": 1, "factor": 1.0}
    config.data = {
        "size": placeholder(tuple),
        "num_folds": 5,
        "validation_share": 0.2,
        "shared_validation": False,
        "views": 0,
        "skip_unreadable": False,
        "labels": placeholder(str),
        "folder": placeholder(str),
        "file_column": "file",
        "target_column": "target",
        "subject_column": placeholder(str),
        "split_column": placeholder(str),
    }
    config.network = {
        "backbone": placeholder(str),
        "stages": placeholder(int),
        "taps": 0,
        "weights": placeholder(str),
        "frozen": False,
        "fine_tune": 0,
        "fine_tune_rate": 0.1,
        "bfloat16": False,
        "convolutions": (),
        "pooling": "mean",
        "hidden": (),
        "dropout": (0.0,),
        "activation": "relu",
    }
    warps = dict.fromkeys(("flip", "rotation", "shear", "shift", "zoom"), 0.0)
    config.augmentation = {**warps, "probability": 1.0}
    return config


def get_config(dataset: str = "hc18") -> ConfigDict:
    """`images:DATASET`."""
    if dataset not in _VARIANTS:
        raise unknown("image config", dataset, _VARIANTS)
    config = _fields()
    config.update(ConfigDict({"dataset": dataset, **_VARIANTS[dataset]}))
    return config


def fit_config() -> ConfigDict:
    """What `piven fit --image` trains: a recipe, without the fields that flags set."""
    config = _fields()
    del config.dataset, config.num_splits, config.calibration, config.metrics, config.data
    config.data = {"size": placeholder(tuple), "views": placeholder(int)}
    config.schedule = {"kind": "step", "epochs": placeholder(int), "factor": 1.0}
    recipe = dict(image_recipe.OPTIONS)
    config.options = {name: recipe.pop(name) for name in ("refit_widths", "predicted_views")}
    config.update(ConfigDict({**recipe, "tuned": image_recipe.TUNED}))
    config.method, config.quality, config.num_folds = (
        image_recipe.METHOD,
        "default",
        placeholder(int),
    )
    return config
