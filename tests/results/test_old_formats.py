"""The format-1 directories are runs that release 0.1.0 wrote for `create_stripes()`.

One is finished, and one was killed during its final training. format-2 is a finished run from
before refits, calibrators and row hashes were stored. Never write any of them again.
"""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from fbeta_tuner import audit, decide, evaluate, export, open_run, tune, verify, write_report
from fbeta_tuner.results.run_directory import RunDirectory
from fbeta_tuner.storage.sqlite import ArrayKey


def create_stripes():
    """Synthetic images with vertical, horizontal or no stripes, under fixed noise."""
    labels = np.arange(90) % 3
    rows, columns = np.mgrid[:6, :6]
    patterns = np.stack([columns % 2, rows % 2, 0 * rows])
    speckle = (np.arange(90 * 36).reshape(90, 6, 6) ** 2 * 31) % 1009 // 8
    return (patterns[labels] * 60 + speckle).astype("uint8"), np.array(
        ["upright", "level", "none"]
    )[labels]


def copy_run(name, target="run"):
    return shutil.copytree(Path(__file__).parent / name, Path(target))


def load_run(path):
    with RunDirectory(path).open_for_reading() as storage:
        return storage.load_state(), storage.load_arrays(ArrayKey.SPLIT)


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_finished_run_opens_in_every_command_without_being_modified(name):
    run, (images, labels) = open_run(copy_run(name)), create_stripes()
    contents = {path: path.read_bytes() for path in run.path.iterdir()}
    assert verify(run, (images, labels))["test.fbeta"] > 0.5
    frame = run.predict(images)
    assert (frame.label == labels).mean() > 0.5 and frame.probability.between(0, 1).all()
    assert run.trials.status[0] == "complete" and len(run.trials) == 2
    assert "expected calibration error" in write_report(run).read_text()
    assert decide(run, 4, "other").summary["calibrator"]
    assert export(run, "saved_model").path.is_dir()
    assert evaluate(run, (images + 1, labels))["row_count"] == len(labels)
    assert set(audit(run, data=(images, labels), seconds=1).label) <= set(labels)
    assert tune(run.path / "config.yaml", data=(images, labels), output=run).summary == run.summary
    assert all(path.read_bytes() == content for path, content in contents.items())


def test_extension_keeps_split_trials_and_space_and_drops_images():
    """The run is at its default path, and the command is the one that started it."""
    path = copy_run("format-1", "results/arrays-9de0474c")
    before, split = load_run(path)
    space = {
        "depth": 1,
        "filters": 4,
        "stride": 1,
        "pooling": "flatten",
        "dense_units": 0,
        "shift": 0,
    }
    run = tune({"search": {"trials": 3, "workers": 1}, "space": space}, data=create_stripes())
    assert run.path == path.absolute() and len(run.trials) == 3 and run.summary["verified"]
    after, new_split = load_run(path)
    assert all(np.array_equal(split[key], new_split[key]) for key in split)
    assert after.trials[2].params.keys() == before.trials[0].params.keys()
    for old, new in zip(before.trials, after.trials, strict=False):
        assert new.params == old.params and new.history[: len(old.history)] == old.history
    with closing(sqlite3.connect(path / "state.db")) as connection:
        names = {name for (name,) in connection.execute("SELECT name FROM blobs")}
    assert "split" in names and not names & {"sample", "mistakes"}
    assert verify(run, create_stripes())["test.fbeta"] == run.summary["test"]["fbeta"]


def test_interrupted_run_reports_and_resumes():
    path = copy_run("format-1-interrupted")
    before, _ = load_run(path)
    (slot,) = before.progress.slots
    assert 0 < slot.progress < 1 and slot.checkpoint and len(before.trials) == 5
    assert "has not finished" in write_report(path).read_text()
    run = tune(path / "config.yaml", data=create_stripes(), output=path)
    after, _ = load_run(path)
    assert run.summary["verified"] and len(after.trials) == 5
    assert [s.key for s in after.progress.slots] == [slot.key] and after.progress.slots[
        0
    ].progress == 1
    assert after.trials[0].history[: len(before.trials[0].history)] == before.trials[0].history
