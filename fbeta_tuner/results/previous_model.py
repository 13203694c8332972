"""The model that a run has already saved: whether another beats it, and where its weights are."""

import itertools
from collections.abc import Sequence

from fbeta_tuner.metrics.signal import SignalStatus, SignalTest
from fbeta_tuner.records import EnsembleMember, Trial
from fbeta_tuner.results.checks import SCORE_TOLERANCE
from fbeta_tuner.results.evaluation import restore_rule
from fbeta_tuner.results.summary import Summary
from fbeta_tuner.tasks.base import Predictions
from fbeta_tuner.tasks.evaluator import Evaluator


def is_improvement(
    evaluator: Evaluator,
    predictions: Predictions,
    signal: SignalTest,
    previous: Summary,
    previous_row_count: int,
) -> bool:
    """Return whether a new model is strictly better on validation than the saved one.

    A usable model is better than an unusable one, and one that meets the floors is better than
    one that does not. Otherwise its cross-fitted score must be higher, and its score under the
    fully fitted rule must not be lower. All scores are of held-out predictions, never of refits.

    Args:
        evaluator: Fits the rule.
        predictions: The new model's validation predictions.
        signal: The signal test of `predictions`.
        previous: The saved model's summary.
        previous_row_count: The number of validation rows that the saved model was scored on. An
            interrupted cross-validation may have covered only the first folds.
    """
    has_signal = signal.status != SignalStatus.ABSENT
    if not previous.verified and (has_signal or not previous.lacks_signal):
        return True
    if (previous.verified and not has_signal) or len(predictions.labels) < previous_row_count:
        return False
    predictions = predictions.select_rows(slice(previous_row_count))
    rule, previous_rule = evaluator.fit_rule(predictions), restore_rule(previous)
    if rule.ranking_score <= previous_rule.ranking_score + SCORE_TOLERANCE:
        return False
    scores = evaluator.task.apply_rule(predictions.probabilities, rule.offsets)
    fitted_score = evaluator.compute_fbeta(predictions.labels, scores)
    previous_score = (previous_rule.meets_floors and previous.fitted_val_fbeta) or 0.0
    return fitted_score >= previous_score - SCORE_TOLERANCE


def list_possible_members(
    summary: Summary, trials: Sequence[Trial]
) -> list[Sequence[EnsembleMember]]:
    """Return each set of stored checkpoints that could make up the saved model.

    Format 1 recorded the trial of each member, but not which of its checkpoints was used.
    """
    options = [
        [
            EnsembleMember(number, key)
            for replica in trials[number].replicas.values()
            for key in replica.checkpoints.values()
        ]
        for number in summary.model.members
    ]
    if summary.data.folds > 1:  # the members are the winner's folds, in order
        return [options[0][: len(options)]] if options[0] else []
    return [choice for choice in itertools.product(*options) if len(set(choice)) == len(choice)]
