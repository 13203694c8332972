"""Worker processes, forked from the server that has imported Keras."""

import os
import time

import numpy as np
import psutil
import pytest

from fbeta_tuner.execution.base import JobFailedError
from fbeta_tuner.execution.local_executor import LocalExecutor
from tests.helpers import wait_until


def test_worker_sees_the_current_environment_and_directory(tmp_path, monkeypatch):
    server_pids = set()
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        monkeypatch.setenv(f"VARIABLE_{name}", name)
        with LocalExecutor(1) as executor:
            names = executor.submit(lambda: [n for n in os.environ if "VARIABLE_" in n]).result()
            assert names == [f"VARIABLE_{name}"]
            assert executor.submit(os.getcwd).result() == str(tmp_path / name)
            server_pids.add(executor.submit(os.getppid).result())
        monkeypatch.delenv(f"VARIABLE_{name}")
    assert len(server_pids) == 1


def test_crashed_or_hung_process_is_replaced_and_shutdown_ends_it():
    with LocalExecutor(1) as executor:
        (worker,) = executor.workers
        with pytest.raises(JobFailedError, match="exit status 3"):
            executor.submit(os._exit, 3).result()
        with pytest.raises(JobFailedError, match="hung"):
            worker.submit(time.sleep, 60, timeout=0.2).result()
        pid = executor.submit(os.getpid).result()
        assert worker.process_count == 3
    assert wait_until(lambda: not psutil.pid_exists(pid), seconds=10)


def test_failed_import_is_reported(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "misspelt")
    with LocalExecutor(1) as executor, pytest.raises(RuntimeError, match=r"not start.*misspelt"):
        executor.get_device()


def test_failure_reason_keeps_shapes_but_not_tensor_values():
    def raise_with_pixels():
        raise ValueError(f"shape [64,28,28,1] has x = {np.full((2, 8, 8), 0.7125)} in layer")

    with LocalExecutor(1) as executor, pytest.raises(JobFailedError) as failure:
        executor.submit(raise_with_pixels).result()
    assert str(failure.value) == "ValueError: shape [64,28,28,1] has x = [...]in layer"
