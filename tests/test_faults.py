"""Real processes that are killed or interrupted, full disks, and damaged files."""

import resource
import shutil
import signal
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from benchmarks.faults import assert_processes_exit, kill_and_resume
from fbeta_tuner import InputError, tune, verify, write_report
from tests.helpers import (
    COMMAND,
    DENSE,
    QUICK,
    build_search_args,
    read_csv_rows,
    read_summary,
    run_cli,
    run_cli_process,
    wait_until,
    write_file,
)


@pytest.fixture
def arguments(tmp_path, digits_npz):
    model = write_file(tmp_path / "m.py", DENSE)
    space = ["--set", "space.units={min: 8, max: 64}"]
    return [
        "tune",
        "--data",
        digits_npz,
        "--output",
        "run",
        "--set",
        f"model={model}:build",
        *space,
    ]


@pytest.mark.parametrize("engine", ["optuna", "keras-tuner"])
@pytest.mark.slow
def test_random_kills_lose_no_result(engine, tmp_path):
    assert kill_and_resume(tmp_path, engine, kill_count=2, trial_count=5) >= 1


@pytest.mark.slow
def test_signal_saves_best_result_and_second_process_is_refused(arguments):
    arguments += build_search_args(trials=500, epochs=3, workers=1)
    with subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: read_csv_rows("run/trials.csv"))
            assert "another process" in run_cli(*arguments, status=2).stderr
            run_cli("report", "run")
            assert "has not finished" in Path("run/report.html").read_text()
            children = psutil.Process(process.pid).children(recursive=True)
            assert children and not any(
                p.net_connections() for p in [*children, psutil.Process(process.pid)]
            )
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 0
    assert_processes_exit(children)
    assert read_summary("run")["verified"] and read_summary("run")["search"]["ended_by"] == "signal"


@pytest.mark.slow
def test_second_signal_exits_without_saving(arguments):
    command = [*COMMAND, *arguments, *build_search_args(trials=500, epochs=3, workers=1)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for expected_text in ("val_fbeta", "Stopping"):
            next(line for line in process.stdout if expected_text in line)
            process.send_signal(signal.SIGINT)
    assert process.returncode == 130 and not Path("run/summary.json").exists()


def test_failed_trials_are_recorded_and_search_continues(tmp_path, digits_npz):
    faults = """
import os, time, numpy
def faulty(params, shape, classes):
    fault = params["fault"]
    if fault == "crash": os.abort()
    if fault == "hang": time.sleep(999)
    if fault == "memory": numpy.ones(2**50)
    if fault == "shape": keras.layers.Conv2D(1, 99)(keras.Input(shape))
    model = build(params, shape, classes)
    if fault == "nan": model.add(keras.layers.Rescaling(numpy.nan))
    return model
"""
    write_file(tmp_path / "m.py", DENSE + faults)
    space = [
        "--set",
        "model=m.py:faulty",
        "--set",
        "space.fault=[shape, crash, hang, memory, nan, none]",
    ]
    run_cli(
        "tune",
        "--data",
        digits_npz,
        "--output",
        "run",
        *space,
        *build_search_args(**QUICK | {"trials": 6, "timeout": 8}),
    )
    reasons = {
        row["fault"]: row["reason"]
        for row in read_csv_rows("run/trials.csv")
        if row["status"] == "failed"
    }
    expected = {
        "shape": "negative",
        "crash": "crashed",
        "hang": "hung",
        "memory": "out of memory",
        "nan": "diverged",
    }
    assert reasons.keys() == expected.keys()
    assert all(expected[fault] in reason.lower() for fault, reason in reasons.items()), reasons
    assert read_summary("run")["best"]["params"] == {"fault": "none"}


@pytest.mark.slow
def test_full_disk_is_reported_and_run_resumes(arguments):
    arguments += [
        *build_search_args(**QUICK | {"trials": 4}),
        "--set",
        "space.units=[200, 210, 220, 230]",
    ]
    limit = 200_000  # bytes a file: the state outgrows it at the second trial
    full = run_cli_process(
        *arguments,
        status=1,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    assert "disk is probably full" in full.stderr and "Traceback" not in full.stderr
    assert read_csv_rows("run/trials.csv")
    assert "Resuming" in run_cli(*arguments).stdout and len(read_csv_rows("run/trials.csv")) == 4


def execute_sql(path, statement):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(statement)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(b""), "is empty"),
        (lambda path: path.write_bytes(path.read_bytes()[:20_000]), "is damaged"),
        (lambda path: path.write_bytes(b"not a database" * 100), "is damaged"),
        (lambda path: execute_sql(path, "DELETE FROM facts"), "is empty"),
        (
            lambda path: execute_sql(path, "UPDATE facts SET json = '{' WHERE name = 'metadata'"),
            "is damaged",
        ),
        (
            lambda path: execute_sql(path, "UPDATE facts SET json = 99 WHERE name = 'format'"),
            "format 99, from a newer",
        ),
    ],
    ids=["empty", "truncated", "foreign", "cleared", "bad-record", "newer-format"],
)
def test_unusable_state_is_refused_and_no_file_changes(damage, message, completed_run, digits_npz):
    run = shutil.copytree(completed_run, Path("run"))
    damage(run / "state.db")
    before = {path.name: path.read_bytes() for path in run.iterdir()}
    for command in (lambda run: tune(data=digits_npz, output=run), verify, write_report):
        with pytest.raises(InputError, match=message):
            command(run)
    assert {path.name: path.read_bytes() for path in run.iterdir()} == before
