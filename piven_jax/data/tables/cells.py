"""One column's cells, whatever their dtype, with what an error needs to point at one."""

import dataclasses
import functools
import re
import unicodedata
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from piven_jax.data.tables.options import ReadOptions
from piven_jax.errors import UserError

# Gaps among numbers and dates only: among categories, "NA" may be Namibia and "None" no garage.
GAP_WORDS = frozenset(
    {"na", "n/a", "n.a.", "<na>", "nan", "-nan", "nat", "null", "none", "\\n", "?", ".", "-", "--"}
    | {"–", "—", "#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
)
# Three digits after a comma may be thousands, so those are left as they are.
_WHOLE_NUMBER = re.compile(r"(-?)0*([0-9]+)(?:\.0*|,0?0?)?")
_FRACTION = re.compile(r"(-?[0-9]+),([0-9]{1,2}|[0-9]{4,})")


def fold(text: str) -> str:
    """`text` without what does not tell names apart: case, padding and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).replace("\0", "").casefold().split())


def label(text: str) -> str:
    """A category's canonical spelling. 007, 7 and 7.0 agree, as programs rewrite one as another."""
    text = fold(text)
    if whole := _WHOLE_NUMBER.fullmatch(text):
        return whole[1] + whole[2]
    if fraction := _FRACTION.fullmatch(text):
        return f"{fraction[1]}.{fraction[2]}"
    return text.removesuffix(".") or text


def quote(value: object) -> str:
    """A cell or a name as a message shows it: short, and with control characters spelled out."""
    text = str(value)
    return repr(text if len(text) <= 40 else text[:37] + "...")


def cell_text(value: Any, decimal: str | None = None) -> str:
    """A typed cell as text that reads back as the same value."""
    if isinstance(value, float | np.floating):
        text = repr(float(value)).removesuffix(".0")
        if re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", text):
            text += "0"  # Or it could pass for thousands.
        return text.replace(".", decimal or ".")
    return str(value)


def matches(text: pa.Array, pattern: str) -> np.ndarray:
    """Which of `text` are, as a whole, the regular expression `pattern`."""
    found = pc.match_substring_regex(text, f"^(?:{pattern})$")
    return found.fill_null(False).to_numpy(zero_copy_only=False)


def is_gap_word(text: pa.Array) -> np.ndarray:
    """Which of `text` are among `GAP_WORDS`."""
    found = pc.is_in(pc.utf8_lower(text), pa.array(sorted(GAP_WORDS), text.type))
    return found.to_numpy(zero_copy_only=False)


def spread(values: np.ndarray, codes: np.ndarray, gap: Any) -> np.ndarray:
    """Each row's value, from a value for each distinct cell. Code -1 is a gap."""
    return np.append(values, np.array([gap], dtype=values.dtype))[codes]


@dataclasses.dataclass(frozen=True)
class Cells:
    """A column of a table.

    Attributes:
      where: from a row's position to words such as "sales.csv, line 7".
      from_file: whether flags are a remedy that the user has.
    """

    name: str
    series: pd.Series
    options: ReadOptions
    where: Callable[[int], str]
    from_file: bool

    @property
    def holds_numbers(self) -> bool:
        """Whether the dtype is one of numbers or durations."""
        return self.series.dtype.kind in "iufm"

    @property
    def holds_dates(self) -> bool:
        """Whether the dtype is one of dates."""
        return self.series.dtype.kind == "M"

    @functools.cached_property
    def text(self) -> pa.Array:
        """Trimmed text; null where a cell is empty or one of the user's markers."""
        series = self.series
        if isinstance(series.dtype, pd.CategoricalDtype):
            series = series.astype(object)
        if series.dtype.kind in "iub" or pd.api.types.infer_dtype(series) == "string":
            text = pa.array(series, from_pandas=True)
        else:
            text = pa.array(
                [
                    None if gap else cell_text(value, self.options.decimal)
                    for value, gap in zip(series, series.isna(), strict=True)
                ],
                pa.string(),
            )
        text = pc.utf8_trim_whitespace(text.cast(pa.large_string()))
        if isinstance(text, pa.ChunkedArray):
            text = text.combine_chunks()
        gaps = pc.equal(text, "")
        if self.options.missing:
            markers = pa.array([marker.lower() for marker in self.options.missing], text.type)
            gaps = pc.or_(gaps, pc.is_in(pc.utf8_lower(text), markers))
        return pc.if_else(gaps, None, text)

    @functools.cached_property
    def distinct(self) -> tuple[pa.Array, np.ndarray]:
        """The distinct cells in order of appearance, and each row's place among them or -1."""
        encoded = pc.dictionary_encode(self.text)
        return encoded.dictionary, encoded.indices.fill_null(-1).to_numpy()

    @functools.cached_property
    def labels(self) -> tuple[np.ndarray, np.ndarray]:
        """As `distinct`, with the spellings of one `label` merged."""
        values, codes = self.distinct
        gaps = {"", *map(label, self.options.missing)}
        spelled = (label(value) for value in values.to_pylist())
        merged, labels = pd.factorize(
            np.array([None if text in gaps else text for text in spelled], dtype=object)
        )
        return labels, spread(merged, codes, -1)

    def point_at(self, rows: np.ndarray, problem: str) -> str:
        """Words on the first cell that the mask `rows` marks."""
        first, others = int(np.argmax(rows)), int(rows.sum()) - 1
        more = f" (and {others:,} more)" if others else ""
        value = quote(self.series.iloc[first])
        return f"{self.where(first)}, column {quote(self.name)}: {value}{more} {problem}."

    def error(self, rows: np.ndarray, problem: str, by_flag: str, in_code: str) -> UserError:
        """The error for the cells that `rows` marks, with the remedy that this user can apply."""
        return UserError(f"{self.point_at(rows, problem)} {by_flag if self.from_file else in_code}")

    def or_labels(self) -> str:
        """The end of a remedy, for a column whose kind was only inferred."""
        how = "give it the category dtype"
        if self.from_file:
            how = f"pass --categorical={quote(self.name)}"
        return f", or {how} if the column holds labels"

    def stray_error(self, rows: np.ndarray, expected: str, otherwise: str = "") -> UserError:
        """The error for cells that are not what the column holds."""
        marker = quote(self.series.iloc[int(np.argmax(rows))])
        by_flag = f"Correct it, or pass --missing={marker} if it marks a gap{otherwise}."
        in_code = f"Correct it, or replace it with NaN{otherwise}."
        if self.series[rows].astype(str).nunique() > 3:
            by_flag, in_code = f"Rewrite them{otherwise}.", f"Convert them{otherwise}."
        return self.error(rows, f"is not {expected}", by_flag, in_code)
