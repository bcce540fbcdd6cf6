"""A prepared dataset: its labels in memory, and its images on disk."""

import contextlib
import hashlib
import io
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import filelock
import numpy as np
import tensorflow_datasets as tfds

from piven_jax.data.images.builders import SPLIT, LabelledImages
from piven_jax.errors import UserError


class ImageSet(NamedTuple):
    """Labels of shape [n], and a way to read the images at any positions.

    Attributes:
      read: int [k] -> uint8 [k, height, width, 3].
      rows: each image's row in its label file.
      subjects: "" for an image that shares its subject with no other.
      is_test: the owners' test set; all false if there is none.
      checksums: of each image's pixels.
      skipped: what was wrong with each image that was left out.
      digest: of the pixels and labels, wherever their files lie.
    """

    read: Callable[[np.ndarray], np.ndarray]
    targets: np.ndarray
    rows: np.ndarray
    subjects: np.ndarray
    is_test: np.ndarray
    checksums: np.ndarray
    skipped: list[str]
    unit: str
    digest: str

    def units(self) -> np.ndarray:
        """Each image's subject. Without one, an image and its copies count as a subject."""
        named = zip(self.subjects, self.checksums, strict=True)
        return np.array([name or f"pixels {crc}" for name, crc in named], object)


def prepare(builder: LabelledImages) -> ImageSet:
    """Runs the builder unless the cache has its dataset, and opens that."""
    folder = Path(builder.data_dir).parent
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / ".lock"):
        for leftover in folder.glob("*incomplete*"):  # of a process that was killed
            shutil.rmtree(leftover)
        if builder.is_prepared():
            builder.info.read_from_directory(builder.data_dir)  # another process may just have
        else:
            tfds.disable_progress_bar()
            with contextlib.redirect_stdout(io.StringIO()):  # it announces a download
                builder.download_and_prepare(
                    download_config=tfds.download.DownloadConfig(try_download_gcs=False)
                )
    source, listed = builder.as_data_source(SPLIT), builder.info.metadata

    def read(positions: np.ndarray) -> np.ndarray:
        try:
            return np.stack(
                [example["image"] for example in source.__getitems__(positions.tolist())]
            )
        except (RuntimeError, OSError, IndexError) as error:
            raise UserError(
                f"The prepared images in {folder} are damaged. Delete that folder and run again."
            ) from error

    labels = [listed[name] for name in ("row", "target", "subject", "is_test", "crc32")]
    return ImageSet(
        read,
        targets=np.array(listed["target"], np.float64),
        rows=np.array(listed["row"]),
        subjects=np.array(listed["subject"], object),
        is_test=np.array(listed["is_test"], bool),
        checksums=np.array(listed["crc32"], np.uint32),
        skipped=listed["skipped"],
        unit=builder.UNIT,
        digest=hashlib.sha256(repr(labels).encode()).hexdigest()[:16],
    )
