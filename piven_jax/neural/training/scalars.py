"""Scalars for TensorBoard."""

import contextlib
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary


@contextlib.contextmanager
def scalar_log(folder: Path) -> Iterator[Callable[[int, Mapping[str, float]], None]]:
    """Yields a function that logs a step's scalars, in place of whatever `folder` held.

    It writes at once: `SummaryWriter`'s thread would die of a full disk, and leave a run waiting.
    """
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    with contextlib.closing(EventsWriter(str(folder.absolute() / "events"))) as writer:

        def log(step: int, scalars: Mapping[str, float]) -> None:
            values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
            writer.write_event(
                Event(wall_time=time.time(), step=step, summary=Summary(value=values))
            )
            writer.flush()

        yield log
