"""The whole job, with real engines and worker processes."""

import json
import os
import pty
import shutil
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from sklearn.metrics import fbeta_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fbeta_tuner import InputError, load_best, open_run, tune, verify
from tests.helpers import (
    COMMAND,
    DENSE,
    QUICK,
    build_search_args,
    load_shuffled_digits,
    read_csv_rows,
    read_summary,
    run_cli,
    run_cli_process,
    save_digits,
    write_file,
)

X, Y = load_shuffled_digits()


def test_saved_model_needs_only_keras_and_scores_as_recorded(completed_run, digits_npz):
    script = f"""
import sys; sys.modules["fbeta_tuner"] = None
import keras, numpy
model = keras.saving.load_model("{completed_run}/best.keras")
print(model.predict(numpy.load("{digits_npz}")["x_test"][..., None], verbose=0).tolist())
"""
    scores, summary = (
        np.array(json.loads(subprocess.check_output([sys.executable, "-c", script]))),
        read_summary(completed_run),
    )
    np.testing.assert_allclose(scores.sum(axis=1), 1, atol=1e-5)
    score = fbeta_score(
        Y[1400:], np.array(summary["classes"])[scores.argmax(1)], beta=2, average="macro"
    )
    low, high = summary["test"]["interval"]
    assert summary["verified"] and 0.9 < low < score <= high
    assert [summary["test"]["fbeta"], summary["test"]["sklearn_fbeta"]] == pytest.approx(
        [score] * 2, abs=1e-6
    )
    rows = read_csv_rows(completed_run / "trials.csv")
    assert (
        list(rows[0])[:5] == ["trial", "status", "val_fbeta", "seconds", "depth"] and len(rows) == 3
    )
    assert summary["val_fbeta"] == max(float(row["val_fbeta"]) for row in rows)


def test_piped_output_has_no_escape_codes_or_library_logs(completed_run):
    output = (completed_run.parent / "output.txt").read_text()
    assert output.startswith("Data ") and "by scikit-learn: verified" in output
    assert "keras.saving.load_model(" in output.splitlines()[-2]
    assert not any(text in output for text in ("\x1b", "WARNING", "oneDNN", "cuda"))


def test_finished_run_is_shown_refused_if_changed_and_extended(completed_run, digits_npz):
    run = shutil.copytree(completed_run, Path("moved"))
    (run / "notes.txt").write_text("mine")
    command = ["tune", run / "config.yaml", "--output", run]
    before = {
        name: (run / name).read_bytes() for name in ("best.keras", "trials.csv", "summary.json")
    }
    (run / "report.html").unlink()
    assert "has finished" in run_cli(*command).stdout and (run / "report.html").exists()
    for change, named in [
        (["--set", "objective.beta=1"], "objective.beta: was 2.0, now 1.0"),
        (["--set", "space.filters=8"], "space.filters: was [16"),
        (
            ["--data", save_digits("other.npz", y_train=np.roll(Y[:1400], 1))],
            "data: was fingerprint",
        ),
    ]:
        assert named in run_cli(*command, *change, status=2).stderr
    assert before == {name: (run / name).read_bytes() for name in before}
    run_cli(*command, *build_search_args(trials=4, workers=1))
    summary = read_summary(run)
    is_kept = (run / "best.keras").read_bytes() == before["best.keras"]
    assert len(read_csv_rows(run / "trials.csv")) == 4
    assert summary["search"]["kept_previous_model"] == is_kept
    assert summary["test"]["evaluations"] == (1 if is_kept else 2)
    assert (run / "notes.txt").read_text() == "mine"


def test_output_directory_with_other_files_is_refused(digits_npz, tmp_path):
    write_file(tmp_path / "mine.txt", "mine")
    assert (
        "not empty" in run_cli("tune", "--data", digits_npz, "--output", tmp_path, status=2).stderr
    )
    assert os.listdir(tmp_path) == ["mine.txt"]


@pytest.mark.parametrize("engine", ["optuna", "keras-tuner"])
def test_seeded_search_repeats_regardless_of_test_labels(engine):
    config = {
        "search": QUICK | {"engine": engine, "trials": 5, "epochs": 2},
        "space": {"stride": 2},
    }
    first, second = (
        tune(config, data=((X[:600], Y[:600]), (X[1400:], labels)), verbose=False)
        for labels in (Y[1400:], np.roll(Y[1400:], 1))
    )
    assert first.summary["test"]["fbeta"] > second.summary["test"]["fbeta"] + 0.3
    assert first.trials.drop(columns="seconds").equals(second.trials.drop(columns="seconds"))
    assert first.summary["rule"] == second.summary["rule"]
    assert first.summary["model"]["weights_sha256"] == second.summary["model"]["weights_sha256"]


@pytest.mark.slow
def test_tiny_budget_runs_one_trial_with_live_status(digits_npz):
    reader, terminal = pty.openpty()
    command = [
        *COMMAND,
        "tune",
        "--data",
        digits_npz,
        "--output",
        "run",
        *build_search_args(seconds=1),
    ]
    process = subprocess.Popen(command, stdout=terminal, env=os.environ | {"TERM": "xterm"})
    os.close(terminal)
    shown = b""
    with pytest.raises(OSError, match="Input/output"):
        while True:
            shown += os.read(reader, 4096)
    assert process.wait() == 0 and b"s left" in shown and b"too little for a search" in shown
    assert len(read_csv_rows("run/trials.csv")) == 1


def test_timed_search_calls_back_and_logs_to_tensorboard(digits_npz, tmp_path):
    rows = []
    config = {
        "search": {"seconds": 14, "tensorboard": True, "max_parameters": 3000},
        "space": {"units": [8, 16, 999]},
    }
    run = tune(
        config,
        data=digits_npz,
        model=f"{write_file(tmp_path / 'm.py', DENSE)}:build",
        on_trial=rows.append,
    )
    assert run.summary["search"]["ended_by"] in ("seconds", "space")
    assert run.summary["model"]["parameters"] <= 3000
    assert {row["trial"] for row in rows} == set(run.trials.trial)
    events = EventAccumulator(str(run.path / "tensorboard/trial_0")).Reload()
    assert set(events.Tags()["tensors"]) == {"loss", "val_fbeta"}


def test_grouped_folds_on_resized_arrays():
    data = {
        "x": np.kron(X[:500], np.ones((3, 3), "uint8")),
        "y": Y[:500] * 10,
        "lot": np.arange(500) // 2,
    }
    run = tune({"data": {"folds": 3, "groups": "lot", "size": 8}, "search": QUICK}, data=data)
    assert run.summary["saved_val_fbeta"] is None and len(run.summary["model"]["members"]) == 3
    assert run.summary["test"]["fbeta"] > 0.85 and run.classes == list(range(0, 100, 10))
    assert load_best(run).input_shape == (None, 24, 24, 1)
    assert verify(run, data)["test.fbeta"] == run.summary["test"]["fbeta"]


@pytest.mark.parametrize("engine", ["optuna", "keras-tuner"])
def test_build_function_with_conditional_parameters_runs_unchanged(engine, digits_npz):
    def build(hp):
        model = keras.Sequential([keras.layers.Flatten()])
        for i in range(hp.Int("blocks", 0, 2)):
            model.add(
                keras.layers.Dense(hp.Int(f"units_{i}", 16, 64, step=2, sampling="log"), "relu")
            )
        has_dropout = hp.Boolean("dropout")
        with hp.conditional_scope("dropout", [True]):
            rate = hp.Float("rate", 0.1, 0.3)
        model.add(keras.layers.Dropout(rate if has_dropout else 0))
        model.add(keras.layers.Dense(10, "softmax"))
        model.compile(keras.optimizers.Adam(0.02), "categorical_crossentropy", metrics=["accuracy"])
        return model

    run = tune({"search": QUICK | {"engine": engine, "trials": 8}}, data=digits_npz, model=build)
    trials = run.trials
    assert not trials.reason.any()
    assert len(trials) == 8 and trials.blocks.max() > 0 and run.summary["test"]["fbeta"] > 0.85
    assert (trials.units_0.notna() == (trials.blocks > 0)).all()
    assert set(trials.dropout) == {True, False} and (trials.rate.notna() == trials.dropout).all()


def test_build_function_with_failing_defaults_reveals_its_space(digits_npz, capsys):
    def build(hp):
        layers = [keras.layers.Conv2D(4, hp.Choice("kernel", [11, 3])), keras.layers.Flatten()]
        return keras.Sequential([keras.Input((8, 8, 1)), *layers, keras.layers.Dense(10)])

    trials = tune({"search": QUICK, "space": {"kernal": 3}}, data=digits_npz, model=build).trials
    assert "space.kernal had no effect" in capsys.readouterr().out
    assert trials[["kernel", "status"]].values.tolist() == [[11, "failed"], [3, "complete"]]


def test_programming_error_stops_run_and_directory_is_reusable(digits_npz, tmp_path):
    model = write_file(tmp_path / "m.py", DENSE.replace("Flatten", "Flaten"))
    options = {"data": digits_npz, "model": f"{model}:build", "output": "run"}
    with pytest.raises(InputError, match=r'(?s)m\.py", line 6, in build.*Flaten'):
        tune({"search": QUICK}, **options)
    assert read_csv_rows("run/trials.csv") == []
    write_file(model, DENSE)
    assert tune({"search": QUICK}, **options).summary["verified"]


def test_custom_layers_load_only_from_named_code_file(digits_npz, tmp_path):
    layer = """
@keras.saving.register_keras_serializable("mine")
class Double(keras.layers.Layer):
    def call(self, x):
        return 2 * x
"""
    model = write_file(
        tmp_path / "m.py", DENSE.replace("Flatten(),", "Flatten(), Double(),") + layer
    )
    run = tune({"search": QUICK}, data=digits_npz, model=f"{model}:build")
    command = ["decide", run.path, "--beta", 4, "--output", "new"]
    assert "--code" in run_cli(*command, status=1).stderr
    run_cli(*command, "--code", model)
    run_cli("verify", "new", "--code", model)


@pytest.mark.slow
def test_search_runs_on_jax(digits_npz):
    run_cli_process(
        "tune",
        "--data",
        digits_npz,
        "--output",
        "run",
        *build_search_args(**QUICK | {"trials": 1}),
        env=os.environ | {"KERAS_BACKEND": "jax"},
    )
    assert open_run("run").summary["test"]["fbeta"] > 0.9
