"""Several processes, on one machine or many, running one command together."""

import numpy as np


def initialize(coordinator: str, num_processes: int, process_id: int, timeout: int) -> None:
    """Joins the other processes. Call it before JAX's first computation."""
    import jax

    jax.distributed.initialize(
        coordinator,
        num_processes,
        process_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,
        initialization_timeout=timeout,
        heartbeat_timeout_seconds=timeout,
    )


def is_writer() -> bool:
    """Whether this is the one process that writes results and prints."""
    import jax

    return jax.process_index() == 0


def from_writer(value: int) -> int:
    """The writer's `value`, on every process. All must call it, so it is also a barrier."""
    import jax

    if jax.process_count() == 1:
        return value
    from jax.experimental import multihost_utils

    return int(multihost_utils.broadcast_one_to_all(np.int32(value)))
