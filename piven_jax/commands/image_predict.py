"""A finished `piven images` run's intervals for a folder of new images."""

import os
from pathlib import Path

import numpy as np
import pandas as pd

from piven_jax.commands.predict import check_out
from piven_jax.data.images import pixels
from piven_jax.data.images.pipeline import Source
from piven_jax.data.tables.writing import write_table
from piven_jax.errors import UserError
from piven_jax.experiments.image_model import load_model
from piven_jax.experiments.image_settings import set_up
from piven_jax.experiments.workdir import read_config
from piven_jax.messages import say, tell
from piven_jax.neural.training.image_programs import Programs
from piven_jax.neural.training.streaming import Examples
from piven_jax.progress import progress_bar


def _find_images(data: Path) -> tuple[dict[str, Path], list[str]]:
    """By name, the images at any depth of a folder that are not hidden; and the other files."""
    if not data.exists():
        raise UserError(f"There is no {data}. Name a folder of images as --data.")
    found = {data.name: data} if data.is_file() else {}
    for parent, folders, names in os.walk(data):
        folders[:] = [name for name in folders if not name.startswith(".")]
        paths = (Path(parent, name) for name in names if not name.startswith("."))
        found |= {path.relative_to(data).as_posix(): path for path in paths}
    files = {
        # A name that is not UTF-8 could not be written to the table.
        os.fsencode(name).decode(errors="backslashreplace"): path
        for name, path in sorted(found.items())
    }
    images = {name: path for name, path in files.items() if path.suffix.lower() in pixels.SUFFIXES}
    if not images:
        raise UserError(f"{data} holds no image ({', '.join(pixels.SUFFIXES)}). Check --data.")
    return images, [name for name in files if name not in images]


def run(
    workdir: Path,
    data: Path,
    out: Path,
    *,
    alpha: float | None = None,
    max_width: float | None = None,
    escape: bool = True,
    overwrite: bool = False,
    trust_method: str | None = None,
) -> pd.DataFrame:
    """Writes a row to `out` for each image in `data`, from the ensemble of the run's first split.

    An image that cannot be read keeps its row, with no numbers and the flag "unreadable".
    """
    check_out(out, data, overwrite)
    settings = read_config(workdir)
    if not (workdir / "results.json").exists():
        raise UserError(f"The run in {workdir} is unfinished. Run its command again.")
    if ":" in settings["method"] and settings["method"] != trust_method:
        raise UserError(
            f"The run in {workdir} would import and run the method {settings['method']!r}. If you "
            "trust that code, give its name as --trust_method."
        )
    if alpha not in (None, settings["alpha"]):
        raise UserError(
            f"The networks in {workdir} were trained for alpha {settings['alpha']}. Leave --alpha "
            f"out, or train with --config.alpha={alpha}."
        )
    if max_width is not None and not max_width > 0:
        raise UserError(f"--max_width must be above 0, not {max_width}.")
    found, others = _find_images(data)
    names, paths = list(found), list(found.values())
    (plan, course, layout), model = set_up(settings), load_model(workdir)
    problems: dict[int, str] = {}
    count = len(paths)

    def decoded(position: int) -> np.ndarray:
        try:
            return pixels.read(paths[position].read_bytes, layout.size)
        except pixels.UnreadableImageError as problem:
            problems[position] = f"{names[position]} {problem}"
            return np.zeros((*layout.size, 3), np.uint8)

    with progress_bar(count, "Predicting", show=True) as bar:

        def read(positions: np.ndarray, views: np.ndarray) -> np.ndarray:
            distinct, places = np.unique(positions, return_inverse=True)  # padding repeats some
            bar.update(len(distinct))
            return np.stack([decoded(position) for position in distinct.tolist()])[places]

        interval = model.predict(
            Programs(plan, layout.size, model.backbone),
            Examples(Source(read), np.arange(count), np.zeros(count, np.float32)),
            settings["aggregation"],
            course.batch_for(count),
        )
    listed = pixels.list_problems([problems[position] for position in sorted(problems)])
    if len(problems) == count:
        raise UserError(f"No image in {data} can be read: {listed}.")
    unreadable = np.isin(np.arange(count), list(problems))
    interval = interval.map(lambda values: np.where(unreadable, np.nan, values))
    too_wide = interval.width > (max_width or np.inf)
    frame = pd.DataFrame(
        {
            "file": names,
            **{name: getattr(interval, name) for name in ("lower", "point", "upper")},
            "alpha": settings["alpha"] if plan.method.has_bounds else np.nan,
            "flags": np.select([unreadable, too_wide], ["unreadable", "too_wide"], ""),
        }
    )
    notes = write_table(out, frame, escape=escape)
    if others:
        notes += (f"Not in a known image format, so left out: {pixels.list_problems(others)}.",)
    tell(notes, [f"{listed}. Such rows are flagged unreadable."] if problems else [])
    width = np.nanmean(interval.width)
    bounds = f" at {100 * (1 - settings['alpha']):g}%, with a mean width of {width:,.6g}."
    if not plan.method.has_bounds:
        bounds = f". The method {settings['method']} has no intervals: both bounds are its point."
    say(f"Wrote {out}: {count:,} image{'s' * (count > 1)}{bounds}")
    return frame
