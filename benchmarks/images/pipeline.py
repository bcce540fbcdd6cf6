"""What the input pipeline adds to a training step on HC18.

    python -m benchmarks.images.pipeline                                  # images:hc18 as it is
    # decode an image at every step
    python -m benchmarks.images.pipeline --config.data.views=0

It times steps that are fed as the trainer feeds them, against steps on one batch that is already
on the devices, in alternating rounds. It also times the pipeline with no step to hide behind.
"""

import sys
import time
from collections.abc import Iterator
from itertools import islice, repeat

import numpy as np

from piven_jax.configs.images import get_config
from piven_jax.core.scaling import fit_scaler
from piven_jax.data.images import pipeline
from piven_jax.experiments.images import ImageBenchmark
from piven_jax.experiments.splits import prepare_split
from piven_jax.launch.overrides import apply_overrides, split_overrides
from piven_jax.learners.image_inputs import make_sources
from piven_jax.learners.registry import get_learner, resolve_config
from piven_jax.model.fitting import Plan
from piven_jax.neural import sharding
from piven_jax.neural.training.image_programs import Programs
from piven_jax.neural.training.streaming import Examples, device_batches, first_progress

ROUNDS, SECONDS_A_ROUND = 50, 0.25  # short, so that a drift in the machine's speed hits both alike


def main() -> None:
    sharding.use_all_cores()
    sharding.use_compilation_cache()
    config = apply_overrides(get_config("hc18"), split_overrides(sys.argv[1:])[1])
    (spec,) = resolve_config(config.to_dict())
    blueprint, course, views, *_ = get_learner(spec.method, spec.inputs).set_up(spec)
    benchmark = ImageBenchmark.open(config)
    images, split = benchmark.images, benchmark.splits[0]
    programs = Programs(blueprint, blueprint.load_pretrained())
    data = benchmark.as_table()
    job = prepare_split(data, data.split(0), Plan(spec, calibration="none"), 0).job()
    source, _ = make_sources(programs, job, views)
    targets = np.float32(fit_scaler(images.targets, split.training).apply(images.targets))
    layout = programs.layout(course.batch_size)
    read = pipeline.training_batches(source, split.training, layout, seed=0)
    progress = first_progress(programs, course, seed=0, split=0)
    state, rates = programs.replicate((progress.state, np.float32(progress.rates.rate)))

    def seconds_a_step(batches: Iterator, steps: int) -> float:
        nonlocal state, batch
        started = time.perf_counter()
        for _ in range(steps):
            state = programs.step(state, programs.frozen, rates, *batch)
            batch = next(batches)
            state.totals.block_until_ready()
        return (time.perf_counter() - started) / steps

    def seconds_a_batch(batches: Iterator, steps: int) -> float:
        started = time.perf_counter()
        for inputs, *_ in islice(batches, steps):
            inputs.block_until_ready()
        return (time.perf_counter() - started) / steps

    with pipeline.prefetched(read, range(10**6)) as host_batches:
        fed = device_batches(programs, host_batches, Examples(source, split.training, targets))
        batch = next(fed)
        resident = repeat(batch)
        seconds_a_step(resident, 2)  # compiles
        steps = max(1, round(SECONDS_A_ROUND / seconds_a_step(resident, 3)))
        rounds = [[seconds_a_step(it, steps) for it in (resident, fed)] for _ in range(ROUNDS)]
        alone = seconds_a_batch(fed, 100)
    bare, whole = np.mean(rounds, axis=0)
    error = np.diff(rounds).std(ddof=1) / ROUNDS**0.5
    print(f"step on a resident batch  {1000 * bare:7.1f} ms")
    print(f"step with the pipeline    {1000 * whole:7.1f} ms")
    print(f"the pipeline's share      {1 - bare / whole:7.1%} ± {error / whole:.1%}")
    print(f"the pipeline alone        {1000 * alone:7.1f} ms, {alone / whole:.1%} of a step")


if __name__ == "__main__":
    main()
