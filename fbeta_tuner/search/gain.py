"""What a search gained over its first candidate, and whether a longer one would gain more."""

from collections.abc import Sequence
from statistics import NormalDist

from fbeta_tuner.records import BudgetOutlook, SearchGain, Trial
from fbeta_tuner.search.config import SchedulerConfig
from fbeta_tuner.search.ranking import (
    count_trained_examples,
    find_last_job,
    find_shared_rung,
    get_paired_error,
    has_full_length_result,
)

FALSE_POSITIVE_RATE = 0.05  # of a significant gain, over all the candidates together
OUTLOOK_BUDGET_FACTOR = 4  # "a longer budget" is this many times as long
CURVE_EXPONENT = 0.5  # the reducible error falls as this power of the examples trained on


def compute_gain(
    trials: Sequence[Trial], winner: Trial, config: SchedulerConfig
) -> SearchGain | None:
    """Compare `winner` with trial 0 at the last stage that both have completed.

    Returns:
        The comparison, or None if trial 0 is the only one with a score or shares no stage.
    """
    first, rival_count = trials[0], sum(trial.score is not None for trial in trials[1:])
    # An extension repeats the final training, so equal numbers of jobs are required.
    has_equal_finals = 0 < _count_final_jobs(first) == _count_final_jobs(winner)
    rung = None if has_equal_finals else find_shared_rung(first, winner)
    first_job, best_job = find_last_job(first, rung), find_last_job(winner, rung)
    if not (rival_count and first_job and best_job and (has_equal_finals or rung is not None)):
        return None
    error = 0.0 if winner is first else get_paired_error(winner, best_job)
    threshold = NormalDist().inv_cdf(1 - FALSE_POSITIVE_RATE / rival_count)
    is_significant = best_job.score - first_job.score > threshold * error
    is_still_improving = is_significant and winner.number >= len(trials) / 2
    return SearchGain(
        first_job.score,
        best_job.score,
        error,
        winner.number,
        count_trained_examples(first, first_job),
        is_significant,
        BudgetOutlook.LIKELY if is_still_improving else _predict_longer_training(winner, config),
    )


def extrapolate_gain(short: tuple[int, float], long: tuple[int, float]) -> float:
    """Return the gain expected from training `OUTLOOK_BUDGET_FACTOR` times as long as `long`.

    Args:
        short: The example count and the score of a shorter training.
        long: The same for the longest training.
    """
    remaining = (long[1] - short[1]) / ((long[0] / short[0]) ** CURVE_EXPONENT - 1)
    return min(remaining, 1 - long[1]) * (1 - OUTLOOK_BUDGET_FACTOR**-CURVE_EXPONENT)


def _predict_longer_training(winner: Trial, config: SchedulerConfig) -> BudgetOutlook:
    """More training is likely to help if its extrapolated gain exceeds one standard error."""
    if config.get_stated_epochs:
        is_complete = has_full_length_result(winner, config)
        return BudgetOutlook.UNLIKELY if is_complete else BudgetOutlook.LIKELY
    final_job = find_last_job(winner, None)
    rung_job = find_last_job(winner, max(winner.rung_scores, default=0))
    if not (final_job and rung_job):
        return BudgetOutlook.UNKNOWN
    short, long = (
        (count_trained_examples(winner, job), job.score) for job in (rung_job, final_job)
    )
    if long[0] < 2 * short[0]:
        return BudgetOutlook.UNKNOWN
    is_likely = extrapolate_gain(short, long) > winner.standard_error
    return BudgetOutlook.LIKELY if is_likely else BudgetOutlook.UNLIKELY


def _count_final_jobs(trial: Trial) -> int:
    return sum(job.rung is None for job in trial.history)
