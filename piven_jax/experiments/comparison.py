"""What the experiments that set several methods side by side in one workdir share."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from piven_jax.experiments.split_runners import Outcome
from piven_jax.files import write_text

Outcomes = Mapping[str, Sequence[Outcome]]


def write_histories(workdir: Path, outcomes: Outcomes) -> None:
    """Writes `history.csv`, with a row for each epoch of each split of each neural method."""
    frames = [
        pd.DataFrame({"method": method, "split": split, "epoch": 0, **outcome.history}).assign(
            epoch=lambda frame: frame.index + 1
        )
        for method, splits in outcomes.items()
        for split, outcome in enumerate(splits)
        if outcome.history
    ]
    table = pd.concat(frames) if frames else pd.DataFrame(columns=["method", "split", "epoch"])
    write_text(workdir / "history.csv", table.to_csv(index=False, lineterminator="\n"))


def diverged_members(outcomes: Outcomes) -> list[dict[str, Any]]:
    """The members that were left out."""
    return [
        {"method": method, "split": split, "member": member}
        for method, splits in outcomes.items()
        for split, outcome in enumerate(splits)
        for member in outcome.diverged
    ]


def describe(results: Mapping[str, Any], workdir: Path, from_before: bool) -> str:
    """The results' "tables" for a terminal."""
    parts = []
    for table in results["tables"]:
        cells = [{name: _cell(value) for name, value in row.items()} for row in table["rows"]]
        text = pd.DataFrame(cells).fillna("").to_string(index=False) if cells else "None."
        parts.append(f"{table['title']}\n{table['caption']}\n{text}")
    if results["diverged"]:
        named = ("{method} split {split} member {member}".format(**d) for d in results["diverged"])
        parts.append(f"Diverged and left out: {'; '.join(named)}.")
    return "\n\n".join(
        [*parts, f"{'Already finished in' if from_before else 'Written to'} {workdir}"]
    )


def _cell(value: Any) -> str:
    if isinstance(value, Mapping):
        return " ± ".join(_cell(value[key]) for key in ("mean", "stderr") if value[key] is not None)
    if isinstance(value, float):
        return f"{value:.3f}" if abs(value) < 10 else f"{value:.1f}"
    return "" if value is None else str(value)
