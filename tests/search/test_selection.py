"""Ranking trials, and selecting the saved model's members."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax

from fbeta_tuner import RunError
from fbeta_tuner.metrics.formula import FBetaSpec
from fbeta_tuner.records import RefitResult, ReplicaResult, Trial
from fbeta_tuner.search.config import SchedulerConfig
from fbeta_tuner.search.ranking import rank_trials
from fbeta_tuner.search.selection import is_useful_member, select_model
from fbeta_tuner.search.validation import ValidationSet
from fbeta_tuner.tasks import create_task
from fbeta_tuner.tasks.base import Predictions
from fbeta_tuner.tasks.evaluator import Evaluator

LABELS = np.arange(1200) % 3
EVALUATOR = Evaluator(create_task(3), FBetaSpec(2))


def draw_probabilities(signal, seed):
    noise = np.random.default_rng(seed).normal(size=(len(LABELS), 3))
    return softmax(signal * np.eye(3)[LABELS] + noise, axis=1)


def create_trial(number, score, fold_count=1):
    checkpoints = {fold: f"{number}/{fold}" for fold in range(fold_count)}
    replicas = {0: ReplicaResult(score, checkpoints, is_final=True)}
    return Trial(
        number, {}, score=score, fold_count=fold_count, replicas=replicas, parameter_count=10
    )


def select_members(trials, fold_count=1, parameter_limit=np.inf, **config):
    folds = np.arange(len(LABELS)) // 3 % fold_count

    def load_probabilities(key):
        number, fold = map(int, key.split("/"))
        return draw_probabilities(1.5, number)[folds == fold]

    validation = ValidationSet(EVALUATOR, LABELS, folds)
    selection = select_model(
        trials,
        SchedulerConfig(fold_count=fold_count, **config),
        validation,
        load_probabilities,
        lambda networks: sum(trial.parameter_count for trial in networks) <= parameter_limit,
    )
    assert (
        selection.predictions.probabilities.argmax(1) == selection.predictions.labels
    ).mean() > 0.7
    assert not any(member.is_refit for member in selection.held_out_members)
    return [member.checkpoint for member in selection.members]


def test_more_folds_outrank_a_higher_score_and_unscored_trials_are_left_out():
    trials = [create_trial(0, 0.9), Trial(1, {}), create_trial(2, 0.5, 3), create_trial(3, 0.9)]
    assert [trial.number for trial in rank_trials(trials)] == [2, 0, 3]


def test_ensemble_adds_independent_members_and_rejects_a_poor_one():
    first, poor, good = (
        Predictions(LABELS, draw_probabilities(signal, seed))
        for seed, signal in enumerate([1.5, -1.5, 1.5])
    )
    assert is_useful_member(EVALUATOR, [first], good, has_refit=False)
    assert not is_useful_member(EVALUATOR, [first], poor, has_refit=True)


def add_refits(trial, *scores):
    refits = {i + 1: RefitResult(f"refit {score}", score) for i, score in enumerate(scores)}
    return replace(trial, refits=refits, standard_error=0.01)


def test_refit_is_saved_only_if_it_fits_the_rows_that_it_trained_on():
    trials = [add_refits(create_trial(0, 0.8), 0.5, 0.9, 0.795)]
    assert select_members(trials, use_refit=True) == ["0/0", "refit 0.9", "refit 0.795"]
    assert select_members(trials, use_refit=False) == ["0/0"]
    assert select_members(trials, use_refit=True, use_ensemble=False) == ["refit 0.9"]
    assert select_members(trials, use_refit=True, parameter_limit=15) == ["refit 0.9"]


def test_refit_never_ranks_a_candidate_and_needs_its_twin_in_the_ensemble():
    trials = [add_refits(create_trial(0, 0.7), 1.0), create_trial(1, 0.8)]
    assert select_members(trials, use_refit=True) == ["1/0", "0/0", "refit 1.0"]
    assert select_members(trials, parameter_limit=25, use_refit=True) == ["1/0"]


def test_ensemble_respects_its_size_and_the_parameter_limit():
    trials = [create_trial(number, 0.5 + number / 100) for number in range(6)]
    assert select_members(trials) == ["5/0", "4/0", "3/0", "2/0"]
    assert select_members(trials, parameter_limit=25) == ["5/0", "4/0"]
    assert select_members(trials, use_ensemble=False) == ["5/0"]


def test_cross_validated_winner_contributes_each_fold_that_fits():
    trials = [create_trial(0, 0.9), create_trial(1, 0.6, 3), create_trial(2, 0.5, 3)]
    assert select_members(trials, 3) == ["1/0", "1/1", "1/2"]
    assert select_members(trials, 3, parameter_limit=20) == ["1/0", "1/1"]


def test_winner_that_lacks_a_fold_is_joined_by_no_smaller_candidate():
    trials = [replace(create_trial(0, 0.5, 3), parameter_count=1), create_trial(1, 0.6, 3)]
    assert select_members(trials, 3, parameter_limit=25, max_ensemble_size=15) == ["1/0", "1/1"]


def test_selection_without_a_result_names_the_last_failure():
    with pytest.raises(RunError, match="The last: diverged"):
        select_members([Trial(0, {}, failure_reason="diverged")])
