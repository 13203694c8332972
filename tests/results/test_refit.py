"""Runs whose saved model has trained on validation rows, and their held-out networks."""

import math
import shutil
from dataclasses import replace

import keras
import numpy as np
import pytest
from sklearn.metrics import fbeta_score

from fbeta_tuner import RunError, decide, tune, verify
from fbeta_tuner.api import pipeline
from fbeta_tuner.api.result_display import describe_result
from fbeta_tuner.data.source import TEST, VALIDATION
from fbeta_tuner.results.evaluation import load_predictions
from fbeta_tuner.results.summary import require_summary
from fbeta_tuner.storage.sqlite import ArrayKey
from tests.helpers import make_noisy_defects


def load_stored_arrays(run):
    """Return each row's subset, and the validation predictions."""
    with run.directory.open_for_reading() as storage:
        return (
            storage.load_arrays(ArrayKey.SPLIT)["parts"],
            load_predictions(storage, ArrayKey.VALIDATION),
        )


def test_refitted_run_says_which_scores_are_held_out(binary_run):
    summary = binary_run.summary
    assert 0 < summary["model"]["refit_count"] < len(summary["model"]["members"])
    assert summary["saved_val_fbeta"] is None and summary["held_out_val_fbeta"] > 0
    assert summary["model"]["trained_on"] == ["train", "validation"]
    lines = {line.label: line.text for line in describe_result(binary_run.directory)}
    assert "trained on the validation images too" in lines["Refit"]
    assert lines["Refit"] in binary_run.directory.report.read_text()


@pytest.mark.parametrize("fixture_name", ["binary_run", "multilabel_run"])
def test_floor_saves_held_out_networks_with_their_own_test_score(fixture_name, request):
    run = request.getfixturevalue(fixture_name)
    if run.summary["is_multilabel"]:
        arrays = np.load(request.getfixturevalue("multilabel_npz"))
        images, labels, options = arrays["x"], arrays["y"], {"beta": 2, "average": "macro"}
        floored = decide(run, output="floored", min_recall={"even": 0.8})
    else:
        images, names = make_noisy_defects()
        labels, options = np.searchsorted(run.classes, names), {"beta": 1, "pos_label": 0}
        floored = decide(run, output="floored", min_recall=0.8)
    summary, (subsets, validation) = require_summary(floored.directory), load_stored_arrays(floored)
    assert floored.summary["model"]["trained_on"] == ["train"] and summary.saved_val_fbeta
    assert not floored.directory.held_out_model.exists() and summary.rule.floors[0].is_met
    model = keras.saving.load_model(floored.directory.model)
    scores = model.predict_on_batch(np.float32(images[..., None]))
    expected = summary.task.apply_rule(validation.probabilities, summary.rule.offsets)
    np.testing.assert_allclose(scores[subsets == VALIDATION], expected, atol=1e-3)
    y_pred = summary.task.predict_labels(scores[subsets == TEST])
    actual = fbeta_score(labels[subsets == TEST], y_pred, **options)
    assert summary.test.fbeta == pytest.approx(actual)
    assert summary.model.parameters == model.count_params()


def test_missing_held_out_file_is_named_and_rebuilt(multilabel_run):
    path = shutil.copytree(multilabel_run.path, "run")
    shutil.move(f"{path}/held_out.keras", "moved.keras")
    with pytest.raises(RunError, match=r"held_out\.keras is missing.*tune command again"):
        verify(path)
    rebuilt = tune(f"{path}/config.yaml", output=path)
    assert rebuilt.summary["test"] == multilabel_run.summary["test"]
    assert verify(path)["held_out_val_fbeta"] == multilabel_run.summary["held_out_val_fbeta"]


def test_fold_network_must_reproduce_its_predictions(table_run, monkeypatch):
    select_model = pipeline.select_model

    def select_with_altered_last_fold(*args, **kwargs):
        selection = select_model(*args, **kwargs)
        probabilities = selection.predictions.probabilities.copy()
        half = len(probabilities) // 2
        probabilities[half:] = 0.9 * probabilities[half:] + 0.05
        predictions = replace(selection.predictions, probabilities=probabilities)
        return replace(selection, predictions=predictions)

    monkeypatch.setattr(pipeline, "select_model", select_with_altered_last_fold)
    path = shutil.copytree(table_run.path, "run", ignore=shutil.ignore_patterns("summary.json"))
    with pytest.raises(RunError, match="validation scores are up to"):
        tune(f"{path}/config.yaml", output=path)


def test_fold_network_that_a_limit_leaves_out_is_reported(table_run, monkeypatch):
    select_model = pipeline.select_model

    def select_one_network(*args):
        return select_model(*args[:4], lambda networks: len(networks) == 1)

    monkeypatch.setattr(pipeline, "select_model", select_one_network)
    path = shutil.copytree(table_run.path, "run", ignore=shutil.ignore_patterns("summary.json"))
    run = tune(f"{path}/config.yaml", output=path)
    assert "saved_folds" not in table_run.summary["data"]
    assert (run.summary["data"]["scored_folds"], run.summary["data"]["saved_folds"]) == (2, 1)
    lines = {line.label: line.text for line in describe_result(run.directory)}
    assert "only 1 of the 2 folds. More would exceed" in lines["Folds"]
    assert lines["Folds"] in run.directory.report.read_text()


def test_saturated_scores_do_not_change_the_stored_probabilities(multilabel_run):
    """At an infinite beta every score is 1 in float32, and a later decide needs the originals."""
    runs, stored = (multilabel_run, decide(multilabel_run, math.inf, "all")), []
    for run in runs:
        with run.directory.open_for_reading() as storage:
            keys = (ArrayKey.TEST, ArrayKey.HELD_OUT_TEST)
            stored.append([load_predictions(storage, key).probabilities for key in keys])
    np.testing.assert_array_equal(*stored)
    assert (
        runs[1].summary["test"]["argmax_fbeta"] > 0.9 and runs[1].directory.held_out_model.exists()
    )
