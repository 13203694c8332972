"""config.yaml and trials.csv, when the user has edited them or has them open."""

import os
from pathlib import Path

import pytest

from fbeta_tuner import RunError
from fbeta_tuner.records import Trial, TrialStatus
from fbeta_tuner.results.run_directory import RunDirectory
from fbeta_tuner.utils.files import write_text
from tests.helpers import read_csv_rows
from tests.results.test_old_formats import copy_run

TRIALS = [Trial(n, {"units": n}, status=TrialStatus.COMPLETE, score=0.5) for n in range(3)]


def lock_file(monkeypatch, name):
    """Make `os.replace` onto the file `name` fail, as it does on Windows while that is open."""
    original_replace = os.replace

    def replace_file(source, target):
        if Path(target).name == name:
            raise PermissionError(13, "Access is denied", str(source), None, str(target))
        original_replace(source, target)

    monkeypatch.setattr(os, "replace", replace_file)


def test_locked_file_is_noted_and_updated_later(tmp_path, monkeypatch):
    directory = RunDirectory(tmp_path)
    directory.write_trials(TRIALS[:1])
    with monkeypatch.context() as patch:
        lock_file(patch, "trials.csv")
        assert not directory.write_trials(TRIALS[:2]) and not directory.write_trials(TRIALS)
    assert len(read_csv_rows("trials.csv")) == 1 and not list(tmp_path.glob("*partial*"))
    (note,) = directory.notes
    assert "trials.csv is out of date" in note
    directory.update_trials(TRIALS)
    assert len(read_csv_rows("trials.csv")) == 3 and not directory.notes
    assert not Path("previous").exists()


def test_other_locked_file_ends_in_a_message(monkeypatch):
    directory = RunDirectory(copy_run("format-2"))
    lock_file(monkeypatch, "summary.json")
    with (
        pytest.raises(RunError, match=r"summary\.json: it is read-only, or open in another"),
        directory.open_for_writing(),
    ):
        write_text(directory.summary, "{}")


def test_every_edit_is_copied_before_the_file_is_replaced(tmp_path):
    directory = RunDirectory(tmp_path)
    for index, text in enumerate(["trial,checked by\n", "trial;geprüft\n"]):
        directory.write_trials(TRIALS[: index + 1])
        Path("trials.csv").write_text(text, "utf-8")
    directory.update_trials(TRIALS)
    assert Path("trials.csv").read_text("utf-8") == "trial;geprüft\n"
    directory.write_trials(TRIALS)
    assert len(read_csv_rows("trials.csv")) == 3
    copies = [path.read_text("utf-8") for path in sorted(Path("previous/edited").iterdir())]
    assert copies == ["trial,checked by\n", "trial;geprüft\n"]
    assert "previous/edited/trials-2.csv" in directory.notes[-1]


@pytest.mark.parametrize("is_edited", [False, True])
def test_edit_is_detected_in_run_without_recorded_digests(is_edited):
    directory = RunDirectory(copy_run("format-2"))
    if is_edited:
        directory.config.write_text(directory.config.read_text() + "# approved by QA\n")
    with directory.open_for_writing() as storage:
        directory.write_config(storage.load_metadata().config | {"model": "other"})
        directory.write_trials(TRIALS)
    copies = [path.read_text() for path in directory.path.glob("previous/edited/*")]
    assert ["approved by QA" in text for text in copies] == [True] * is_edited
