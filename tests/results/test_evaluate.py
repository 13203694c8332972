import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import fbeta_score

from fbeta_tuner import InputError, evaluate, load_best
from fbeta_tuner.data.row_hashes import NEW, RowMatches
from fbeta_tuner.data.source import TEST, TRAIN
from fbeta_tuner.results.labelled_rows import _align_columns, _describe_seen_groups
from fbeta_tuner.results.tensor_data import encode_tensor_labels, read_tensors
from fbeta_tuner.results.tensor_format import TensorFormat, TensorSpec
from tests.helpers import load_shuffled_digits, make_noisy_defects, read_summary, run_cli


def test_own_source_leaves_the_test_set_and_its_recorded_scores(completed_run, digits_npz):
    output = run_cli("evaluate", completed_run, "--data", digits_npz).stdout
    result, test = (
        json.loads(Path("evaluation.json").read_text()),
        read_summary(completed_run)["test"],
    )
    assert (result["row_count"], result["excluded_row_count"]) == (397, 1400)
    for key in ("fbeta", "precision", "recall"):
        assert result[key] == pytest.approx(test[key], abs=1e-6)
    assert [row["support"] for row in result["classes"]] == [r["support"] for r in test["classes"]]
    assert "difference" not in result and "1,400 left out" in output
    assert max(map(len, output.splitlines())) <= 80


def test_new_rows_are_scored_as_scikit_learn_does_and_compared_in_pairs(binary_run):
    seen_x, y = make_noisy_defects()
    noise = np.random.default_rng(1).normal(0, 90, seen_x.shape)
    x = np.clip(load_shuffled_digits()[0] + noise, 0, 255) / 255
    run_cli("decide", binary_run.path, "--beta", 8, "--output", "other")
    result = evaluate(binary_run, (x, y), baseline="other")

    def compute_fbeta(run):
        y_pred = np.array(binary_run.classes)[
            load_best(run).predict_on_batch(x[..., None]).argmax(1)
        ]
        return fbeta_score(y, y_pred, beta=1, pos_label="<b>defect")

    expected, baseline = compute_fbeta(binary_run), compute_fbeta("other")
    assert (result["row_count"], result["excluded_row_count"]) == (len(y), 0)
    assert result["fbeta"] == pytest.approx(expected)
    assert result["difference"] == pytest.approx(expected - baseline)
    assert 0 < result["difference_interval"][0] < result["difference"]
    assert "is better than other" in result["conclusion"] and "F8" in result["notes"][0]


def test_equal_runs_cannot_be_told_apart_and_seen_rows_are_refused(run, completed_run):
    x, y = load_shuffled_digits()
    result = evaluate(run, (x[1400:][y[1400:] == 3], y[1400:][y[1400:] == 3]), completed_run)
    assert result["difference"] == 0 and "cannot tell" in result["conclusion"]
    assert "No scored row has the class '0'" in result["notes"][0]
    with pytest.raises(InputError, match="validated on all 50 rows"):
        evaluate(run, (x[:50], y[:50]))


def test_bad_arguments_are_refused_before_scoring(completed_run, binary_run, digits_npz):
    Path("evaluation.json").write_text("my notes")
    assert (
        "--overwrite" in run_cli("evaluate", completed_run, "--data", digits_npz, status=2).stderr
    )
    assert Path("evaluation.json").read_text() == "my notes"
    with pytest.raises(InputError, match="has classes that"):
        evaluate(completed_run, digits_npz, baseline=binary_run)


def test_format_1_run_without_its_data_says_that_rows_are_unchecked():
    path = shutil.copytree(Path(__file__).parent / "format-1", Path("old"))
    x, y = load_shuffled_digits()
    result = evaluate(path, (x[:30], np.array(read_summary(path)["classes"])[y[:30] % 3]))
    assert result["excluded_row_count"] == 0 and "no row hashes" in result["notes"][0]


def test_new_rows_of_a_training_group_get_a_note():
    def describe_groups(subsets, groups):
        matches = RowMatches(np.array(subsets), np.full(3, -1), np.zeros(3, bool), 1)
        return " ".join(_describe_seen_groups("run", matches, groups))

    assert "Scored 1 row of groups" in describe_groups([TRAIN, NEW, NEW], np.array([0, 0, 1]))
    assert "no group names" in describe_groups([NEW, NEW, NEW], np.array([0, 0, 1]))
    assert not describe_groups([TRAIN, TRAIN, TEST], np.array([0, 0, 1]))
    assert not describe_groups([TRAIN, NEW, NEW], None)


def test_baseline_with_fewer_classes_is_aligned_by_name():
    scores = _align_columns(np.array([[0.2, 0.8]]), ["b", "c"], ["a", "c", "b"])
    assert scores.tolist() == [[0, 0.8, 0.2]]


def test_tensors_are_read_by_name_and_labels_in_any_encoding():
    inputs = TensorFormat((TensorSpec("ids", (None,), "int32"), TensorSpec("age", (1,), "float32")))
    x, y = {"age": np.ones(3), "ids": np.ones((3, 5))}, np.array([1.0, 0.0, 1.0])
    np.savez("data.npz", y=y, **x)
    for data in ((x, y), "data.npz"):
        (ids, age), labels = read_tensors(data, inputs)
        assert (ids.dtype, age.shape, labels.tolist()) == ("int32", (3, 1), y.tolist())
    for labels in (y, y[:, None], y > 0, np.eye(2)[[1, 0, 1]]):
        assert encode_tensor_labels(labels, [0, 1], False).tolist() == [1, 0, 1]
        assert encode_tensor_labels(labels, ["ok", "fraud"], False).tolist() == [1, 0, 1]
    with pytest.raises(InputError, match="'2' is not a class"):
        encode_tensor_labels(y + 1, [0, 1], False)
    with pytest.raises(InputError, match="differ in length"):
        read_tensors((x, y[:2]), inputs)
