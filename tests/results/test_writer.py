"""What `tune` saves, keeps and repairs."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import pytest

from fbeta_tuner import InputError, RunError, decide, load_best, open_run, tune
from fbeta_tuner.cli.main import main
from fbeta_tuner.results import artifacts
from fbeta_tuner.results.previous_model import is_improvement
from fbeta_tuner.results.run_directory import RunDirectory
from fbeta_tuner.results.summary import Summary
from fbeta_tuner.tasks.base import Predictions
from tests.helpers import (
    DENSE,
    QUICK,
    build_search_args,
    load_shuffled_digits,
    make_noisy_defects,
    read_csv_rows,
    read_summary,
    write_file,
)
from tests.results.test_generated_files import lock_file
from tests.results.test_old_formats import create_stripes


def resume_run(run, trials=3):
    return main(
        ["tune", str(run / "config.yaml"), "--output", str(run), *build_search_args(trials=trials)]
    )


def edit_recorded_score(run, score):
    summary = read_summary(run)
    summary["rule"]["val_fbeta"] = score
    summary["held_out_val_fbeta" if summary["model"]["refit_count"] else "saved_val_fbeta"] = score
    (run / "summary.json").write_text(json.dumps(summary))


def test_summary_and_console_have_baseline_precision_and_device(completed_run):
    summary, output = read_summary(completed_run), (completed_run.parent / "output.txt").read_text()
    assert summary["baseline"]["val_fbeta"] == pytest.approx(0.1)
    assert summary["baseline"]["test_fbeta"] == pytest.approx(0.1)
    for key in ("precision", "recall"):
        lower, upper = summary["test"][f"{key}_interval"]
        expected = np.mean([row[key] for row in summary["test"]["classes"]])
        assert lower < summary["test"][key] == pytest.approx(expected) and expected <= upper
    assert (summary["device"], summary["backend"]) == ("cpu", keras.backend.backend())
    assert summary["latency_ms"] > 0 and summary["signal"]["status"] == "significant"
    assert "Baseline test 0.1000" in output and "precision 0." in output and "Device" in output
    assert "(s)" not in output and "rung" not in output
    assert max(len(line) for line in output.splitlines() if "/" not in line) <= 80


def test_saved_model_takes_training_values_in_plain_keras(binary_run):
    images, labels = make_noisy_defects()
    scores = keras.saving.load_model(binary_run.path / "best.keras")(images[..., None])
    assert np.mean(np.take(binary_run.classes, np.argmax(scores, axis=1)) == labels) > 0.7
    assert 0.1 < np.mean(np.argmax(scores, axis=1) == 0) < 0.5
    assert "values from 0 to 1." in (binary_run.path / "report.html").read_text()


def test_load_best_refuses_other_range_and_saves_as_stock_keras(binary_run):
    model, images = load_best(binary_run), make_noisy_defects()[0][:8, ..., None].astype("float32")
    for call in (model, model.predict, model.predict_on_batch, lambda x: model.predict(x=x)):
        for inputs in (images * 255, keras.ops.convert_to_tensor(images * 255)):
            with pytest.raises(InputError, match="the model takes 0 to 1"):
                call(inputs)
    inputs = keras.Input(images.shape[1:])
    keras.Model(inputs, model(inputs)).save("nested.keras")
    model.save("copy.keras")
    for path in ("nested.keras", "copy.keras"):
        actual = keras.saving.load_model(path)(images)
        np.testing.assert_allclose(actual, model.predict(images, verbose=0), atol=1e-6)


def test_random_labels_fail_every_time_and_keep_files(capsys):
    images = load_shuffled_digits()[0][:800]
    np.savez("random.npz", x=images, y=np.random.default_rng(0).integers(0, 2, 800))
    model = f"model={write_file(Path('dense.py'), DENSE)}:build"
    command = ["tune", "--data", "random.npz", "--output", "run", "--set", model]
    for _ in range(2):
        assert main([*command, *build_search_args(**QUICK)]) == 1
        output, message = capsys.readouterr()
        assert "learned nothing" in message and "labels are random" in message
        assert "NOT usable" in output and "verified" not in output
    summary = read_summary("run")
    assert not summary["verified"] and summary["test"]["evaluations"] == 1
    assert load_best("run").output_shape == (None, 2)
    assert 'class="badge error"' in Path("run/report.html").read_text()
    with pytest.raises(RunError, match="learned nothing"):
        decide("run", 2, "new")


def test_extension_without_improvement_keeps_model_and_test_count(run, capsys, monkeypatch):
    """config.yaml has been edited, and trials.csv is open in a spreadsheet."""
    edit_recorded_score(run, 1.0)
    model, before = (run / "best.keras").read_bytes(), read_summary(run)
    config = (run / "config.yaml").read_text() + "# approved by QA\n"
    (run / "config.yaml").write_text(config)
    with monkeypatch.context() as patch:
        lock_file(patch, "trials.csv")
        assert resume_run(run, trials=4) == 0
    after = read_summary(run)
    assert (run / "best.keras").read_bytes() == model and after["test"] == before["test"]
    assert after["search"]["trials"] == 4 and not (run / "previous/1").exists()
    output = capsys.readouterr().out
    assert "best.keras is unchanged" in output and "trials.csv is out of date" in output
    assert "previous/edited/config-1.yaml" in output
    assert (run / "previous/edited/config-1.yaml").read_text() == config
    # The weights stay stored, although the extension has trained other models since.
    (run / "best.keras").write_bytes(model[:5000])
    assert resume_run(run, trials=4) == 0
    assert "best.keras is damaged" in capsys.readouterr().out
    assert len(read_csv_rows(run / "trials.csv")) == 4
    rebuilt = read_summary(run)
    assert rebuilt["test"] == before["test"]
    assert rebuilt["model"]["sha256"] == artifacts.hash_path(run / "best.keras")
    images = load_shuffled_digits()[0][:50, ..., None]
    Path("original.keras").write_bytes(model)
    expected = keras.saving.load_model("original.keras")(images)
    np.testing.assert_array_equal(load_best(run)(images), expected)


def test_better_extension_archives_previous_model_and_exports(run):
    edit_recorded_score(run, 0.5)
    (run / "best.onnx").write_text("an export of the previous model")
    artifacts.record_export(RunDirectory(run), run / "best.onnx")
    model = (run / "best.keras").read_bytes()
    with RunDirectory(run).open_for_writing() as storage:  # so that it resumes without training
        storage.update_metadata(stop_reason=None)
    assert resume_run(run) == 0
    assert read_summary(run)["test"]["evaluations"] == 2
    assert (run / "previous/1/best.keras").read_bytes() == model
    assert read_summary(run / "previous/1")["test"]["evaluations"] == 1
    assert (run / "previous/1/best.onnx").exists() and not (run / "best.onnx").exists()


@pytest.mark.parametrize(("name", "status"), [("best.keras", 1), ("report.html", 2)])
def test_extension_refuses_to_replace_users_file(run, name, status, capsys):
    keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)]).save("users.keras")
    shutil.copy("users.keras", run / name)
    assert resume_run(run, trials=4) == status
    assert "will not be replaced" in capsys.readouterr().err
    assert (run / name).read_bytes() == Path("users.keras").read_bytes()
    assert len(open_run(run).trials) == 3


@pytest.mark.parametrize(
    ("saved_score", "saved_status", "status", "expected"),
    [
        (0.9, "significant", "significant", True),
        (1.0, "significant", "significant", False),
        (0.9, "significant", "absent", False),
        (1.0, "absent", "significant", True),
        (1.0, "absent", "absent", False),
    ],
)
def test_only_better_or_first_usable_model_is_improvement(
    completed_run, saved_score, saved_status, status, expected
):
    fields = read_summary(completed_run)
    fields["rule"]["val_fbeta"] = fields["saved_val_fbeta"] = saved_score
    fields["held_out_val_fbeta"] = saved_score
    fields["signal"]["status"], fields["verified"] = saved_status, saved_status != "absent"
    previous, labels = Summary.model_validate(fields), np.arange(100) % 10
    perfect, signal = (
        Predictions(labels, np.eye(10)[labels]),
        replace(previous.signal, status=status),
    )
    assert is_improvement(previous.evaluator, perfect, signal, previous, 100) == expected


def test_damaged_format_1_model_is_rebuilt():
    run = shutil.copytree(Path(__file__).parent / "format-1", Path("old"))
    (run / "best.keras").write_bytes(b"")
    images, labels = create_stripes()
    rebuilt = tune(run / "config.yaml", data=(images, labels), output=run)
    assert (rebuilt.predict(images).label == labels).mean() > 0.9
    assert rebuilt.summary["test"]["evaluations"] == 1


def test_model_that_meets_the_floors_is_an_improvement_on_one_that_does_not(binary_run):
    objective = binary_run.summary["objective"] | {"min_recall": 0.8}
    floor = {"metric": "recall", "class_index": 0, "required": 0.8, "estimate": 0.7}
    rule = binary_run.summary["rule"] | {
        "val_fbeta": 1.0,
        "floors": [floor | {"lower_bound": 0.6, "is_met": False}],
    }
    previous = Summary.model_validate(
        binary_run.summary | {"objective": objective, "rule": rule, "held_out_val_fbeta": 1.0}
    )
    labels = np.arange(400) % 2
    predictions = Predictions(labels, np.eye(2)[np.r_[1 - labels[:4], labels[4:]]] * 0.8 + 0.1)
    assert is_improvement(previous.evaluator, predictions, previous.signal, previous, 400)
