"""The pacer on a virtual clock, and the order of the rows."""

import math

import numpy as np
import pytest

from fbeta_tuner.records import TrainingLimits
from fbeta_tuner.training.batches import RowSampler
from fbeta_tuner.training.pacing import Pacer


def simulate(limits, get_step_seconds, available_seconds=math.inf, estimate=None):
    """Return the elapsed time, and the schedule's progress in the middle of each step."""
    pacer, now, progress = Pacer(limits, 10, 256, available_seconds, estimate), 0.0, []
    while plan := pacer.plan_call():
        steps = plan.first_step + np.arange(plan.step_count)
        progress.extend(plan.offset + (steps + 0.5) * plan.slope)
        seconds = plan.step_count * get_step_seconds(now)
        pacer.record_call(plan, seconds)
        now += seconds
    return now, np.array(progress)


@pytest.mark.parametrize("estimate", [None, 0.003, 0.03])
@pytest.mark.parametrize(
    "get_step_seconds", [lambda now: 0.01, lambda now: 0.01 if now < 2 else 0.03]
)
@pytest.mark.parametrize(
    ("limits", "available_seconds", "expected_seconds"),
    [
        (TrainingLimits(10**9, 5), math.inf, 5),
        (TrainingLimits(10**9, 5), 3, 3),
        (TrainingLimits(10**9, 5, min_seconds=1), -2, 1),
        (TrainingLimits(10**9, 0.5, min_seconds=1), -2, 0.5),
        (TrainingLimits(10**9, 0.1, min_steps=150), 9, 1.5),
        (TrainingLimits(10**9, 0.1, min_steps=150), 1, 1),
        (TrainingLimits(1000, 5), 9, 1),
    ],
)
def test_schedule_ends_at_the_limit(
    limits, available_seconds, expected_seconds, get_step_seconds, estimate
):
    seconds, progress = simulate(limits, get_step_seconds, available_seconds, estimate)
    assert seconds == pytest.approx(expected_seconds, abs=0.05)
    assert (np.diff(progress) > 0).all() and progress[0] < 0.05 and 0.95 < progress[-1] < 1


def test_untimed_schedule_ignores_the_clock():
    _, progress = simulate(TrainingLimits(6000), lambda now: 1 + now, available_seconds=0)
    np.testing.assert_allclose(progress, (np.arange(600) + 0.5) / 600)


def test_sampler_draws_each_row_at_its_rate_in_each_epoch():
    def create_sampler():
        return RowSampler(np.array([3, 5, 8]), np.array([1.0, 1.0, 2.0]), np.random.default_rng(0))

    rows, sampler = create_sampler().draw_rows(40), create_sampler()
    assert (np.sort(rows.reshape(10, 4)) == [3, 5, 8, 8]).all()
    assert len({tuple(epoch) for epoch in rows.reshape(10, 4)}) > 1
    assert [*sampler.draw_rows(7), *sampler.draw_rows(33)] == [*rows]
