"""Work shared out over the cores, by threads."""

import ctypes
import platform
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from piven_jax.core.runtime import available_cores

T = TypeVar("T")
_HAS_GLIBC = sys.platform == "linux" and platform.libc_ver()[0] == "glibc"


def in_threads(function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    """`map` with a thread for each core. A single item stays on this thread."""
    if len(items := list(items)) < 2:
        return [function(item) for item in items]
    with ThreadPoolExecutor(available_cores()) as pool:
        return list(pool.map(function, items))


def one_blas_thread() -> AbstractContextManager:
    """For work that is shared out by fold or by rows. BLAS's threads would only spin beside it."""
    from threadpoolctl import threadpool_limits

    return threadpool_limits(1, "blas")


def release_memory() -> None:
    """glibc keeps what each thread has freed, so a process that fits again would only grow."""
    if _HAS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


def reuse_memory() -> None:
    """For a command that trains on images, before it starts any thread.

    glibc would map each step's buffers afresh, and the page faults take a third of the step. Only
    its first arena keeps buffers so large. Huge ones are still returned, as it reuses them badly.
    """
    trim_threshold, mmap_threshold, arena_max = -1, -3, -8
    if _HAS_GLIBC and (mallopt := ctypes.CDLL(None).mallopt)(mmap_threshold, 2**29):
        mallopt(trim_threshold, 2**30)
        mallopt(arena_max, 1)
