"""How the resident trainer cuts up its work: members into blocks, and epochs into calls.

Both follow from shapes alone, never from a clock, so every process of a cluster cuts alike.
"""

import math
from typing import Any, NamedTuple

import jax

from piven_jax.neural.training.epochs import MOST_EPOCHS_A_CALL
from piven_jax.neural.training.programs import bucket

# What one device works on at once. A CPU core is fastest while that stays near its own cache;
# an accelerator has to be filled.
_CPU_WORKING_BYTES = 2**19
_ACCELERATOR_WORKING_BYTES = 2**31
# What a step costs whatever the block holds, as the working bytes that take as long. On an
# accelerator that is the launch of some dozens of kernels.
_CPU_STEP_BYTES, _ACCELERATOR_STEP_BYTES = 2**16, 2**26
# More state than this on one device waits in the host's memory between calls.
_RESIDENT_STATE_BYTES = 2**31
# About a fifth of a second on one core. Each row also costs the loss, the gather and the like.
_MULTIPLY_ADDS_A_CALL = 2 * 10**9
_ROW_OVERHEAD_MULTIPLY_ADDS = 200


class Blocks(NamedTuple):
    """One compiled program serves every block.

    Attributes:
      num_blocks: how many there are.
      width: the members of each, over all devices. The last block is padded with repeats.
      epochs_a_call: how far a block goes before the next has its turn.
      parked: whether a block leaves the devices after its turn.
    """

    num_blocks: int
    width: int
    epochs_a_call: int
    parked: bool


def choose_blocks(
    member_state: Any,
    num_members: int,
    *,
    batch_size: int,
    steps_per_epoch: int,
    num_devices: int,
    on_cpu: bool,
    num_threads: int = 1,
) -> Blocks:
    """The blocks that waste least, given the shapes of one member's `MemberState`."""
    params = jax.tree.leaves(member_state.params)
    num_params = sum(leaf.size for leaf in params)
    state_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(member_state))
    # Each side of a weight matrix is a layer of float32 activations, or of their gradients.
    units = sum(math.prod(a.shape[:-2]) * sum(a.shape[-2:]) for a in params if a.ndim > 1)
    working_bytes = 2 * state_bytes + 6 * batch_size * units
    budget = _CPU_WORKING_BYTES if on_cpu else _ACCELERATOR_WORKING_BYTES
    overhead = _CPU_STEP_BYTES if on_cpu else _ACCELERATOR_STEP_BYTES
    share = math.ceil(num_members / num_devices)
    most = max(1, min(bucket(share, 3), budget // working_bytes))
    size = min(
        (size for size in range(1, most + 1) if size == bucket(size, 3)),
        key=lambda size: math.ceil(share / size / num_threads) * (size * working_bytes + overhead),
    )
    # An accelerator takes a block's members side by side, not one after another.
    rows = (size if on_cpu else 1) * steps_per_epoch * batch_size
    epochs = _MULTIPLY_ADDS_A_CALL // (rows * (num_params + _ROW_OVERHEAD_MULTIPLY_ADDS))
    return Blocks(
        num_blocks=math.ceil(share / size),
        width=size * num_devices,
        epochs_a_call=min(max(epochs, 1), MOST_EPOCHS_A_CALL),
        parked=share * state_bytes > _RESIDENT_STATE_BYTES,
    )
