"""Kills `piven fit --image` on all of bone age twice, and compares it with an unbroken fit.

    python -m benchmarks.images.kills                     # or with any --config.NAME=VALUE

Each kill falls a few seconds after that command's first checkpoint.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

from piven_jax.core.files import cache_dir

CHECKPOINTS = ".model.checkpoints/**/_CHECKPOINT_METADATA"


def fit(labels: Path, folder: Path, kill: bool = False) -> None:
    """With a cache of its own."""
    flags = [f"--data={labels}", "--target=target", "--image=file", f"--model={folder / 'model'}"]
    command = [sys.executable, "-m", "piven_jax.launch.cli", "fit", *flags, *sys.argv[1:]]
    compiled = {"JAX_COMPILATION_CACHE_DIR": str(cache_dir() / "compiled")}
    environment = {**os.environ, **compiled, "PIVEN_CACHE_DIR": str(folder / "cache")}
    earlier = set(folder.glob(CHECKPOINTS))
    with subprocess.Popen(command, env=environment) as process:
        while kill and process.poll() is None:
            if set(folder.glob(CHECKPOINTS)) - earlier:
                time.sleep(5)
                return process.kill()
            time.sleep(0.2)
    if kill or process.returncode:
        sys.exit("The fit failed, or ended before it could be killed.")


def main() -> None:
    from benchmarks.images.fit import as_files

    files = as_files("bone_age")
    table = pd.concat([pd.read_csv(files / name) for name in ("train.csv", "test.csv")])
    table["file"] = [files / name for name in table.file]
    with tempfile.TemporaryDirectory() as scratch:
        labels, killed, whole = (Path(scratch, name) for name in ("all.csv", "killed", "whole"))
        table[["file", "male", "target"]].to_csv(labels, index=False)
        for kill in (True, True, False):
            fit(labels, killed, kill)
        fit(labels, whole)
        for name in ("predictor.npz", "calibration.npz"):
            same = len({(it / "model" / name).read_bytes() for it in (killed, whole)}) == 1
            print(f"{name}: {'the same bytes' if same else 'DIFFERENT'}")


if __name__ == "__main__":
    main()
