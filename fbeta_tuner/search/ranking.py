"""The ordering of trials, used by the scheduler, the sampler, the selection and the reports."""

import math
from collections.abc import Iterable, Sequence

from fbeta_tuner.records import JobRecord, Trial
from fbeta_tuner.search.config import SchedulerConfig


def rank_trials(trials: Iterable[Trial]) -> list[Trial]:
    """Return the trials that have a score, best first.

    A score pooled over more folds outranks one over fewer. Ties go to a trial whose checkpoints
    are stored, then to the longer training, then to the earlier trial.
    """
    return sorted(
        (trial for trial in trials if trial.score is not None),
        key=lambda t: (t.fold_count, t.score, bool(t.replicas), t.example_count),
        reverse=True,
    )


def rank_by_rungs(trials: Iterable[Trial]) -> list[Trial]:
    """Like `rank_trials`, but without the results of final trainings.

    Finalists are chosen by this, so that in an extension a new candidate is not compared with an
    earlier finalist's much longer training.
    """
    return sorted(rank_trials(trials), key=lambda trial: trial.best_rung_result, reverse=True)


def rank_contenders(trials: Sequence[Trial], config: SchedulerConfig) -> list[Trial]:
    """Return the trials that could get a final training, the leader first.

    The best of many noisy scores is mostly luck, so a trusted default leads until another trial
    is ahead of it by more than their paired noise. Otherwise the best score leads, unless it comes
    from a higher rung and a trial without that promotion is clearly ahead at equal training.
    """
    ranked = [trial for trial in rank_by_rungs(trials) if not trial.failure_reason]
    if not ranked:
        return []
    leader = ranked[0]
    if config.is_default_trusted and any(trial.number == 0 for trial in ranked):
        leader = next(
            trial
            for trial in ranked
            if trial.number == 0
            or (compute_lead(trial, trials[0]) or -math.inf) > config.min_displacement_lead
        )
    elif config.fold_count == 1:
        for trial in ranked[1:]:
            rung = max(trial.rung_scores, default=-1)
            if trial.rung_scores.get(rung, 0) > leader.rung_scores.get(rung, math.inf) + (
                config.min_displacement_lead * trial.standard_error
            ):
                leader = trial
    return [leader, *(trial for trial in ranked if trial is not leader)]


def compute_lead(trial: Trial, first: Trial) -> float | None:
    """Return how many paired standard errors `trial` is ahead of the first candidate.

    They are compared at the highest rung that both have completed. Without one, return None.
    """
    if (rung := find_shared_rung(trial, first)) is None:
        return None
    difference = trial.rung_scores[rung] - first.rung_scores[rung]
    return difference / max(get_paired_error(trial, find_last_job(trial, rung)), 1e-9)


def is_clearly_behind(trial: Trial, leader: Trial, config: SchedulerConfig) -> bool:
    """Compare at the highest rung that both have completed. Without one, `trial` is behind."""
    if (rung := find_shared_rung(leader, trial)) is None:
        return trial is not leader
    gap = leader.rung_scores[rung] - trial.rung_scores[rung]
    return gap > config.max_gap_standard_errors * trial.standard_error


def has_full_length_result(trial: Trial, config: SchedulerConfig) -> bool:
    """Return whether the trial's rungs were complete trainings, of the length that it states."""
    if not (config.get_stated_epochs and trial.history and 0 in trial.replicas):
        return False
    min_count = config.min_full_length_fraction * config.get_example_count(trial.params)
    return trial.history[0].example_count >= min_count


def find_shared_rung(trial: Trial, other: Trial) -> int | None:
    """Return the highest rung that both trials have completed, if any."""
    return max(trial.rung_scores.keys() & other.rung_scores.keys(), default=None)


def find_last_job(trial: Trial, rung: int | None) -> JobRecord | None:
    """Return the trial's latest job at `rung`, or in the final stage if `rung` is None."""
    return next((job for job in reversed(trial.history) if job.rung == rung), None)


def count_trained_examples(trial: Trial, job: JobRecord) -> int:
    """Return the examples in `job` and in the earlier jobs of its replica and fold."""
    return sum(
        other.example_count
        for other in trial.history[: trial.history.index(job) + 1]
        if (other.replica_index, other.fold) == (job.replica_index, job.fold)
    )


def get_paired_error(trial: Trial, job: JobRecord | None) -> float:
    """Return the standard error of the job's difference from the first candidate.

    If the first candidate had no result yet, the trial's own standard error stands in for it.
    """
    return (job and job.paired_standard_error) or trial.standard_error
