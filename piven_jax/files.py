"""Where files live, and how to write one without ever leaving half of it."""

import contextlib
import csv
import json
import math
import os
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from numpy.typing import ArrayLike

from piven_jax.errors import UserError


def cache_dir() -> Path:
    """The folder for downloads, prepared datasets and compiled programs."""
    folder = os.environ.get("PIVEN_CACHE_DIR") or platformdirs.user_cache_dir("piven-jax")
    return Path(folder).expanduser().absolute()


def data_dir() -> Path | None:
    """The user's folder of raw data, which may be read-only, if one is named."""
    folder = os.environ.get("PIVEN_DATA_DIR")
    return Path(folder).expanduser().absolute() if folder else None


def is_offline() -> bool:
    """Whether the user has forbidden downloads."""
    return os.environ.get("PIVEN_OFFLINE", "") not in ("", "0")


@contextlib.contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yields a path to write to, with the same suffix, which becomes `path` on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{uuid.uuid4().hex[:8]}{path.suffix}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Writes UTF-8 atomically."""
    with atomic_path(path) as partial:
        partial.write_text(text, encoding="utf-8")


def to_json(value: Any) -> Any:
    """`value` in JSON's own types. NaN and infinity, which JSON lacks, become None."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under dotted names, such as "loss.beta"."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        nested = isinstance(value, Mapping)
        flat |= flatten(value, f"{prefix}{name}.") if nested else {prefix + name: value}
    return flat


def write_json(path: Path, value: Any) -> None:
    """Writes strict JSON atomically."""
    write_text(path, json.dumps(to_json(value), indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Reads a JSON object, naming the file if it is anything else."""
    try:
        value = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}. Restore it or run again.") from error
    if not isinstance(value, dict):
        raise UserError(f"{path} was not written by piven. Name another folder.")
    return value


def write_columns(path: Path, columns: Mapping[str, ArrayLike]) -> None:
    """Writes equally long columns of our own numbers and names as CSV, atomically."""
    with atomic_path(path) as partial, partial.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(columns)
        writer.writerows(zip(*(np.asarray(c).tolist() for c in columns.values()), strict=True))
