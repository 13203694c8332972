"""The time to reserve for saving, verifying and reporting. Pure, like the scheduler."""

from dataclasses import dataclass

from fbeta_tuner.records import SearchState, Trial
from fbeta_tuner.search.config import SchedulerConfig
from fbeta_tuner.search.ranking import has_full_length_result, rank_contenders, rank_trials


@dataclass(frozen=True)
class FinalizationPlan:
    """The most networks that the budget can afford to verify, and the seconds that they take."""

    member_count: int
    seconds: float


def estimate_compilation(state: SearchState, trial: Trial) -> float:
    """Return the seconds that a worker needs to compile `trial`."""
    return trial.compile_seconds or state.progress.costs.compile_seconds


def plan_finalization(state: SearchState, config: SchedulerConfig) -> FinalizationPlan:
    """Plan the largest ensemble whose verification leaves enough of the budget for training.

    The estimates come from this run's own measurements.
    """
    if config.seconds is None:
        return FinalizationPlan(max(config.max_member_count, 2 * config.use_refit), 0.0)
    members = _list_expected_members(state, config)
    min_seconds = _estimate_seconds(state, config, members[: config.fold_count])
    available = config.seconds - (state.progress.search_start_time or 0)
    for count in range(len(members), config.fold_count, -config.fold_count):
        seconds = _estimate_seconds(state, config, members[:count])
        if available - seconds >= config.min_ensemble_training_ratio * (seconds - min_seconds):
            return FinalizationPlan(count, seconds)
    return FinalizationPlan(config.fold_count, min_seconds)


def _list_expected_members(state: SearchState, config: SchedulerConfig) -> list[Trial]:
    """Return the trial of each network that may be verified. The leader stands in for the rest."""
    leader = (rank_contenders(state.trials, config) or rank_trials(state.trials))[:1]
    count = max(config.get_slot_count(len(state.workers)), len(state.progress.slots))
    if config.use_refit and state.progress.slots and len(state.progress.slots) < count:
        # A running rung may change the leader, which then needs a held-out slot and its refit.
        count += any(job.rung is not None for job in state.running_jobs.values())
    if leader and has_full_length_result(leader[0], config):
        count = config.max_member_count // config.fold_count * config.fold_count
    count = min(count, config.max_member_count)
    count = max(count, 2 * config.use_refit)  # a held-out network is verified with each refit
    members = [state.trials[slot.trial_number] for slot in state.progress.slots]
    return (members + leader * count)[:count]


def _estimate_seconds(state: SearchState, config: SchedulerConfig, members: list[Trial]) -> float:
    costs = config.finalization
    compile_seconds = [estimate_compilation(state, trial) for trial in members]
    slowest = max(compile_seconds, default=state.progress.costs.compile_seconds)
    parameter_count = config.backbone_parameter_count + sum(t.parameter_count for t in members)
    row_seconds = config.backbone_seconds + sum(
        trial.timings.prediction_seconds for trial in members if trial.timings
    )
    prediction_seconds = config.verification_row_count * row_seconds / max(len(state.workers), 1)
    return config.saved_model_count * (
        max(costs.min_seconds, costs.compilations * slowest)
        + costs.member_compilations * sum(compile_seconds)
        + config.seconds_per_parameter * parameter_count
        + config.safety_factor * prediction_seconds
    )
