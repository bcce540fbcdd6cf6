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

    glibc would map each step's large buffers afresh, and the page faults can take longer than the
    step. Only its first arena keeps buffers so large.
    """
    if _HAS_GLIBC:
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        for option, value in {trim_threshold: -1, mmap_max: 0, arena_max: 1}.items():
            ctypes.CDLL(None).mallopt(option, value)
