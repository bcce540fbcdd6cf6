"""Reads a user's file into a `Table`."""

import dataclasses
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import python_calamine as calamine

from piven_jax.data.tables.cells import cell_text, fold, quote
from piven_jax.data.tables.delimited import read_delimited
from piven_jax.data.tables.layout import TOP_ROWS, find_layout, without_totals
from piven_jax.data.tables.options import ReadOptions, check_size
from piven_jax.data.tables.table import Table, column_names, from_frame, list_names
from piven_jax.data.tables.workbooks import check_sheet_span, check_unpacked_size
from piven_jax.errors import UserError

PARQUET_SUFFIXES = (".parquet", ".pq")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_OTHER_SUFFIXES = (".json", ".jsonl", ".zip", ".npy", ".npz", ".pkl", ".feather", ".numbers")
_UNREADABLE = (OSError, pa.ArrowException, calamine.CalamineError, zipfile.BadZipFile, zlib.error)


def read_table(path: str | Path, options: ReadOptions | None = None) -> Table:
    """Reads Parquet or a workbook, going by the suffix, and anything else as separated text."""
    path, options = Path(path).expanduser(), options or ReadOptions()
    suffix = path.suffix.lower()
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name a CSV, text, Parquet or Excel file.")
    if suffix in _OTHER_SUFFIXES:
        raise UserError(f"Cannot read {suffix} files such as {path}. Give CSV, Parquet or Excel.")
    if options.sheet is not None and suffix not in WORKBOOK_SUFFIXES:
        raise UserError(f"{path} is not a workbook. Leave out --sheet.")
    try:
        if path.is_file() and not path.stat().st_size:
            raise UserError(f"{path} is empty. Give a table with a header and rows.")
        if suffix in PARQUET_SUFFIXES:
            return _read_parquet(path, options)
        reader = _read_workbook if suffix in WORKBOOK_SUFFIXES else read_delimited
        table = reader(path, options)
    except FileNotFoundError as error:
        raise UserError(f"There is no file {path}. Check the path.") from error
    except _UNREADABLE as error:
        reason = " ".join(str(error).split())[:200].rstrip(".")
        raise UserError(f"Cannot read {path}: {reason}. Check it, or save it again.") from error
    if not len(table):
        raise UserError(f"{path} has a header but no rows. Add some, or pass --no_header.")
    return without_totals(_without_margins(table))


def _without_margins(table: Table) -> Table:
    """Drops the columns with neither name nor values that spreadsheets leave behind."""
    if not table.has_header:
        return table  # An empty column still holds a position.
    unnamed = [name for name in table.names if re.fullmatch(r"column_\d+", name)]
    empty = [name for name in unnamed if table.frame[name].isna().all()]
    return dataclasses.replace(table, frame=table.frame.drop(columns=empty))


def _read_parquet(path: Path, options: ReadOptions) -> Table:
    with path.open("rb") as file:
        parquet = pq.ParquetFile(file)
        check_size(str(path), parquet.metadata.num_rows, len(parquet.schema_arrow))
        # Whole numbers with gaps would otherwise become floats, and long ids lose digits.
        frame = parquet.read().to_pandas(
            types_mapper=lambda kind: pd.ArrowDtype(kind) if pa.types.is_integer(kind) else None
        )
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return from_frame(frame.reset_index(named) if named else frame, str(path), options)


def _read_workbook(path: Path, options: ReadOptions) -> Table:
    check_unpacked_size(path)
    with path.open("rb") as file, calamine.CalamineWorkbook.from_filelike(file) as workbook:
        sheet, notes = _choose_sheet(workbook, path, options.sheet)
        source = _sheet_title(workbook, path, sheet.name)
        check_size(source, sheet.height - 1, sheet.width)
        first_row = sheet.start[0] + 1 if sheet.start else 1
        rows = [
            (number, cells)
            for number, cells in enumerate(sheet.to_python(), first_row)
            if number >= (options.header_line or 1) and not all(map(_is_blank, cells))
        ]
    top = [(number, [cell_text(cell) for cell in cells]) for number, cells in rows[:TOP_ROWS]]
    layout = find_layout(top, source, "row", options)
    rows = rows[layout.first_row :]
    index = pd.Index([number for number, _ in rows], name="row")
    columns = {
        name: _sheet_column([cells[place] for _, cells in rows], index)
        for place, name in enumerate(column_names(layout.header, source))
    }
    frame = pd.DataFrame(columns, index=index)
    return Table(frame, source, options, notes + layout.notes, has_header=options.header)


def _sheet_title(workbook: Any, path: Path, name: str) -> str:
    return f"{path} (sheet {quote(name)})" if len(workbook.sheet_names) > 1 else str(path)


def _load_sheet(workbook: Any, path: Path, name: str) -> Any:
    check_sheet_span(path, name, _sheet_title(workbook, path, name))
    return workbook.get_sheet_by_name(name)


def _choose_sheet(workbook: Any, path: Path, wanted: str | None) -> tuple[Any, tuple[str, ...]]:
    names = workbook.sheet_names
    if wanted is not None:
        by_place = {str(place): name for place, name in enumerate(names, 1)}
        name = (by_place | {fold(name): name for name in names}).get(fold(str(wanted)))
        if name is None:
            raise UserError(f"{path} has no sheet {quote(wanted)}. It has {list_names(names)}.")
        return _load_sheet(workbook, path, name), ()
    visible = [
        sheet.name
        for sheet in workbook.sheets_metadata
        if sheet.visible == calamine.SheetVisibleEnum.Visible
        and sheet.typ == calamine.SheetTypeEnum.WorkSheet
    ]
    chosen, used = None, 0
    for name in visible:
        found = chosen is not None and _is_tabular(chosen)
        if found and used > 1:
            break
        try:
            sheet = _load_sheet(workbook, path, name)
        except UserError:
            if not found:
                raise
            used += 1  # Too large, but it was looked at only to say that there is a choice.
            continue
        used += bool(sheet.height)
        if sheet.height and not found and (chosen is None or _is_tabular(sheet)):
            chosen = sheet
    if chosen is None:
        raise UserError(f"{path} is empty. Give a table with a header and rows.")
    note = f"{path}: read sheet {quote(chosen.name)} of {list_names(names)}; --sheet picks another."
    return chosen, (note,) if used > 1 else ()


def _is_tabular(sheet: Any) -> bool:
    """False for a cover sheet with a few lines of text."""
    return sheet.height > 1 and sheet.width > 1


def _is_blank(cell: Any) -> bool:
    return isinstance(cell, str) and not cell.strip()


def _sheet_column(cells: list[Any], index: pd.Index) -> pd.Series:
    """A column in its cells' common type. A sheet stores 1001 as 1001.0, which is no id."""
    values = [None if _is_blank(cell) else cell for cell in cells]
    series = pd.Series(values, index=index, dtype=object).infer_objects()
    if series.dtype.kind == "f":
        known = series.dropna()
        if ((known % 1 == 0) & (known.abs() < 2**53)).all():
            return series.astype("Int64")
    return series
