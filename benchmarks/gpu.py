"""Checks the default device against the CPU, and times the package on it, in under ten minutes.

    python benchmarks/gpu.py --out=gpu.jsonl
    python benchmarks/gpu.py --out=gpu.jsonl --torch=OTHER_ENVIRONMENT/bin/python
    python benchmarks/gpu.py --small           # toy sizes in one process, to see that it runs

Each step is a process of its own with an empty compilation cache, and its figures are printed and
added to --out as it ends. One that fails or outlasts its time is recorded as such, and the rest go
on. The exit status is 1 if a check or a step failed. The UCI tables must have been downloaded, or
lie in PIVEN_DATA_DIR, for their time to mean anything.
"""

import argparse
import concurrent.futures
import importlib.util
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gpu_steps
import numpy as np

TOTAL_SECONDS = 570
DETERMINISTIC = "--xla_gpu_exclude_nondeterministic_ops=true"
# The largest difference from the CPU, in standard deviations of the target. Convolutions on a GPU
# multiply in reduced precision. Whole fits are chaotic, so `auto` compares its interval score.
TOLERANCES = {"table_step": 1e-3, "image_step": 2e-2, "auto_score": 0.1}


def compare(on_cpu, first, second):
    """Two runs on the device against one on the CPU, and against each other."""
    figures = {}
    for name, tolerance in TOLERANCES.items():
        difference = float(np.abs(first[name] - on_cpu[name]).max())
        figures[name] = {
            "difference": difference,
            "agrees": difference <= tolerance,
            "same_bytes_twice": first[name].tobytes() == second[name].tobytes(),
        }
    passed = all(it["agrees"] and it["same_bytes_twice"] for it in figures.values())
    return figures | {"passed": passed}


class Runner:
    """Runs functions in other processes, within the time that is left."""

    def __init__(self, scratch, small):
        self._scratch, self._small, self._pool = scratch, small, None
        self._deadline = time.monotonic() + TOTAL_SECONDS

    def seconds_left(self, most):
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError("no time was left")
        return left if self._small else min(most, left)

    def call(self, function, *arguments, seconds, **environment):
        """`function(folder, small, *arguments)`, which gets a new folder to write in."""
        folder, seconds = Path(tempfile.mkdtemp(dir=self._scratch)), self.seconds_left(seconds)
        if self._pool is None:
            environment["JAX_COMPILATION_CACHE_DIR"] = str(folder / "compiled")
            self._pool = concurrent.futures.ProcessPoolExecutor(
                1,
                multiprocessing.get_context("spawn"),
                gpu_steps.set_up,
                [{} if self._small else environment],
            )
        try:
            result = self._pool.submit(function, folder, self._small, *arguments).result(seconds)
        except BaseException:
            self.close()
            raise
        if not self._small:
            self.close()
        return result

    def close(self):
        """Ends the worker, which frees the device's memory for the next."""
        for worker in multiprocessing.active_children():
            worker.kill()
            worker.join()
        self._pool = None


def check(runner):
    flags = {"XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} {DETERMINISTIC}".strip()}
    environments = ({"JAX_PLATFORMS": "cpu"}, flags, flags)
    return compare(*(runner.call(gpu_steps.results, seconds=75, **it) for it in environments))


def torch_loop(runner, python, members):
    """speed_torch.py's eager loop, in an interpreter that has PyTorch."""
    request = runner.call(gpu_steps.loop_request, members, "torch", seconds=30, JAX_PLATFORMS="cpu")
    request |= {"job": "loop", "spawned": time.time(), "compiled": False}
    command = [python, Path(__file__).with_name("speed_torch.py"), json.dumps(request)]
    return json.loads(subprocess.check_output(command, timeout=runner.seconds_left(45)))


def steps(runner, options):
    """Each step's name and function, with those that matter most first."""

    def step(function, *arguments, seconds):
        return lambda: runner.call(function, *arguments, seconds=seconds)

    yield "devices", step(gpu_steps.devices, seconds=60)
    yield "check", lambda: check(runner)
    yield "uci", step(gpu_steps.uci_table, seconds=180)
    yield "auto", step(gpu_steps.auto, seconds=60)
    yield "image epoch", step(gpu_steps.image_epoch, seconds=120)
    for members in (2,) if options.small else (100, 1000, 5):
        for entry in ("ours", "plain"):
            yield f"{entry}, {members} members", step(gpu_steps.loop, members, entry, seconds=45)
        yield (
            f"torch, {members} members",
            lambda members=members: (
                torch_loop(runner, options.torch, members)
                if options.torch
                else {"skipped": "PyTorch is not installed: see --torch"}
            ),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("gpu.jsonl"))
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--torch", default=importlib.util.find_spec("torch") and sys.executable)
    options, passed = parser.parse_args(), True
    with tempfile.TemporaryDirectory() as scratch, options.out.open("a") as out:
        runner = Runner(scratch, options.small)
        for name, step in steps(runner, options):
            started = time.monotonic()
            try:
                figures = step()
            except Exception as error:
                figures = {"passed": False, "error": f"{type(error).__name__}: {error}"}
            passed &= figures.get("passed", True)
            line = {"step": name, "process_seconds": time.monotonic() - started, **figures}
            for file in (out, sys.stdout):
                print(json.dumps(line), file=file, flush=True)
        runner.close()
    sys.exit(not passed)


if __name__ == "__main__":
    main()
