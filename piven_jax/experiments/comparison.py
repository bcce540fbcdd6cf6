"""What the experiments that set several methods side by side in one workdir share."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from piven_jax.experiments.split_runners import Outcome
from piven_jax.files import write_text
from piven_jax.reports.cells import stored_table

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
    parts = [stored_table(table).text() for table in results["tables"]]
    if results["diverged"]:
        named = ("{method} split {split} member {member}".format(**d) for d in results["diverged"])
        parts.append(f"Diverged and left out: {'; '.join(named)}.")
    return "\n\n".join([*parts, last_line(workdir, from_before)])


def last_line(workdir: Path, from_before: bool) -> str:
    """Where the results are, and whether this command made them."""
    return f"{'Already finished in' if from_before else 'Written to'} {workdir}"
