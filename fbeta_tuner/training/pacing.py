"""Divides a job into compiled calls, so that its schedule ends when its limits are reached."""

import math
from dataclasses import dataclass

from fbeta_tuner.records import TrainingLimits

CALL_SECONDS = 0.15  # long enough to hide the cost of a call, short enough to follow the clock
FIRST_CALL_STEPS = 2  # if the time of a step is unknown


@dataclass(frozen=True)
class CallPlan:
    """One call's steps. The job's progress before its step `i` is `offset + i * slope`.

    Attributes:
        step_count: The number of steps in the call.
        first_step: The index of its first step in the job.
        offset: See above. Progress runs from 0 to 1.
        slope: The progress that one step makes.
        total_steps: The expected number of steps in the job.
    """

    step_count: int
    first_step: int
    offset: float
    slope: float
    total_steps: int


class Pacer:
    """Plans the calls of one job. It reads no clock.

    Args:
        limits: When training stops.
        batch_size: The number of examples in a step.
        max_steps: The largest number of steps in a call.
        available_seconds: What `limits.max_seconds` leaves for training.
        step_seconds: The time of a step in an earlier job, or None.

    Attributes:
        step_count: The number of steps taken.
        step_seconds: A moving average of the time of a step.
    """

    def __init__(
        self,
        limits: TrainingLimits,
        batch_size: int,
        max_steps: int,
        available_seconds: float,
        step_seconds: float | None,
    ) -> None:
        self._limits, self._max_steps = limits, max_steps
        self._step_limit = max(1, round(limits.example_count / batch_size))
        self._available_seconds = available_seconds
        self._progress = self._elapsed_seconds = 0.0
        self._is_finished = False
        self.step_count, self.step_seconds = 0, step_seconds

    def plan_call(self) -> CallPlan | None:
        """Return the next call, or None if training is finished."""
        if self._is_finished:
            return None
        remaining = self._step_limit - self.step_count
        if self._limits.target_seconds is None:
            step_count = min(remaining, self._max_steps)
            return CallPlan(step_count, self.step_count, 0, 1 / self._step_limit, self._step_limit)
        if self.step_seconds is None:
            step_count = min(remaining, FIRST_CALL_STEPS, self._max_steps)
        else:
            remaining = min(remaining, self._count_affordable_steps(self.step_seconds))
            step_count = min(
                remaining, math.ceil(CALL_SECONDS / self.step_seconds), self._max_steps
            )
            if not self.step_count:  # the machine may have slowed down since the earlier job
                step_count = min(step_count, math.ceil(remaining / 8))
        slope = (1 - self._progress) / remaining
        offset = self._progress - self.step_count * slope
        return CallPlan(step_count, self.step_count, offset, slope, self.step_count + remaining)

    def record_call(self, plan: CallPlan, seconds: float) -> None:
        """Record that the call `plan` took `seconds`."""
        self.step_count += plan.step_count
        self._elapsed_seconds += seconds
        self._progress = plan.offset + self.step_count * plan.slope
        self._is_finished = self.step_count >= plan.total_steps
        measured = max(seconds, 1e-9) / plan.step_count
        self.step_seconds = (measured + (self.step_seconds or measured)) / 2

    def _count_affordable_steps(self, step_seconds: float) -> int:
        limits = self._limits
        assert limits.target_seconds is not None
        deadline = max(self._available_seconds, min(limits.min_seconds, limits.target_seconds))
        until_target = (limits.target_seconds - self._elapsed_seconds) / step_seconds
        until_deadline = (deadline - self._elapsed_seconds) / step_seconds
        return max(
            1, round(min(max(until_target, limits.min_steps - self.step_count), until_deadline))
        )
