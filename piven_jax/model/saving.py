"""The model folder: JSON and NumPy arrays, versioned, checksummed and written all at once."""

import contextlib
import dataclasses
import hashlib
import os
import shutil
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from piven_jax import __version__
from piven_jax.conformal import Calibration
from piven_jax.data.tables.schema import Schema
from piven_jax.errors import UserError
from piven_jax.files import read_json, write_json
from piven_jax.learners.predictors import Learner, predictor_type
from piven_jax.model.model import Limits, Model, Roles, Seen

FORMAT = "piven-model"
FORMAT_VERSION = 1
MANIFEST, PREDICTOR, CALIBRATION = "model.json", "predictor.npz", "calibration.npz"
REPORT, RESULTS = "report.html", "held_out.json"


def check_destination(folder: Path, overwrite: bool) -> None:
    """Refuses a place that `new_folder` would refuse, so that it can be done before the work."""
    place = folder.resolve()
    if place == Path.cwd() or place.is_mount():
        raise UserError(f"A model needs a folder of its own. Name one such as {folder / 'model'}.")
    parent = next(parent for parent in place.parents if parent.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise UserError(f"Cannot write {folder}: {parent} is not a writable folder. Name another.")
    if not place.exists() or (place.is_dir() and not any(place.iterdir())):
        return
    if not any((place / name).is_file() for name in (PREDICTOR, CALIBRATION)):
        raise UserError(f"{folder} exists and is not a model folder. Name a new or empty folder.")
    if not overwrite:
        raise UserError(
            f"{folder} already holds a model. Name another folder, or pass --overwrite "
            "(in Python, overwrite=True)."
        )


@contextlib.contextmanager
def new_folder(folder: Path, *, overwrite: bool = False) -> Iterator[Path]:
    """Yields an empty folder to fill, which becomes `folder` on success.

    When it replaces a model, any files of the user's that lay beside that model are kept.
    """
    check_destination(folder, overwrite)
    place, tag = folder.resolve(), uuid.uuid4().hex[:8]
    partial, old = place.with_name(f".partial-{tag}"), place.with_name(f"{place.name}.old-{tag}")
    partial.mkdir(parents=True)
    try:
        yield partial
        check_destination(folder, overwrite)  # Another process may have got there meanwhile.
        if overwrite and place.exists():
            place.rename(old)
        elif place.exists():
            place.rmdir()
        partial.rename(place)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        if old.exists() and not place.exists():
            old.rename(place)
    if old.exists():
        for path in list(old.iterdir()):
            if path.name not in (MANIFEST, PREDICTOR, CALIBRATION, REPORT, RESULTS):
                path.rename(place / path.name)
        shutil.rmtree(old)


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_model(model: Model, folder: Path) -> None:
    """Writes the model's files into a folder from `new_folder`."""
    calibration = model.calibration or Calibration(np.empty(0), model.floor)
    groups = calibration.group_scores
    arrays: dict[str, Any] = model.predictor.to_arrays()
    np.savez(folder / PREDICTOR, **arrays)
    np.savez(
        folder / CALIBRATION,
        scores=calibration.scores,
        group_scores=np.concatenate([np.empty(0), *groups.values()]),
        seen_rows=model.seen.rows,
        seen_subjects=model.seen.subjects,
    )
    manifest = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "piven_jax": __version__,
        "learner": dataclasses.asdict(model.predictor.learner),
        "roles": dataclasses.asdict(model.roles),
        "limits": dataclasses.asdict(model.limits),
        "calibrated_by": model.calibrated_by,
        "floor": model.floor,
        "group_sizes": [[name, len(scores)] for name, scores in groups.items()],
        "repeats_by_chance": model.seen.by_chance,
        "num_features": len(model.schema.feature_names),
        "schema": model.schema.to_json(),
        "sha256": {name: _checksum(folder / name) for name in (PREDICTOR, CALIBRATION)},
    }
    write_json(folder / MANIFEST, manifest)


def save_model(model: Model, folder: Path, *, overwrite: bool = False) -> None:
    """Writes a model folder, whole or not at all."""
    with new_folder(folder, overwrite=overwrite) as partial:
        write_model(model, partial)


def load_model(folder: Path, *, trust_method: str | None = None) -> Model:
    """Reads a model folder. Nothing in it is run.

    Args:
      trust_method: the "module:name" that the model may import, if its method is from outside.
    """
    if not (folder / MANIFEST).is_file():
        raise UserError(f"{folder} has no {MANIFEST}. Name a folder that `piven fit` wrote.")
    manifest = read_json(folder / MANIFEST)
    if manifest.get("format") != FORMAT:
        raise UserError(f"{folder / MANIFEST} was not written by piven. Name another folder.")
    if (version := manifest.get("format_version")) != FORMAT_VERSION:
        raise UserError(
            f"{folder} has format {version!r}, and piven-jax {__version__} reads format "
            f"{FORMAT_VERSION}. Upgrade piven-jax, or fit again."
        )
    try:
        return _from_manifest(folder, manifest, trust_method)
    except UserError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise _damaged(folder, f"{type(error).__name__}: {error}") from error


def _damaged(folder: Path, cause: str) -> UserError:
    return UserError(f"The model in {folder} is damaged ({cause}). Copy it again, or fit again.")


def _read_arrays(folder: Path, name: str, manifest: dict[str, Any]) -> dict[str, np.ndarray]:
    if not (folder / name).is_file():
        raise _damaged(folder, f"{name} is missing")
    if _checksum(folder / name) != manifest["sha256"][name]:
        raise _damaged(folder, f"{name} has changed since it was written")
    with np.load(folder / name, allow_pickle=False) as arrays:
        return dict(arrays)


def _from_manifest(folder: Path, manifest: dict[str, Any], trust_method: str | None) -> Model:
    learner = Learner(**manifest["learner"])
    if ":" in learner.method and learner.method != trust_method:
        raise UserError(
            f"The model in {folder} would import and run the method {learner.method!r}. If you "
            "trust that code, give its name as --trust_method (in Python, trust_method=)."
        )
    stored, floor = _read_arrays(folder, CALIBRATION, manifest), float(manifest["floor"])
    groups, start = {}, 0
    for name, size in manifest["group_sizes"]:
        groups[name] = stored["group_scores"][start : start + size]
        start += size
    calibrated = manifest["calibrated_by"] != "none"
    if not floor > 0 or start != len(stored["group_scores"]):
        raise _damaged(folder, f"{MANIFEST} does not match {CALIBRATION}")
    arrays, schema = _read_arrays(folder, PREDICTOR, manifest), Schema.from_json(manifest["schema"])
    if len(schema.feature_names) != manifest["num_features"]:
        raise _damaged(folder, f"{MANIFEST} does not list the columns that were learned")
    return Model(
        schema,
        Roles(**{**manifest["roles"], "ids": tuple(manifest["roles"]["ids"])}),
        Limits(**manifest["limits"]),
        predictor_type(learner.method).from_arrays(learner, arrays),
        Seen(stored["seen_rows"], stored["seen_subjects"], float(manifest["repeats_by_chance"])),
        floor,
        manifest["calibrated_by"],
        Calibration(stored["scores"], floor, groups) if calibrated else None,
    )
