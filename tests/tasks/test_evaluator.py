import numpy as np
import pytest

from benchmarks.decisions import sample_multilabel
from benchmarks.simulation import sample_calibrated
from fbeta_tuner import InputError
from fbeta_tuner.config.schema import ObjectiveConfig
from fbeta_tuner.metrics.decision import Floor
from fbeta_tuner.tasks.base import Predictions
from fbeta_tuner.tasks.evaluator import create_evaluator

CLASSES = ["good", "defect"]


def create_binary_evaluator(trial_count=1, **settings):
    objective = ObjectiveConfig(average="binary", pos_label="defect", **settings)
    return create_evaluator(objective, CLASSES, False, trial_count)


@pytest.mark.parametrize(
    ("settings", "is_multilabel", "message"),
    [
        ({"average": "samples"}, False, "samples is for multi-label data"),
        ({"average": "binary", "pos_label": "defect"}, True, "this data is multi-label"),
        ({"min_recall": {"defects": 0.9}}, False, "min_recall: 'defects' is not a class"),
        ({"min_precision": 0.9, "decision_rule": False}, False, "Remove decision_rule"),
    ],
)
def test_objective_that_does_not_apply_is_refused(settings, is_multilabel, message):
    with pytest.raises(InputError, match=message):
        create_evaluator(ObjectiveConfig(**settings), CLASSES, is_multilabel)


def test_single_floor_applies_to_each_scored_class():
    assert create_binary_evaluator(min_recall=0.9).floors == (Floor("recall", 1, 0.9),)
    evaluator = create_evaluator(ObjectiveConfig(labels=("a", "c"), min_recall=0.9), "abc")
    assert [floor.class_index for floor in evaluator.floors] == [0, 2]


@pytest.mark.parametrize(
    ("settings", "trial_count", "expected"),
    [
        ({"min_recall": 0.9}, 1, 22),
        ({"min_recall": 0.9}, None, 59),
        ({"min_precision": 0.9}, 1, 36),
    ],
)
def test_stated_number_of_positives_is_exactly_enough(settings, trial_count, expected):
    evaluator = create_binary_evaluator(trial_count, **settings)
    y = np.repeat([1, 0], [expected, 100])
    p = 0.1 + 0.8 * np.eye(2)[y]
    evaluator.check_validation_labels(y, None, CLASSES)
    assert evaluator.fit_rule(Predictions(y, p)).meets_floors
    assert not evaluator.fit_rule(Predictions(y[1:], p[1:])).meets_floors
    with pytest.raises(InputError, match=f"at least {expected} validation positives of 'defect'"):
        evaluator.check_validation_labels(y[1:], None, CLASSES)
    with pytest.raises(InputError, match="groups make them worth"):
        evaluator.check_validation_labels(y, np.arange(len(y)) // 2, CLASSES)


def test_model_that_misses_a_floor_ranks_below_one_that_meets_it():
    evaluator, rng = create_binary_evaluator(min_precision=0.95), np.random.default_rng(0)
    y = np.repeat([1, 0], [400, 1600])
    uniformly_good = np.where(rng.random(2000) < 0.03, 1 - y, y) * 0.8 + 0.1
    partly_certain = np.where(np.arange(2000) < 150, 0.9, 0.1)
    models = [Predictions(y, np.column_stack([1 - p, p])) for p in (uniformly_good, partly_certain)]
    infeasible, feasible = map(evaluator.evaluate_predictions, models)
    assert infeasible.rule.fbeta > feasible.rule.fbeta == feasible.score > 0 > infeasible.score
    assert evaluator.compare_predictions(*models).difference == feasible.score - infeasible.score


def test_standard_error_is_that_of_the_fitted_rule():
    y, p = sample_calibrated([30, 1], 2000, 0.7, np.random.default_rng(0))
    evaluation = create_binary_evaluator(beta=2).evaluate_predictions(Predictions(y, p * [1, 0.1]))
    assert evaluation.rule.argmax_fbeta == 0 and evaluation.standard_error > 0.01


def test_paired_interval_of_equal_models_covers_0_only_with_groups():
    evaluator, rng = create_binary_evaluator(), np.random.default_rng(0)
    groups, excludes_zero = np.repeat(np.arange(60), 8), []
    for _ in range(40):
        y = rng.integers(0, 2, 60)
        scores = [np.eye(2)[y ^ (rng.random(60) < 0.2)][groups] for _ in range(2)]
        intervals = [
            evaluator.compare_scores(y[groups], *scores, ids).interval for ids in (groups, None)
        ]
        excludes_zero.append([lower * upper > 0 for lower, upper in intervals])
    with_groups, without_groups = np.mean(excludes_zero, axis=0)
    assert with_groups <= 0.125 and without_groups > 0.3


@pytest.mark.parametrize(("error_count", "is_significant"), [(1, False), (20, True)])
def test_few_differing_rows_are_no_evidence(error_count, is_significant):
    y = np.arange(400) % 2
    worse = np.where(np.arange(400) < error_count, 1 - y, y)
    result = create_binary_evaluator().compare_scores(y, np.eye(2)[y], np.eye(2)[worse])
    assert result.difference > 0 and (result.interval[0] > 0) == is_significant


@pytest.mark.parametrize(("beta", "expected"), [(4, [4, 3, 1, 2]), (0.25, [1, 2, 4, 3])])
def test_errors_are_ranked_by_cost_and_then_by_confidence(beta, expected):
    y, p = np.array([0, 0, 0, 1, 1, 1, 1]), np.array([0.1, 0.99, 0.9, 0.4, 0.3, 0.8, 0.8])
    rows = create_binary_evaluator(beta=beta).rank_errors(y, np.column_stack([1 - p, p]))
    assert rows.tolist() == expected


@pytest.mark.parametrize("average", ["macro", "samples"])
def test_costliest_multilabel_error_is_the_best_to_correct(average):
    y, p = sample_multilabel([0.5, 0.3, 0.1], 60, 1.5, np.random.default_rng(0))
    evaluator = create_evaluator(ObjectiveConfig(beta=2, average=average), "abc", True)
    rows = evaluator.rank_errors(y, p)
    corrected = [np.where((np.arange(60) == row)[:, None], y, p) for row in rows]
    assert len(rows) == ((p >= 0.5) != y).any(axis=1).sum()
    assert (np.diff([evaluator.compute_fbeta(y, scores) for scores in corrected]) < 1e-9).all()


@pytest.mark.parametrize("is_multilabel", [False, True])
def test_flipped_labels_are_the_most_suspicious(is_multilabel):
    sample = sample_multilabel if is_multilabel else sample_calibrated
    y, p = sample([0.5, 0.3, 0.15, 0.05], 2000, 5 if is_multilabel else 4, np.random.default_rng(0))
    noisy = y.copy()
    noisy[:60] = y[:60] ^ (np.eye(4, dtype="uint8")[np.arange(60) % 4] if is_multilabel else 1)
    evaluator = create_evaluator(ObjectiveConfig(), "abcd", is_multilabel)
    issues = evaluator.find_label_issues(Predictions(noisy, p))
    assert np.mean(np.argsort(-issues.suspicion)[:60] < 60) >= 0.8
    assert np.mean((issues.suggested_labels[:60] == y[:60]).reshape(60, -1).all(axis=1)) >= 0.85
    assert issues.is_suspect[:60].mean() > 0.85 and issues.is_suspect[60:].mean() < 0.02
