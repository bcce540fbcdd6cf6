"""A table of text, for a terminal, Markdown or LaTeX. The `table` macro gives the HTML."""

import itertools
import re
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

MISSING = "–"
_FIGURE = re.compile(r"[−+-]?(\d|inf$|nan$)|–$")

_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",  # after \\ or a rule, a bracket would open an optional argument
        "]": "{]}",
        "*": "{*}",
        "±": r"$\pm$",
        "−": "$-$",
        "–": "--",
        "†": r"\dag{}",
    }
)


class Heading(NamedTuple):
    """Of a column. Neighbours of one `group` share a heading above their own."""

    label: str
    group: str = ""


class Cell(NamedTuple):
    """Plain text, with an `aside` in smaller print. `warning` is marked with a dagger.

    A page draws `bar`: the low end, the value, the high end and the aim, each from 0 to 1.
    One number alone is drawn as a length.
    """

    text: str
    aside: str = ""
    bold: bool = False
    warning: bool = False
    bar: tuple[float, ...] = ()


class TextTable:
    """Rows of cells under a title. Nothing in it is markup: each form escapes every string."""

    def __init__(
        self,
        title: str,
        columns: Sequence[Heading | str],
        rows: Sequence[Sequence[Cell | str]],
        caption: str = "",
    ) -> None:
        self.title, self.caption = title, caption
        self.columns = [Heading(it) if isinstance(it, str) else it for it in columns]
        self.rows = [[Cell(it) if isinstance(it, str) else it for it in row] for row in rows]
        # Columns of figures are set to the right.
        self.numeric = [
            place > 0 and all(_FIGURE.match(row[place].text) for row in self.rows)
            for place in range(len(columns))
        ]

    def head(self, count: int, rest: str) -> "TextTable":
        """At most `count` rows. `rest` says where the others are."""
        more = f" There are {len(self.rows) - count:,} more; {rest}." * (len(self.rows) > count)
        return TextTable(self.title, self.columns, self.rows[:count], (self.caption + more).strip())

    @property
    def groups(self) -> list[tuple[str, int]]:
        """The upper headings with the columns that each spans; empty if there are none."""
        names = [column.group for column in self.columns]
        spans = [(name, len(list(run))) for name, run in itertools.groupby(names)]
        return spans if any(names) else []

    def text(self) -> str:
        """Aligned columns for a terminal, where a star stands for bold."""
        header = [f"{column.group} {column.label}".strip() for column in self.columns]
        lines = [header, *([_text_cell(cell) for cell in row] for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        forms = [f"{'<>'[right]}{width}" for right, width in zip(self.numeric, widths, strict=True)]
        body = ["  " + "  ".join(map(format, line, forms)).rstrip() for line in lines]
        caption = self.caption.replace("Bold:", "*")
        indented = textwrap.wrap(caption, 100, initial_indent="  ", subsequent_indent="  ")
        return "\n".join([self.title, *body, *indented])

    def markdown(self) -> str:
        """A GitHub table, with the caption under it."""
        lines = [
            [escape_markdown(f"{column.group} {column.label}") for column in self.columns],
            ["--:" if numeric else ":--" for numeric in self.numeric],
            *([_markdown_cell(cell) for cell in row] for row in self.rows),
        ]
        body = "".join(f"| {' | '.join(line)} |\n" for line in lines)
        return f"{body}\n{escape_markdown(self.caption)}\n" if self.caption else body

    def latex(self) -> str:
        """A floating table, which needs the booktabs package."""
        groups = [rf"\multicolumn{{{span}}}{{c}}{{{_latex(name)}}}" for name, span in self.groups]
        headings = [groups, [_latex(column.label) for column in self.columns]]
        alignment = "".join("r" if numeric else "l" for numeric in self.numeric)
        lines = [
            r"\begin{table}",
            r"\centering\small",
            rf"\caption{{{_latex(f'{self.title}. {self.caption}')}}}",
            rf"\begin{{tabular}}{{{alignment}}}",
            r"\toprule",
            *(" & ".join(heading) + r" \\" for heading in headings if heading),
            r"\midrule",
            *(" & ".join(map(_latex_cell, row)) + r" \\" for row in self.rows),
            r"\bottomrule",
            r"\end{tabular}",
            r"\end{table}",
        ]
        return "\n".join(lines) + "\n"


def _text_cell(cell: Cell) -> str:
    # It may be the user's text: no line break or terminal code in it takes effect.
    text = cell.text if cell.text.isprintable() else repr(cell.text)
    marked = text + "*" * cell.bold + "†" * cell.warning
    return f"{marked} ({cell.aside})" if cell.aside else marked


def slug(text: str) -> str:
    """A name without spaces or punctuation, for a marker or a link."""
    return re.sub(r"\W+", "-", text.lower().replace("+", "-plus")).strip("-")


def escape_markdown(text: str) -> str:
    """One line that Markdown shows as it is."""
    return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", " ".join(text.split()))


def _markdown_cell(cell: Cell) -> str:
    text = f"**{escape_markdown(cell.text)}**" if cell.bold else escape_markdown(cell.text)
    return text + "†" * cell.warning + (f" ({escape_markdown(cell.aside)})" if cell.aside else "")


def _latex(text: str) -> str:
    return " ".join(text.split()).translate(_LATEX)


def _latex_cell(cell: Cell) -> str:
    text = rf"\textbf{{{_latex(cell.text)}}}" if cell.bold else _latex(cell.text)
    aside = rf" {{\scriptsize({_latex(cell.aside)})}}" if cell.aside else ""
    return text + r"\dag{}" * cell.warning + aside
