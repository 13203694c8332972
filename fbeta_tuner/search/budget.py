"""How time, or without a time limit the examples, are divided among jobs. Pure, like the scheduler.

Times are seconds since the start of the run, summed over resumes.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from fbeta_tuner.records import FinalTrainingSlot, SearchState, StopReason, TrainingLimits, Trial
from fbeta_tuner.search.config import REDUCTION_FACTOR, SchedulerConfig
from fbeta_tuner.search.finalists import needs_continuation
from fbeta_tuner.search.finalization import estimate_compilation, plan_finalization
from fbeta_tuner.search.ranking import has_full_length_result, rank_contenders
from fbeta_tuner.spaces.parameters import Params


@dataclass(frozen=True)
class Segment:
    """The next job of a final training, and the fraction of the schedule at which it ends."""

    limits: TrainingLimits
    end_progress: float


class Budget(Protocol):
    @property
    def deadline(self) -> float:
        """When all training must have ended."""

    @property
    def search_end(self) -> float:
        """When the rungs must give way to the final stage."""

    def get_final_deadline(self, stop_reason: StopReason) -> float:
        """Return the latest end of a final stage that begins now. `deadline` applies too."""

    def get_rung_limits(self, rung: int, params: Params) -> TrainingLimits:
        """Return the limits of the candidate's job at `rung` that starts now."""

    def estimate_rung_seconds(self, rung: int) -> float:
        """Return the expected training time of a job at `rung`, or 0 if time is not limited."""

    def can_add_member(self, trial: Trial) -> bool:
        """Return whether spare time allows one more full training of `trial` on every fold."""

    def plan_segment(
        self, slot: FinalTrainingSlot, slot_deadline: float, compile_seconds: float
    ) -> Segment | None:
        """Return the next segment of a final training, or None if there is no time for one."""

    def get_job_timeout(self, limits: TrainingLimits, needs_compilation: bool) -> float:
        """Return the seconds after which a job with `limits` counts as hung."""


def create_budget(state: SearchState, config: SchedulerConfig, now: float) -> Budget:
    """Return the budget as it stands at `now`."""
    if config.seconds is None:
        return ExampleBudget(state, config)
    plan = plan_finalization(state, config)
    return TimeBudget(state, config, now, config.seconds - plan.seconds, plan.member_count)


def _count_remaining_examples(
    slot: FinalTrainingSlot, trial: Trial, config: SchedulerConfig
) -> float:
    count = (1 - slot.progress) * config.get_example_count(trial.params)
    if slot.is_continuation:
        count *= config.continuation_fraction / (1 - config.continuation_start)
    return count


def _split_schedule(progress: float, segment_count: int) -> float:
    """Return the progress after the first of `segment_count` equal parts of the remainder."""
    return 1 - (1 - progress) * (1 - 1 / segment_count)


@dataclass(frozen=True)
class ExampleBudget:
    """Without `seconds`, no decision depends on the clock, so a seeded search repeats exactly."""

    state: SearchState
    config: SchedulerConfig
    deadline: float = math.inf
    search_end: float = math.inf

    def get_final_deadline(self, stop_reason: StopReason) -> float:
        return math.inf

    def get_rung_limits(self, rung: int, params: Params) -> TrainingLimits:
        """The top rung is a third as long as the final training, unless the model states a length.

        A candidate that needs far more operations than the first sees fewer examples.
        """
        config, reference = self.config, self.state.progress.reference_rung
        example_count = config.get_example_count(params)
        if not config.get_stated_epochs:
            fraction = config.rungs[rung].length_factor / config.rungs[-1].length_factor
            example_count = math.ceil(example_count * fraction / REDUCTION_FACTOR)
        max_operations = None
        if reference and reference.operations_per_example:
            operations = max(reference.operations_per_example, config.min_operations_per_example)
            max_operations = config.max_cost_ratio * operations * example_count
        return TrainingLimits(
            example_count, min_steps=config.min_rung_steps, max_operations=max_operations
        )

    def estimate_rung_seconds(self, rung: int) -> float:
        return 0.0

    def can_add_member(self, trial: Trial) -> bool:
        return False

    def plan_segment(
        self, slot: FinalTrainingSlot, slot_deadline: float, compile_seconds: float
    ) -> Segment | None:
        config, trial = self.config, self.state.trials[slot.trial_number]
        example_count = _count_remaining_examples(slot, trial, config)
        count = math.ceil(example_count * config.values_per_example / config.checkpoint_values)
        return Segment(
            TrainingLimits(math.ceil(example_count / count)), _split_schedule(slot.progress, count)
        )

    def get_job_timeout(self, limits: TrainingLimits, needs_compilation: bool) -> float:
        if not _has_comparable_job(self.state, self.config):
            return self.config.max_untimed_timeout
        return max(self.config.min_untimed_timeout, 50 * self.state.progress.costs.max_job_seconds)


@dataclass(frozen=True)
class TimeBudget:
    """A wall-clock limit. Jobs are given times, so the deadline holds at any training speed."""

    state: SearchState
    config: SchedulerConfig
    now: float
    deadline: float
    member_count: int

    @cached_property
    def search_end(self) -> float:
        """The final training gets its fraction of the time, or less if its epochs need less."""
        config, available = self.config, self.deadline - self._start_time
        final_seconds = max((1 - self._search_fraction) * available, config.min_final_seconds)
        if leader := self._leader:
            slot_count = config.get_slot_count(self._worker_count)
            if has_full_length_result(leader, config):
                slot_count = max(slot_count, self.member_count - config.fold_count)
            length = self._count_rounds(slot_count)
            length *= 1 + config.continuation_fraction * needs_continuation(self.state, config)
            needed = length * self._estimate_slot(leader) + estimate_compilation(self.state, leader)
            final_seconds = min(final_seconds, needed)
        return self.deadline - final_seconds

    def get_final_deadline(self, stop_reason: StopReason) -> float:
        """A search that `trials` ended early gets a final training in proportion to its length.

        Otherwise the final stage follows `deadline`, which moves as the finalists' costs are
        measured. Fixing it now would keep an overestimate of them for good.
        """
        assert self.config.seconds is not None
        if stop_reason != StopReason.TRIALS:
            return self.config.seconds
        search_seconds = self.now - self._start_time
        final_seconds = search_seconds * (1 / self.config.search_fraction - 1)
        return self.now + max(final_seconds, self.config.min_final_seconds)

    def get_rung_limits(self, rung: int, params: Params) -> TrainingLimits:
        """A model that states its length trains for all of it, unless that takes too long."""
        config, limits = self.config, self._get_short_rung_limits(rung)
        if not config.get_stated_epochs:
            return limits
        seconds = config.full_length_rung_fraction * self.deadline / math.sqrt(config.fold_count)
        return TrainingLimits(
            config.get_example_count(params),
            max(seconds, limits.min_seconds),
            self.deadline - self.now,
            limits.min_steps,
            limits.min_seconds,
        )

    def estimate_rung_seconds(self, rung: int) -> float:
        reference = self.state.progress.reference_rung
        if self.config.get_stated_epochs and reference:
            return reference.training_seconds
        return self._get_short_rung_limits(rung).target_seconds or 0.0

    def can_add_member(self, trial: Trial) -> bool:
        config, progress = self.config, self.state.progress
        assert progress.final_deadline is not None
        return (
            has_full_length_result(trial, config)
            and len(progress.slots) + config.fold_count <= self.member_count
            and self._count_rounds(config.fold_count) * self._estimate_slot(trial)
            < min(self.deadline, progress.final_deadline) - self.now
        )

    def _get_short_rung_limits(self, rung: int) -> TrainingLimits:
        """Every candidate sees as many examples as the first did, unless it is much slower."""
        config, reference = self.config, self.state.progress.reference_rung
        factor, seconds_left = config.rungs[rung].length_factor, self.deadline - self.now
        seconds = max(
            config.first_rung_seconds, config.rung_seconds_per_worker * len(self.state.workers)
        )
        if reference is None:
            example_count = min(
                math.ceil(
                    config.final_example_count / REDUCTION_FACTOR ** (3 - bool(config.epochs))
                ),
                config.max_first_rung_examples,
            )
            if seconds_left < config.min_first_result_seconds + config.min_slot_seconds:
                # No final training will follow, so this job's result is the one that is saved.
                example_count = config.final_example_count
                seconds = max(seconds, config.min_first_result_seconds)
            return TrainingLimits(
                example_count * factor, seconds, seconds_left, config.min_rung_steps, seconds
            )
        tolerance = config.rung_slowdown_tolerance
        if reference.training_seconds < seconds / tolerance:  # its examples ended it, not its time
            seconds = max(tolerance * reference.training_seconds, config.min_rung_seconds / 2)
        seconds = tolerance * max(seconds, reference.training_seconds) * factor
        costs = self.state.progress.costs
        max_seconds = max(
            2 * (seconds + costs.compile_seconds + costs.overhead_seconds),
            config.search_fraction * (self.deadline - self._start_time) / 2,
        )
        return TrainingLimits(
            reference.example_count * factor,
            seconds,
            min(seconds_left, max_seconds),
            config.min_rung_steps,
            config.min_segment_seconds,
        )

    def plan_segment(
        self, slot: FinalTrainingSlot, slot_deadline: float, compile_seconds: float
    ) -> Segment | None:
        """The worker subtracts the time that it really compiles for from `max_seconds`."""
        config, trial = self.config, self.state.trials[slot.trial_number]
        assert trial.timings
        overhead_seconds = trial.timings.overhead_seconds
        seconds_left = min(slot_deadline, self.deadline) - self.now
        min_seconds = config.min_segment_seconds if slot.checkpoint else config.min_slot_seconds
        if seconds_left < compile_seconds + overhead_seconds + min_seconds:
            return None
        example_count = _count_remaining_examples(slot, trial, config)
        interval = min(
            max(config.checkpoint_seconds, 20 * overhead_seconds), (config.timeout or math.inf) / 2
        )
        count = math.ceil(
            min(seconds_left, self._estimate_training(trial, example_count)) / interval
        )
        seconds = seconds_left / count
        limits = TrainingLimits(
            math.ceil(example_count / count),
            max(seconds - overhead_seconds, config.min_segment_seconds),
            seconds,
            min_seconds=config.min_segment_seconds,
        )
        return Segment(limits, _split_schedule(slot.progress, count))

    def get_job_timeout(self, limits: TrainingLimits, needs_compilation: bool) -> float:
        config, costs = self.config, self.state.progress.costs
        grace = max(config.min_timeout_grace, 10 * costs.overhead_seconds)
        if needs_compilation:
            grace = max(grace, config.min_compile_timeout_grace, 5 * costs.compile_seconds)
        if not _has_comparable_job(self.state, config):
            grace = max(2 * grace, self.deadline / 2)
        return max(limits.max_seconds or 0, 0) + grace

    @cached_property
    def _leader(self) -> Trial | None:
        return next(iter(rank_contenders(self.state.trials, self.config)), None)

    @property
    def _search_fraction(self) -> float:
        config, leader = self.config, self._leader
        if leader and has_full_length_result(leader, config):
            return config.full_length_search_fraction
        if leader and leader.number == 0 and config.is_default_trusted:
            return config.unbeaten_search_fraction
        return config.search_fraction

    @property
    def _worker_count(self) -> int:
        return max(len(self.state.workers), 1)

    def _count_rounds(self, slot_count: int) -> float:
        return math.ceil(slot_count / self._worker_count)

    def _estimate_slot(self, trial: Trial) -> float:
        """Return the seconds for a whole final training of `trial`, without compilation."""
        seconds = self._estimate_training(trial, self.config.get_example_count(trial.params))
        seconds += 2 * self.state.progress.costs.overhead_seconds
        return seconds + self.config.min_slot_seconds

    @property
    def _start_time(self) -> float:
        start_time = self.state.progress.search_start_time
        return self.now if start_time is None else start_time

    def _estimate_training(self, trial: Trial, example_count: float) -> float:
        """Return the seconds for `example_count` examples at the trial's latest rate."""
        assert trial.timings
        rate = trial.timings.example_count / max(trial.timings.training_seconds, 1e-6)
        return self.config.safety_factor * example_count / rate


def _has_comparable_job(state: SearchState, config: SchedulerConfig) -> bool:
    """Earlier jobs predict the next one's duration, unless it may fine-tune a backbone."""
    return state.progress.costs.max_job_seconds > 0 and not config.backbone_parameter_count
