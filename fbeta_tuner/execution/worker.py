"""One long-lived worker process.

It is controlled through its pipes. Unlike a process pool, that opens
no port, does not run the user's main script again, and lets one worker be killed or crash alone.
"""

import os
import pickle
import signal
import tempfile
import threading
import time
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import cloudpickle

from fbeta_tuner.execution.base import JobFailedError
from fbeta_tuner.execution.hardware import WorkerResources
from fbeta_tuner.execution.processes import WorkerProcess, start_worker_process
from fbeta_tuner.records import DeviceInfo
from fbeta_tuner.training.messages import JobResult
from fbeta_tuner.utils.errors import RunError

# TensorFlow never frees all of a traced graph, so a process is replaced after this many.
MAX_COMPILATIONS_PER_PROCESS = 40


class Worker(Executor):
    """Functions may be named as "module:function", so that the caller need not import Keras."""

    def __init__(self, resources: WorkerResources) -> None:
        self.resources, self.is_closed = resources, False
        self.process_count = 0
        self._thread, self._lock = ThreadPoolExecutor(1), threading.Lock()
        self._process: WorkerProcess | None = None
        self._compilation_count = 0
        self._first_start = self._thread.submit(self._start_process)
        self._latest_start: Future[Any] = self._first_start
        self._latest_call: Future[Any] = self._first_start

    @property
    def is_idle(self) -> bool:
        """Whether a call would start at once. Raises `RunError` if the process cannot start."""
        if not (self._latest_call.done() and self._latest_start.done()):
            return False
        self._latest_start.result()
        return True

    def get_device(self) -> DeviceInfo:
        """Wait until the process has started, and return what its back end reports."""
        return self._first_start.result()

    def submit(self, function: Any, /, *args: Any, timeout: float | None = None) -> Future[Any]:  # type: ignore[override]
        """Call `function` in the process, which is killed if it takes over `timeout` seconds."""
        message = cloudpickle.dumps((function, args))
        self._latest_call = self._thread.submit(self._execute_call, message, timeout)
        return self._latest_call

    def interrupt_call(self) -> None:
        """Abandon the current call, if there is one. The process is replaced."""
        is_busy = not self._latest_call.done() and self._latest_call is not self._first_start
        if is_busy and self._process:
            self._process.kill()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = True) -> None:
        """Kill the process. With `wait`, also release its resources."""
        with self._lock:
            self.is_closed = True
            if self._process:
                self._process.kill()
        if wait:
            self._thread.shutdown(cancel_futures=True)
            self._reap_process()

    def _start_process(self) -> DeviceInfo:
        with self._lock:
            if self.is_closed:
                raise RunError("The worker has been shut down.")
            self._reap_process()
            self._log = tempfile.TemporaryFile()  # noqa: SIM115
            self._compilation_count, self.process_count = 0, self.process_count + 1
            self._process = start_worker_process(self.resources, self._log)
        if (device := self._exchange_message(None)) is None:
            raise RunError(f"A worker could not start: {self._get_exit_reason()}")
        return device

    def _execute_call(self, message: bytes, timeout: float | None) -> Any:
        if self._process is None or self._process.poll() is not None:
            self._start_process()
        assert self._process
        start_time = time.monotonic()
        timer = threading.Timer(timeout or threading.TIMEOUT_MAX, self._process.kill)
        timer.daemon = True
        timer.start()
        reply = self._exchange_message(message)
        timer.cancel()
        seconds = time.monotonic() - start_time
        if reply is None:
            has_timed_out = timeout and seconds >= timeout
            reason = f"hung: no result after {seconds:.0f} s"
            error = JobFailedError(reason if has_timed_out else self._get_exit_reason())
            value, self._compilation_count = None, MAX_COMPILATIONS_PER_PROCESS
        else:
            value, error = reply
            has_compiled = isinstance(value, JobResult) and value.timings.compile_seconds > 0
            self._compilation_count += has_compiled or error is not None
        if self._compilation_count >= MAX_COMPILATIONS_PER_PROCESS and not self.is_closed:
            self._latest_start = self._thread.submit(self._start_process)
        if error is None:
            return value
        if isinstance(error, JobFailedError):
            error.seconds = seconds
        raise error

    def _exchange_message(self, message: bytes | None) -> Any:
        """Send `message`, if any, and return the next reply, or None if the process has ended."""
        assert self._process and self._process.stdin and self._process.stdout
        try:
            if message is not None:
                pickle.dump(message, self._process.stdin)
                self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            return None

    def _get_exit_reason(self) -> str:
        assert self._process
        status = self._process.wait()
        if status == -9:
            return "its worker was killed, most likely for running out of memory"
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 2000))
        last_line = ["", *self._log.read().decode(errors="replace").strip().splitlines()][-1]
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return f"its worker crashed ({cause}). {last_line}".strip()

    def _reap_process(self) -> None:
        if self._process:
            assert self._process.stdin and self._process.stdout
            # Closing the input flushes it, which fails if the process has not read everything.
            with suppress(OSError), self._log, self._process.stdout, self._process.stdin:
                self._process.kill()
                self._process.wait()
            self._process = None
