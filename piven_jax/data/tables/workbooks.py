"""A workbook's size, found before it is loaded.

The reader holds the whole rectangle around a sheet's cells in memory, so one stray cell in a far
corner of a small file would end the process.
"""

import re
import zipfile
from pathlib import Path
from xml.etree import ElementTree

from piven_jax.data.tables.options import MAX_UNPACKED_BYTES, check_size
from piven_jax.errors import UserError

_XML_SUFFIXES = (".xlsx", ".xlsm")
_BYTES_A_CHUNK = 2**20
# A cell that has only a format closes its own tag, and does not count.
_FILLED_CELL = re.compile(rb'c [^>]*?\br="([A-Z]{1,3})([0-9]{1,9})"[^>/]*>(?!</)')


def check_unpacked_size(path: Path) -> None:
    """Refuses a zipped workbook that is too large. The format itself limits an .xls file."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > MAX_UNPACKED_BYTES:
            raise UserError(
                f"{path} unpacks to {size / 1e6:,.0f} MB and the limit for a workbook is "
                f"{MAX_UNPACKED_BYTES / 1e6:,.0f} MB. Save the table as CSV or Parquet."
            )


def check_sheet_span(path: Path, sheet: str, source: str) -> None:
    """Refuses a sheet of an .xlsx file as soon as a filled cell lies beyond the limits."""
    if path.suffix.lower() not in _XML_SUFFIXES or not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        if (member := _member_of(archive, sheet)) is None:
            return
        # The span that a sheet declares is optional, and includes cells that are only formatted.
        letters, row, rest = b"A", 1, b""
        with archive.open(member) as file:
            while chunk := file.read(_BYTES_A_CHUNK):
                text, _, rest = (rest[:_BYTES_A_CHUNK] + chunk).rpartition(b"row>")
                if cells := _FILLED_CELL.findall(text):
                    columns = {letters, *(column for column, _ in cells)}
                    letters = max(columns, key=lambda column: (len(column), column))
                    row = max(row, int(cells[-1][1]))
                    _check_corner(source, letters, row)


def _check_corner(source: str, letters: bytes, row: int) -> None:
    width = sum(26**place * (letter - 64) for place, letter in enumerate(letters[::-1]))
    try:
        check_size(source, row - 1, width)
    except UserError as error:
        raise UserError(
            f"{error} If the table is smaller, delete the stray cells in column "
            f"{letters.decode()} or row {row:,}."
        ) from None


def _member_of(archive: zipfile.ZipFile, sheet: str) -> str | None:
    """Where a sheet's cells are stored; None in a workbook of unusual layout."""
    try:
        book, links = (
            ElementTree.fromstring(archive.read(f"xl/{name}"))
            for name in ("workbook.xml", "_rels/workbook.xml.rels")
        )
    except (KeyError, ElementTree.ParseError):
        return None
    targets = {link.get("Id"): link.get("Target", "") for link in links}
    for entry in book.iterfind("{*}sheets/{*}sheet"):
        if entry.get("name") == sheet:
            link = next((value for key, value in entry.items() if key.endswith("}id")), None)
            member = "xl/" + targets.get(link, "").removeprefix("/xl/")
            return member if member in archive.namelist() else None
    return None
