"""A real scheduler and two workers on loopback, with TLS and separate directories."""

import os
import subprocess
import sys
from pathlib import Path

import dask
import distributed
import keras
import pytest

from fbeta_tuner import tune
from tests.helpers import DENSE, QUICK, write_file

DASK = Path(sys.executable).parent / "dask"


@pytest.fixture
def cluster(tmp_path):
    secrets = distributed.Security.temporary()
    key, cert = (
        write_file(tmp_path / "key.pem", secrets.tls_client_key),
        write_file(tmp_path / "cert.pem", secrets.tls_ca_file),
    )
    settings = {
        "DASK_DISTRIBUTED__COMM__TLS__CA_FILE": cert,
        "DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION": True,
    }
    for role in ("CLIENT", "WORKER", "SCHEDULER"):
        settings |= {
            f"DASK_DISTRIBUTED__COMM__TLS__{role}__KEY": key,
            f"DASK_DISTRIBUTED__COMM__TLS__{role}__CERT": cert,
        }
    environment, processes = os.environ | {name: str(value) for name, value in settings.items()}, []

    client_settings = {
        f"distributed.comm.tls.{name}": str(path)
        for name, path in (("ca-file", cert), ("client.cert", cert), ("client.key", key))
    }

    def start_node(*args):
        directory = tmp_path / f"node{len(processes)}"
        directory.mkdir()
        common = [
            "--host",
            "127.0.0.1",
            "--protocol",
            "tls",
            "--no-dashboard",
            "--dashboard-address",
            "127.0.0.1:0",
        ]
        command = [DASK, *args, *common, "--scheduler-file", tmp_path / "scheduler.json"]
        processes.append(
            subprocess.Popen(
                command,
                cwd=directory,
                env=environment | {"DASK_TEMPORARY_DIRECTORY": str(directory)},
            )
        )
        return processes[-1]

    try:
        start_node("scheduler", "--port", "0")
        security = distributed.Security(
            True, tls_ca_file=str(cert), tls_client_cert=str(cert), tls_client_key=str(key)
        )
        with (
            distributed.Client(
                scheduler_file=str(tmp_path / "scheduler.json"), security=security
            ) as client,
            dask.config.set(client_settings),
        ):
            yield client, lambda: start_node("worker", "--nthreads", "1", "--no-nanny")
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.mark.slow
def test_workers_join_and_die_and_share_no_files(cluster, tmp_path, digits_npz):
    client, add_worker = cluster
    first = add_worker()
    (tmp_path / "package").mkdir()
    write_file(tmp_path / "package/parts.py", DENSE)
    write_file(
        tmp_path / "m.py",
        """
        import os, time
        from package import parts
        def build(params, shape, classes):
            open("built", "a").write(parts.__file__ + "\\n")
            if os.getcwd().endswith("node1") and params["units"] != 8:
                time.sleep(999)  # so that the first worker is killed under a job
            return parts.build(params, shape, classes)
        """,
    )
    workers = [first]

    def change_workers(row):
        if len(workers) == 1:
            workers.append(add_worker())
        elif Path("node2/built").exists():
            first.kill()

    config = {"search": QUICK | {"trials": 3}, "space": {"units": [8, 9, 10]}}
    run = tune(
        config,
        data=digits_npz,
        model="m.py:build",
        cluster=client.scheduler.address,
        on_trial=change_workers,
    )
    assert first.wait(10) == -9 and run.summary["verified"]
    assert len(run.trials) == 3 and not run.trials.reason.any()
    assert run.summary["model"]["refit_count"] == 1
    for node in ("node1", "node2"):  # each got its own copy of the code, once
        (source,) = set(Path(node, "built").read_text().split())
        assert source.startswith(str(tmp_path / node))
    assert not list(Path("node2").rglob("*.npy"))

    def build(params, shape, classes):
        return keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(classes)])

    search = QUICK | {"trials": 1, "refit": False}
    assert tune({"search": search}, data=digits_npz, model=build, cluster=client).summary[
        "verified"
    ]
