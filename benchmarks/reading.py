"""Times reading and encoding a table of 500,000 rows by 30 columns. Takes under a minute.

python benchmarks/reading.py
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from piven_jax.data.tables.reading import read_table
from piven_jax.data.tables.schema import fit_schema, read_target

ROWS = 500_000


def write_tables(folder: Path) -> None:
    """25 columns of full-precision numbers, 3 of categories, an id and a timestamp."""
    random = np.random.default_rng(0)
    levels = pa.array([f"level {level}" for level in range(40)])
    table = pa.table(
        {f"x{i}": random.normal(size=ROWS) for i in range(25)}
        | {f"kind{i}": levels.take(random.integers(0, 40, ROWS)) for i in range(3)}
        | {"id": np.arange(ROWS) + 10**9}
        | {"when": np.datetime64("2020-01-01T00:00:00") + random.integers(0, 10**8, ROWS)}
    )
    pyarrow.csv.write_csv(table, folder / "table.csv")
    pyarrow.parquet.write_table(table, folder / "table.parquet")


def measure(path: Path) -> None:
    """Prints the seconds and the peak memory of reading, fitting a schema and encoding."""
    start = time.perf_counter()
    table, _ = read_target(read_table(path), "x0")
    fit_schema(table, target="x0").encode(table)
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    size = path.stat().st_size
    print(f"{path.name}: {size / 1e6:.0f} MB, {seconds:.1f} s, peak memory {peak / 1e6:.0f} MB")


def main() -> None:
    """Each step has a process of its own, so that its peak memory is its own."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        steps = [(write_tables, ""), (measure, "table.csv"), (measure, "table.parquet")]
        for step, file in steps:
            process = multiprocessing.get_context("spawn").Process(
                target=step, args=[folder / file]
            )
            process.start()
            process.join()
            if process.exitcode:
                sys.exit(process.exitcode)


if __name__ == "__main__":
    main()
