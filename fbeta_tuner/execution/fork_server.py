"""The program that imports Keras once, and then forks a worker for each request.

It runs no Keras operation, so the back end has started no threads at the time of a fork. A
request on standard input carries four descriptors: the settings, the worker's data socket, its
log, and a control socket. Closing that socket kills the worker, and the exit status is sent on it.
"""

import importlib
import json
import os
import select
import signal
import socket
import sys
import tempfile
import traceback
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

from fbeta_tuner.execution import worker_main


@dataclass(frozen=True)
class Child:
    """`sentinel` is a pipe that reaches its end when the process exits."""

    pid: int
    control: int
    sentinel: int


def main() -> None:
    """Serve requests until the coordinator has disconnected and every worker has ended."""
    requests = socket.socket(fileno=0)
    worker_main.import_libraries()
    children: list[Child] = []
    is_accepting = True
    while is_accepting or children:
        descriptors = [fd for child in children for fd in (child.control, child.sentinel)]
        readable = select.select(descriptors + [0] * is_accepting, [], [])[0]
        for child in [c for c in children if c.control in readable or c.sentinel in readable]:
            children.remove(child)
            _reap_child(child)
        if 0 in readable:
            message, received, _, _ = socket.recv_fds(requests, 16, 4)
            is_accepting = bool(message)
            if is_accepting:
                children.append(_fork_child(received, children))
    os._exit(0)  # the libraries' exit handlers take a second


def _fork_child(received: list[int], siblings: list[Child]) -> Child:
    settings, data, log, control = received
    sentinel, sentinel_writer = os.pipe()
    if (pid := os.fork()) == 0:
        for descriptor in (
            control,
            sentinel,
            *(d for c in siblings for d in (c.control, c.sentinel)),
        ):
            os.close(descriptor)
        _run_worker(settings, data, log)
    for descriptor in (settings, data, log, sentinel_writer):
        os.close(descriptor)
    return Child(pid, control, sentinel)


def _run_worker(settings_descriptor: int, data: int, log: int) -> NoReturn:
    """Take on the state that a process started by the coordinator right now would have."""
    try:
        for source, target in ((data, 0), (data, 1), (log, 2)):
            os.dup2(source, target)
        os.close(data)
        os.close(log)
        with open(settings_descriptor) as file:
            settings = json.load(file)
        for name in os.environ.keys() - settings["environment"].keys():
            if not name.startswith("TF_"):  # those were set for the import, and are read later too
                del os.environ[name]
        os.environ.update(settings["environment"])
        os.chdir(settings["directory"])
        sys.path[:], tempfile.tempdir = settings["path"], None
        importlib.invalidate_caches()
        worker_main.serve_calls(settings["thread_count"])
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _reap_child(child: Child) -> None:
    os.kill(child.pid, signal.SIGKILL)  # an exit status that is already set stays
    status = os.waitstatus_to_exitcode(os.waitpid(child.pid, 0)[1])
    with suppress(BrokenPipeError):  # the coordinator asked for the kill, or has ended
        os.write(child.control, str(status).encode())
    os.close(child.control)
    os.close(child.sentinel)


if __name__ == "__main__":
    main()
