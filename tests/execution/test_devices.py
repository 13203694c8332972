"""Which device and how many workers a machine gets."""

import os

import pytest

from fbeta_tuner import InputError
from fbeta_tuner.execution.dask_executor import NodeInfo, Slot, assign_slots
from fbeta_tuner.execution.hardware import allocate_worker_resources
from fbeta_tuner.execution.local_executor import LocalExecutor
from tests.helpers import write_file


@pytest.fixture
def unusable_gpu(tmp_path, monkeypatch):
    """nvidia-smi lists a GPU whose id no real device has."""
    write_file(tmp_path / "nvidia-smi", "#!/bin/sh\necho 'GPU 0: Test'\n").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "99")


def test_each_gpu_gets_one_worker_with_a_share_of_the_cores(monkeypatch):
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "65536")
    allocation = allocate_worker_resources(None, 16, ("0", "1"))
    assert [(resources.thread_count, resources.gpu) for resources in allocation] == [
        (8, "0"),
        (8, "1"),
    ]
    environment = allocation[1].get_environment()
    assert (
        environment["CUDA_VISIBLE_DEVICES"] == "1" and "MALLOC_TRIM_THRESHOLD_" not in environment
    )


def test_unusable_gpu_falls_back_to_cpu_workers_and_says_what_to_install(unusable_gpu):
    with LocalExecutor(device="auto", core_count=2) as executor:
        assert executor.worker_count == 1
        assert executor.get_device().kind == "cpu" and executor.worker_count == 2
        assert "NVIDIA GPU is present" in executor.device_note and "gpu" in executor.device_note


def test_required_gpu_that_is_unusable_is_refused(unusable_gpu):
    with (
        LocalExecutor(device="gpu") as executor,
        pytest.raises(InputError, match=r"search\.device"),
    ):
        executor.get_device()


def test_dask_workers_on_one_host_divide_its_gpus():
    gpus = ("0", "1", "2", "3")
    shared = {f"w{index}": NodeInfo("a", gpus) for index in range(4)}
    slots = assign_slots(shared, [])
    assert (
        len({slot.address for slot in slots})
        == len({slot.index for slot in slots})
        == len(slots)
        == 4
    )
    nodes = {"w0": shared["w0"], "cpu1": NodeInfo("b", (None,)), "cpu2": NodeInfo("b", (None,))}
    after_loss = assign_slots(nodes, slots)
    assert set(after_loss) == {Slot("w0", i) for i in range(4)} | {Slot("cpu1", 0), Slot("cpu2", 0)}
