"""Starting worker processes: by forking a server that has imported Keras, or else from scratch.

Importing TensorFlow takes seconds of CPU time. With the fork server, that is paid once for all
workers, their replacements, and later calls from the same Python process.
"""

import atexit
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from typing import IO, Protocol

from fbeta_tuner.execution.hardware import WorkerResources

WORKER_MODULE = "fbeta_tuner.execution.worker_main"
SERVER_MODULE = "fbeta_tuner.execution.fork_server"
# Variables that the libraries read on import, so that a server cannot be shared if they differ.
IMPORT_VARIABLE_PREFIXES = ("KERAS_BACKEND", "KERAS_HOME", "TF_", "XLA_")


class WorkerProcess(Protocol):
    """The part of `subprocess.Popen` that a worker needs."""

    stdin: IO[bytes] | None
    stdout: IO[bytes] | None

    def kill(self) -> None: ...

    def poll(self) -> int | None: ...

    def wait(self) -> int: ...


def start_worker_process(resources: WorkerResources, log: IO[bytes]) -> WorkerProcess:
    """Start a process that runs `worker_main`, with its output going to `log`."""
    if server := start_fork_server(resources):
        return ForkedProcess(server, resources, log)
    return _spawn_module(
        [WORKER_MODULE, str(resources.thread_count)],
        resources.get_environment(),
        subprocess.PIPE,
        subprocess.PIPE,
        log,
    )


def preload_libraries(device: str) -> None:
    """Begin importing Keras for the workers of `search.device`, before the caller's own imports."""
    if device == "cpu" or not shutil.which("nvidia-smi"):
        start_fork_server(WorkerResources(1, is_cpu_only=device == "cpu"))


def start_fork_server(resources: WorkerResources) -> "ForkServer | None":
    """Return a running server for workers like this one, or None if forking is not safe.

    macOS's system libraries and CUDA do not survive a fork, and torch picks its device on import.
    """
    global _server
    environment = resources.get_environment()
    backend = environment.get("KERAS_BACKEND", "tensorflow")
    if sys.platform != "linux" or resources.gpu is not None or backend == "torch":
        return None
    prefixes = IMPORT_VARIABLE_PREFIXES + (("JAX_",) if backend == "jax" else ())
    key = {name: value for name, value in environment.items() if name.startswith(prefixes)}
    with _server_lock:
        if _server is None or _server.key != key or _server.process.poll() is not None:
            if _server:
                _server.retire()
            _server = ForkServer(key, environment)
        return _server


class ForkServer:
    """The coordinator's handle on a process that runs `fork_server`."""

    def __init__(self, key: dict[str, str], environment: dict[str, str]) -> None:
        self.key, self.log = key, tempfile.TemporaryFile()  # noqa: SIM115
        self.connection, remote = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with remote:
            self.process = _spawn_module(
                [SERVER_MODULE], environment, remote.fileno(), self.log, self.log
            )
        atexit.register(self.shutdown)

    def retire(self) -> None:
        """Let the server exit after its last worker."""
        self.connection.close()
        threading.Thread(target=self.process.wait, daemon=True).start()

    def shutdown(self) -> None:
        """Kill the server. Its workers exit when their own sockets close."""
        with self.connection, self.log:
            self.process.kill()


class ForkedProcess:
    """A worker that is the server's child. It is killed when its control socket closes."""

    def __init__(self, server: ForkServer, resources: WorkerResources, log: IO[bytes]) -> None:
        self._server, self._log = server, log
        self._status: int | None = None
        self._data, remote_data = socket.socketpair()
        self._control, remote_control = socket.socketpair()
        self.stdin: IO[bytes] | None = self._data.makefile("wb")
        self.stdout: IO[bytes] | None = self._data.makefile("rb")
        settings = {
            "thread_count": resources.thread_count,
            "environment": resources.get_environment(),
            "path": _list_import_paths(),
            "directory": os.getcwd(),
        }
        with remote_data, remote_control, tempfile.TemporaryFile("w+") as settings_file:
            json.dump(settings, settings_file)
            settings_file.seek(0)
            files = (settings_file, remote_data, log, remote_control)
            socket.send_fds(server.connection, [b"fork"], [file.fileno() for file in files])

    def kill(self) -> None:
        """It does not wait for the server, which may still be importing."""
        if self._status is None:
            self._status = -signal.SIGKILL
        for connection in (self._control, self._data):
            with connection, suppress(OSError):  # it is already closed
                connection.shutdown(socket.SHUT_RDWR)

    def poll(self) -> int | None:
        with suppress(BlockingIOError):
            return self._receive_status(socket.MSG_DONTWAIT)
        return None

    def wait(self) -> int:
        return self._receive_status(0)

    def _receive_status(self, flags: int) -> int:
        if self._status is None:
            if message := self._control.recv(16, flags):
                self._status = int(message)
            elif self._status is None:  # the server has ended, and its log has the reason
                self._status = self._server.process.wait()
                self._server.log.seek(0)
                shutil.copyfileobj(self._server.log, self._log)
        return self._status


_server: ForkServer | None = None
_server_lock = threading.Lock()


def _spawn_module(
    arguments: list[str],
    environment: dict[str, str],
    stdin: int,
    stdout: int | IO[bytes],
    stderr: IO[bytes],
) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", *arguments],
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        env=environment | {"PYTHONPATH": os.pathsep.join(_list_import_paths())},
        start_new_session=True,  # Ctrl-C is for the coordinator to handle
    )


def _list_import_paths() -> list[str]:
    return [os.path.abspath(path) for path in sys.path]
