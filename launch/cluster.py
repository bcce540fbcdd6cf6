"""The flags that join several processes into one run, and a short error when one goes missing.

JAX answers a lost peer by aborting the process from native code, with a page of logs. So the work
runs in a child process whose native logs go to a file, and its parent says what happened.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from absl import flags

from piven_jax.errors import UserError, check_at_least

# Set in the child alone: the descriptor of the user's standard error.
_STDERR_VARIABLE = "PIVEN_SUPERVISOR_STDERR"
_LOST_PEER_STATUS = 75
_LOST_PEER_SIGNS = ("JAX distributed service detected fatal errors", "Gloo", "oordination service")
_JOINED = "piven: every process has joined"
_LOG_LINES_SHOWN = 20


class Cluster(NamedTuple):
    """This process's place in the run. `timeout` is in seconds."""

    coordinator: str
    num_processes: int
    process_id: int
    timeout: int


def define_cluster_flags() -> None:
    """The flags that `read_cluster` reads."""
    flags.DEFINE_string("coordinator", None, "HOST:PORT of process 0, to use several machines.")
    flags.DEFINE_integer("num_processes", None, "How many processes run this command together.")
    flags.DEFINE_integer("process_id", None, "Which of them this is, from 0.")
    flags.DEFINE_integer("peer_timeout", 120, "Seconds to wait for a missing process.")


def read_cluster() -> Cluster | None:
    """The checked flags, or None for a process on its own."""
    given: dict[str, Any] = {name: flags.FLAGS[name].value for name in Cluster._fields[:3]}
    missing = [f"--{name}" for name, value in given.items() if value is None]
    if len(missing) == len(given):
        return None
    if missing:
        raise UserError(f"To run on several machines, also give {' and '.join(missing)}.")
    cluster = Cluster(**given, timeout=flags.FLAGS.peer_timeout)
    host, _, port = cluster.coordinator.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise UserError(
            f"--coordinator must be HOST:PORT, such as node1:29500, not {cluster.coordinator!r}."
        )
    check_at_least("--num_processes", cluster.num_processes)
    check_at_least("--peer_timeout", cluster.timeout, 5)
    if not 0 <= cluster.process_id < cluster.num_processes:
        raise UserError(
            f"--process_id must be from 0 to {cluster.num_processes - 1}, not {cluster.process_id}."
        )
    return cluster if cluster.num_processes > 1 else None


def run_together(cluster: Cluster, work: Callable[[], object]) -> None:
    """Joins the other processes and does `work`, in a child that runs this very command again."""
    if _STDERR_VARIABLE in os.environ:
        _work_as_child(cluster, work)
    else:
        _supervise(cluster)


def _check_can_listen(coordinator: str) -> None:
    """gRPC would crash on a foreign address, and quietly share a port with another run."""
    host, _, port = coordinator.rpartition(":")
    family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
    try:
        socket.create_server((host.strip("[]"), int(port)), family=family).close()
    except OSError as error:
        raise UserError(
            f"Process 0 cannot listen on {coordinator}: {error.strerror}. "
            "--coordinator must name its machine and a free port."
        ) from None


def _supervise(cluster: Cluster) -> None:
    if cluster.process_id == 0:
        _check_can_listen(cluster.coordinator)
    stderr = os.dup(sys.stderr.fileno())
    with tempfile.TemporaryFile("w+", errors="replace") as file:
        with subprocess.Popen(
            [sys.executable, *sys.orig_argv[1:]],
            stdin=subprocess.PIPE,
            stderr=file,
            pass_fds=[stderr],
            env={**os.environ, _STDERR_VARIABLE: str(stderr)},
        ) as child:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda *_: child.terminate())
            status = child.wait()
        file.seek(0)
        log = file.read()
    if status == _LOST_PEER_STATUS or (status == -signal.SIGABRT and _is_about_a_peer(log)):
        raise UserError(_lost_peer(cluster, has_joined=_JOINED in log))
    if status < 0:
        if -status not in (signal.SIGKILL, signal.SIGTERM):
            print(*log.splitlines()[-_LOG_LINES_SHOWN:], sep="\n", file=sys.stderr)
        raise UserError(
            f"Process {cluster.process_id} was ended by {signal.Signals(-status).name}. "
            "Start all the processes again to go on from the last checkpoint."
        )
    sys.exit(status)


def _is_about_a_peer(text: str) -> bool:
    return any(sign in text for sign in _LOST_PEER_SIGNS)


def _lost_peer(cluster: Cluster, has_joined: bool) -> str:
    if has_joined:
        return (
            f"Another process has ended, or was silent for {cluster.timeout} s (--peer_timeout). "
            "Start all of them again to go on from the last checkpoint."
        )
    return (
        f"The {cluster.num_processes} processes did not all reach {cluster.coordinator} within "
        f"{cluster.timeout} s. Start each with its own --process_id, or raise --peer_timeout."
    )


def _end_with_parent(pipe: int) -> None:
    """The pipe closes when the parent dies, even of SIGKILL."""
    os.read(pipe, 1)
    os._exit(1)


def _work_as_child(cluster: Cluster, work: Callable[[], object]) -> None:
    from piven_jax.neural import distributed

    sys.stderr = os.fdopen(int(os.environ.pop(_STDERR_VARIABLE)), "w", buffering=1)
    threading.Thread(target=_end_with_parent, args=[sys.stdin.fileno()], daemon=True).start()
    # Gloo announces each connection on the native standard output.
    sys.stdout = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    try:
        distributed.initialize(*cluster)
        os.write(2, f"{_JOINED}\n".encode())
        work()
        distributed.from_writer(0)  # The others stay until the results are written.
    except (RuntimeError, ValueError) as error:
        if isinstance(error, UserError) or not _is_about_a_peer(str(error)):
            raise
        os._exit(_LOST_PEER_STATUS)  # A normal exit would wait for the lost process.
