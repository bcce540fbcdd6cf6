"""Reads files by name from a folder and the zip and tar archives in it, unpacking nothing."""

import functools
import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

from piven_jax.data.download import damaged

Opener = Callable[[], bytes]


def index_files(folder: Path, depth: int = 1) -> dict[str, Opener]:
    """A function that reads each file, by the end of its path.

    Owners and mirrors nest the same files differently, so an image goes by its last `depth`
    parts, and any other file by its name alone.
    """
    index = {}
    for name, opener in _walk(folder):
        path = PurePosixPath(name)
        index["/".join(path.parts[-depth if path.suffix in (".png", ".jpg") else -1 :])] = opener
    return index


def _walk(folder: Path) -> Iterator[tuple[str, Opener]]:
    for parent, _, names in sorted(os.walk(folder, followlinks=True)):
        for path in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
            try:
                if path.suffix == ".zip":
                    yield from _zip_members(path)
                elif path.suffix == ".tar":
                    yield from _tar_members(path)
                else:
                    yield path.as_posix(), path.read_bytes
            except (zipfile.BadZipFile, tarfile.TarError) as error:
                raise damaged(path, error) from error


def _zip_members(path: Path) -> Iterator[tuple[str, Opener]]:
    archive = zipfile.ZipFile(path)

    def read(name: str) -> bytes:
        try:
            return archive.read(name)
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise damaged(path, error) from error

    for name in archive.namelist():
        yield name, functools.partial(read, name)


def _tar_members(path: Path) -> Iterator[tuple[str, Opener]]:
    def read(offset: int, size: int) -> bytes:
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(size)

    with tarfile.open(path, "r:") as archive:
        for member in archive:
            if member.isfile():
                yield member.name, functools.partial(read, member.offset_data, member.size)
