"""TFDS builders, which check and resize every image once and keep the result in the cache."""

# TFDS has no types, so its metaclass's `skip_registration` looks like a stray argument.
# mypy: disable-error-code="call-arg"

import abc
import functools
import hashlib
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import tensorflow_datasets as tfds

from piven_jax.data.images import listings, pixels
from piven_jax.data.images.listings import Entry, FolderLabels
from piven_jax.errors import UserError
from piven_jax.files import cache_dir
from piven_jax.progress import progress_bar

SPLIT = "images"  # the only one: folds go by subject, which TFDS's slices cannot
_SHARD_BYTES = 2**26  # TFDS holds a shard in memory while it writes it


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


class LabelledImages(tfds.core.ShardBasedBuilder, skip_registration=True):
    """Images of one size with a target each, in the order of their label files.

    The dataset's metadata lists every example's labels, so that folds need read no image.
    """

    VERSION = tfds.core.Version("1.0.0")
    UNIT: ClassVar[str] = ""

    def __init__(self, size: tuple[int, int], skip_unreadable: bool = False) -> None:
        self._size, self._skip_unreadable = size, skip_unreadable
        key = hashlib.sha256(repr((self._sources(), skip_unreadable)).encode()).hexdigest()[:16]
        super().__init__(
            data_dir=cache_dir() / "tfds",
            config=tfds.core.BuilderConfig(name=f"{size[0]}x{size[1]}_{key}"),
            file_format="array_record",
        )

    @abc.abstractmethod
    def _sources(self) -> object:
        """Quick to find, and different whenever the raw files are."""

    @abc.abstractmethod
    def _entries(self) -> list[Entry]:
        """Every image that the label files list."""

    def _info(self) -> tfds.core.DatasetInfo:
        features = {
            "image": tfds.features.Image(shape=(*self._size, 3), encoding_format="png"),
            "target": tfds.features.Scalar(np.float32),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            description=self.__doc__,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("image", "target"),
            metadata=tfds.core.MetadataDict(),
            disable_shuffling=True,
        )

    def _shard_iterators_per_split(self, dl_manager: Any) -> dict[str, list[Callable[[], Any]]]:
        entries = self._entries()
        present = [entry for entry in entries if entry.read]
        missing = [f"{entry.name} is missing" for entry in entries if not entry.read]
        self._check(missing, len(present))
        self.info.metadata.update(
            {name: [] for name in ("row", "target", "subject", "is_test", "crc32")}, skipped=missing
        )
        length = max(1, _SHARD_BYTES // (3 * self._size[0] * self._size[1]))
        return {
            SPLIT: [
                functools.partial(self._shard, present, start, start + length)
                for start in range(0, len(present), length)
            ]
        }

    def _shard(self, entries: list[Entry], start: int, stop: int) -> Iterator[tuple[int, Any]]:
        listed, part = self.info.metadata, entries[start:stop]
        with (
            ThreadPoolExecutor(pixels.num_threads()) as pool,
            progress_bar(len(entries), "Preparing images", show=True) as bar,
        ):
            bar.update(start)
            for entry, (content, checksum) in zip(part, pool.map(self._png, part), strict=True):
                bar.update()
                if isinstance(content, str):
                    listed["skipped"].append(f"{entry.name} {content}")
                    continue
                for name in ("row", "target", "subject", "is_test"):
                    listed[name].append(getattr(entry, name))
                listed["crc32"].append(checksum)
                yield len(listed["row"]), {"image": content, "target": entry.target}
        self._check(listed["skipped"], len(listed["row"]) + len(entries[stop:]))

    def _png(self, entry: Entry) -> tuple[bytes | str, int]:
        """The resized image and the checksum of its pixels, or what is wrong with it."""
        assert entry.read is not None
        try:
            image = pixels.read(entry.read, self._size)
        except pixels.UnreadableImageError as problem:
            return str(problem), 0
        return pixels.encode(image), zlib.crc32(image.tobytes())

    def _check(self, problems: list[str], remaining: int) -> None:
        if not remaining:
            first = f": {problems[0]}" if problems else ""
            raise UserError(f"No listed image can be read{first}. Check the folder and the names.")
        if problems and not self._skip_unreadable:
            raise UserError(
                f"{pixels.list_problems(problems)}.\nPut that right, or leave such images out with "
                "--config.data.skip_unreadable=true."
            )


class _PublicImages(LabelledImages, skip_registration=True):
    @abc.abstractmethod
    def _folders(self) -> list[Path]:
        """Where the owners' files are."""

    def _sources(self) -> object:
        # Two levels see a new archive, label file or subfolder, without a walk over every image.
        tops = [path for folder in self._folders() for path in sorted(folder.iterdir())]
        below = [path for top in tops if top.is_dir() for path in sorted(top.iterdir())]
        return [(str(path), _stamp(path)) for path in tops + below]


class Hc18(_PublicImages, skip_registration=True):
    """Ultrasound images of fetal heads, and their circumference (van den Heuvel et al. 2018)."""

    UNIT = "mm"

    def _folders(self) -> list[Path]:
        return listings.hc18_folders()

    def _entries(self) -> list[Entry]:
        return listings.list_hc18(self._folders())


class BoneAge(_PublicImages, skip_registration=True):
    """X-rays of children's hands, and their bone age (RSNA 2017)."""

    UNIT = "months"

    def _folders(self) -> list[Path]:
        return listings.bone_age_folders()

    def _entries(self) -> list[Entry]:
        return listings.list_bone_age(self._folders())


class ImdbFaces(_PublicImages, skip_registration=True):
    """The face crops of IMDB-WIKI's IMDb part, and each person's age (Rothe et al.)."""

    UNIT = "years"
    PART = "imdb"

    def _folders(self) -> list[Path]:
        return listings.faces_folders(self.PART)

    def _entries(self) -> list[Entry]:
        return listings.list_faces(self.PART, self._folders())


class WikiFaces(ImdbFaces, skip_registration=True):
    """The face crops of IMDB-WIKI's Wikipedia part, and each person's age (Rothe et al.)."""

    PART = "wiki"


class OwnImages(LabelledImages, skip_registration=True):
    """A user's folder of images, with a table of their targets."""

    def __init__(
        self,
        source: FolderLabels,
        size: tuple[int, int],
        skip_unreadable: bool = False,
        note: Callable[[str], Any] = print,
    ) -> None:
        self._listed, self._paths = listings.list_folder(source, note)
        super().__init__(size, skip_unreadable)

    def _sources(self) -> object:
        return [
            (entry.name, path and (str(path.absolute()), _stamp(path)), entry.target, entry.subject)
            for entry, path in zip(self._listed, self._paths, strict=True)
        ]

    def _entries(self) -> list[Entry]:
        return self._listed


PUBLIC: dict[str, type[LabelledImages]] = {
    "hc18": Hc18,
    "bone_age": BoneAge,
    "imdb": ImdbFaces,
    "wiki": WikiFaces,
}
