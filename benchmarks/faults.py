"""Kill the coordinator at random moments, and check that nothing is lost or done twice."""

import argparse
import io
import random
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import psutil
from sklearn.datasets import load_digits

from fbeta_tuner import open_run
from fbeta_tuner.cli.main import main as run_command
from fbeta_tuner.results.run_directory import RunDirectory


def kill_and_resume(directory, engine, kill_count, trial_count, seed=0):
    """Finish one search through up to `kill_count` kills. Return how many there were."""
    x, y = load_digits(return_X_y=True)
    np.savez(directory / "digits.npz", x=x.reshape(-1, 8, 8) / 16, y=y)
    run, rng, stored_trials = directory / "run", random.Random(seed), []
    arguments = ["tune", "--data", str(directory / "digits.npz"), "--output", str(run)]
    search = {"engine": engine, "trials": trial_count, "epochs": 6, "workers": 1, "seed": seed}
    for key, value in search.items():
        arguments += ["--set", f"search.{key}={value}"]
    command, killed_count = [sys.executable, "-m", "fbeta_tuner", *arguments], 0
    while killed_count < kill_count:
        with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            # One kill in five lands in the start-up; the others follow a first result.
            expected_text = "Output" if rng.random() < 0.2 else "val_fbeta"
            next((line for line in process.stdout if expected_text in line), None)
            time.sleep(rng.uniform(0, 1.5))
            workers = process.children(recursive=True)
            process.kill()
            assert_processes_exit(workers)
            process.communicate()
        stored_trials = _assert_nothing_lost(run, stored_trials)
        if process.returncode != -9:
            assert process.returncode == 0
            break
        killed_count += 1
    with redirect_stdout(io.StringIO()):  # in this process, whose workers start at once
        assert run_command(arguments) == 0
    stored_trials = _assert_nothing_lost(run, stored_trials)
    assert open_run(run).summary["verified"]
    assert (
        len({repr(trial.params) for trial in stored_trials})
        == len(open_run(run).trials)
        == trial_count
    )
    return killed_count


def assert_processes_exit(workers):
    deadline = time.monotonic() + 10
    for worker in workers:
        try:
            while worker.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, "a worker outlived its coordinator"
                time.sleep(0.01)
        except psutil.NoSuchProcess:
            pass


def _assert_nothing_lost(run, before):
    after = ()
    if RunDirectory(run).has_run():
        with RunDirectory(run).open_for_reading() as storage:
            after = storage.load_state().trials
    assert len(after) >= len(before)
    for old, new in zip(before, after, strict=False):
        assert new.params == old.params and new.history[: len(old.history)] == old.history
        assert old.refits.items() <= new.refits.items()
    for trial in after:
        assert len({(job.rung, job.replica_index) for job in trial.history}) == len(trial.history)
    return after


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["optuna", "keras-tuner"])
    parser.add_argument("--kills", type=int, default=50)
    args = parser.parse_args()
    kills = searches = 0
    while kills < args.kills:
        with tempfile.TemporaryDirectory() as directory:
            kills += kill_and_resume(Path(directory), args.engine, args.kills - kills, 10, searches)
        searches += 1
    print(f"{args.engine}: {kills} kills in {searches} searches; nothing was lost or repeated.")


if __name__ == "__main__":
    main()
