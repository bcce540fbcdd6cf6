"""A user's image files: finding them, and the encoder that reads those which a table names."""

import dataclasses
import functools
import os
import unicodedata
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from piven_jax.core.errors import UserError
from piven_jax.core.progress import progress_bar
from piven_jax.core.rows import Inputs
from piven_jax.core.runtime import available_cores
from piven_jax.data.images import pixels
from piven_jax.data.tables.columns import Column
from piven_jax.data.tables.options import ReadOptions
from piven_jax.data.tables.schema import Encoded, Schema
from piven_jax.data.tables.table import Table, as_table, from_frame, list_names

CHECKSUM_FEATURES = 2


class Images(NamedTuple):
    """Some images of a collection. A frozen backbone's features are stored for all of it.

    Attributes:
      read: positions in the collection [k] -> uint8 [k, height, width, 3].
      checksums: of the pixels of each image in the collection.
      positions: which of them these are.
    """

    read: Callable[[np.ndarray], np.ndarray]
    checksums: np.ndarray
    positions: np.ndarray

    def take(self, rows: np.ndarray) -> "Images":
        """The images at these places among `positions`."""
        return self._replace(positions=self.positions[rows])

    def encoded(self, others: Encoded | None = None) -> Encoded:
        """The checksums' halves follow the `others`' features, so that copies are found."""
        others = others or Encoded(np.empty((len(self.positions), 0)), np.empty(0, bool), {}, ())
        halves = np.divmod(self.checksums[self.positions], 2**16)
        return others._replace(
            features=np.column_stack([others.features, *halves]),
            categorical=np.append(others.categorical, [False] * CHECKSUM_FEATURES),
            images=self,
        )


def other_columns(inputs: Inputs) -> tuple[np.ndarray, np.ndarray]:
    """The features of the columns beside the images, and which of them are categories."""
    return inputs.features[:, :-CHECKSUM_FEATURES], inputs.categorical[:-CHECKSUM_FEATURES]


def find_file(folder: Path, name: str) -> Path | None:
    """Windows writes backslashes, and macOS stores an accent apart from its letter."""
    spelt = name.replace("\\", "/")
    spellings = [name, spelt, *(unicodedata.normalize(form, spelt) for form in ("NFC", "NFD"))]
    # Unlike `Path.is_file`, this takes a name that is too long for a file as a missing one.
    return next(filter(os.path.isfile, (folder / spelling for spelling in spellings)), None)


class _File(NamedTuple):
    """An image to read at a size. Its stamp tells whether the file has changed since."""

    path: Path
    stamp: tuple[int, int]
    size: tuple[int, int]


class _Reader:
    """Remembers each file's checksum or problem, and the pixels of as many as it has room for."""

    def __init__(self) -> None:
        self.checked: dict[_File | None, int | str] = {None: "is missing"}
        self._kept: dict[_File, np.ndarray] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Reader, ()  # A copy of a model must not carry images.

    def read(self, file: _File) -> np.ndarray:
        if (image := self._kept.get(file)) is None:
            image = pixels.read(file.path.read_bytes, file.size)
            if len(self._kept) * image.nbytes < pixels.KEPT_BYTES:
                self._kept[file] = image
        return image

    def check(self, file: _File) -> None:
        try:
            self.checked[file] = zlib.crc32(self.read(file).tobytes())
        except pixels.UnreadableImageError as problem:
            self.checked[file] = str(problem)


@dataclasses.dataclass(frozen=True, eq=False)
class ImageFiles:
    """The encoder of a table in which one column names an image.

    Attributes:
      size: the height and width to which every image is stretched.
      find: a name's file, or None. It is not stored, since each table has its own folder.
      others: the training table's schema. It may have no column to learn from.
    """

    column: str
    size: tuple[int, int]
    find: Callable[[str], Path | None] = functools.partial(find_file, Path())  # noqa: RUF009
    others: Schema | None = None
    _reader: _Reader = dataclasses.field(default_factory=_Reader, repr=False)

    @property
    def columns(self) -> tuple[Column, ...]:
        """The columns that are learned beside the images. Their features come first."""
        return self.others.columns if self.others else ()

    def under(self, folder: Path) -> "ImageFiles":
        """For names that are relative to that folder."""
        return dataclasses.replace(self, find=functools.partial(find_file, folder))

    def beside(self, labels: Path) -> "ImageFiles":
        """For the names in that table, which are relative to its folder."""
        return self.under(labels.parent)

    def within(self, data: Path) -> tuple["ImageFiles", Table]:
        """For the images at any depth of a folder that are not hidden, and a table of them."""
        if self.columns:
            needed = list_names([column.name for column in self.columns], 6)
            raise UserError(
                f"The model also needs the columns {needed}. "
                f"Give as --data a table that has them, and file names in {self.column!r}."
            )
        found = {data.name: data} if data.is_file() else {}
        for parent, folders, names in os.walk(data):
            folders[:] = [name for name in folders if not name.startswith(".")]
            paths = (Path(parent, name) for name in names if not name.startswith("."))
            found |= {path.relative_to(data).as_posix(): path for path in paths}
        # A name that is not UTF-8 could not be written to a table.
        files = {os.fsencode(n).decode(errors="backslashreplace"): found[n] for n in sorted(found)}
        others = [name for name in files if not pixels.is_image(files[name])]
        if not (names := [name for name in files if pixels.is_image(files[name])]):
            raise UserError(f"{data} holds no image ({', '.join(pixels.SUFFIXES)}). Check --data.")
        table = from_frame(pd.DataFrame({"file": names}), str(data), ReadOptions())
        if others:
            listed = pixels.list_problems(others)
            table = table.noting(f"Not in a known image format, so left out: {listed}.")
        return ImageFiles("file", self.size, lambda name: files.get(name)), table

    def align(self, data: Any) -> Table:
        """The rows as a table, which must have the column."""
        table = self.others.align(data) if self.others and self.columns else as_table(data)
        table.require(self.column, "the images' file names")
        return table

    def problems(self, table: Table) -> dict[int, str]:
        """By position, what is wrong with each image that cannot be read."""
        return self._check(table)[1]

    def encode(self, data: Any) -> Encoded:
        """Checks every image, and gives a way to read them."""
        files, problems = self._check(data)
        if problems:
            listed = pixels.list_problems(list(problems.values()))
            raise UserError(f"{listed}. Put that right, or drop such rows.")

        def read(positions: np.ndarray) -> np.ndarray:
            try:
                return np.stack([self._reader.read(files[place]) for place in positions])
            except pixels.UnreadableImageError as problem:
                raise UserError(f"An image changed meanwhile: it {problem}. Run again.") from None

        checksums = np.array([self._reader.checked[file] for file in files], np.uint32)
        others = self.others.encode(data) if self.others and self.columns else None
        return Images(read, checksums, np.arange(len(files))).encoded(others)

    def describe(self) -> dict[str, str]:
        """Each column's treatment in words."""
        own = {self.column: f"images, stretched to {self.size[0]} x {self.size[1]}"}
        return (self.others.describe() if self.others else {}) | own

    def to_json(self) -> dict[str, Any]:
        """What a model folder stores."""
        others = {"others": self.others.to_json()} if self.others else {}
        return {"kind": "images", "column": self.column, "size": list(self.size), **others}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "ImageFiles":
        """The inverse of `to_json`."""
        others = Schema.from_json(stored["others"]) if "others" in stored else None
        return cls(stored["column"], tuple(stored["size"]), others=others)

    def _locate(self, name: str) -> _File | None:
        if (path := self.find(name)) is None or not path.exists():
            return None
        status = path.stat()
        return _File(path.absolute(), (status.st_size, status.st_mtime_ns), self.size)

    def _check(self, table: Table) -> tuple[list[Any], dict[int, str]]:
        """Each row's file, and the `problems`."""
        names, checked = table.text(self.column), self._reader.checked
        files = list(map(self._locate, names))
        new = [file for file in dict.fromkeys(files) if file and file not in checked]
        with (
            ThreadPoolExecutor(available_cores()) as pool,
            progress_bar(len(new), "Reading images", show=bool(new)) as bar,
        ):
            for _ in pool.map(self._reader.check, new):
                bar.update()
        return files, {
            row: f"{name} {outcome}" if name else f"{table.where(row)} has no file name"
            for row, (name, file) in enumerate(zip(names, files, strict=True))
            if isinstance(outcome := checked[file], str)
        }
