"""How much the search trusts its default, what a candidate may cost, and the gain it reports."""

import pytest

from fbeta_tuner.execution.base import CandidateRejectedError
from fbeta_tuner.records import BudgetOutlook, JobRecord, Trial
from fbeta_tuner.search.config import SchedulerConfig
from fbeta_tuner.search.engines.optuna_engine import OptunaEngine
from fbeta_tuner.search.gain import compute_gain
from fbeta_tuner.search.ranking import rank_contenders, rank_trials
from tests.search.simulated import get_score, run_simulation

GUIDED = ("optuna", "tpe", None)
TRUSTED = {"is_default_trusted": True, "use_refit": True}
FLAT = {"get_score": lambda params, count: get_score({"quality": 0.9}, count)}


def get_search_seconds(result):
    return min(job.start_time for job in result.jobs if job.request.limits.min_steps == 1)


def get_gain(result, **config):
    trials = result.state.trials
    return compute_gain(trials, rank_trials(trials)[0], SchedulerConfig(**config))


def test_trusted_default_is_rarely_displaced_by_noise():
    def count_displacements(**settings):
        results = (
            run_simulation(machine=FLAT, engine=GUIDED, max_trials=6, seed=seed, **settings)
            for seed in range(12)
        )
        return sum(result.state.progress.slots[0].trial_number != 0 for result in results)

    assert count_displacements(**TRUSTED) <= 2 and count_displacements(use_refit=True) >= 6


def test_rungs_get_more_time_once_the_default_is_beaten_or_if_it_is_not_trusted():
    unbeaten = run_simulation(machine=FLAT, engine=GUIDED, seconds=200, **TRUSTED)
    beaten = run_simulation(engine=GUIDED, seconds=200, **TRUSTED)
    untrusted = run_simulation(machine=FLAT, engine=GUIDED, seconds=200)
    assert get_search_seconds(unbeaten) < 30
    assert min(map(get_search_seconds, (beaten, untrusted))) > 55
    assert beaten.state.progress.slots[0].trial_number != 0


def test_trial_behind_a_trusted_default_is_not_promoted():
    specs = {"quality": {"min": 0, "max": 1, "default": 1}}
    machine = {"worker_count": 1, "score_deviation": 1e-6}
    engine = ("optuna", "tpe", "median")
    trials = run_simulation(specs, machine, engine, max_trials=9, **TRUSTED).state.trials
    assert [len(trial.rung_scores) for trial in trials] == [2] + [1] * 8


def test_engine_proposes_values_in_a_short_search(monkeypatch):
    ask, free_counts = OptunaEngine.ask, []

    def count_free_parameters(engine, number, space, fixed):
        free_counts.append(len(space.keys() - fixed.keys()))
        return ask(engine, number, space, fixed)

    monkeypatch.setattr(OptunaEngine, "ask", count_free_parameters)
    specs = {"quality": 0.9} | {name: {"min": 0.0, "max": 1.0} for name in "abcdef"}
    run_simulation(specs, engine=GUIDED, max_trials=6)
    assert max(free_counts) == 2


def test_costly_candidate_is_bounded_without_a_clock():
    machine = {"get_example_rate": lambda params: 5000 / params["width"]}
    jobs = run_simulation({"quality": 0.9, "width": [1, 50]}, machine, max_trials=2).jobs
    first, costly = (next(j for j in jobs if j.request.params["width"] == w) for w in (1, 50))
    assert costly.request.limits.target_seconds is None
    seconds = [job.outcome.timings.training_seconds for job in (first, costly)]
    assert seconds[1] == pytest.approx(3 * seconds[0], rel=0.01)


@pytest.mark.parametrize("algorithm", ["tpe", "random"])
def test_rejected_architecture_is_never_tried_again(algorithm):
    def get_failure(request):
        return CandidateRejectedError("too slow") if request.params["width"] > 2 else None

    machine = {"worker_count": 1, "get_failure": get_failure}
    result = run_simulation(machine=machine, engine=("optuna", algorithm, None), max_trials=30)
    widths = [trial.params["width"] for trial in result.state.trials if trial.is_rejected]
    assert 0 < len(widths) == len(set(widths)) and len(result.state.trials) == 30


def test_gain_is_measured_at_equal_training():
    result = run_simulation(engine=GUIDED, max_trials=10, use_refit=True)
    gain, trials = get_gain(result), result.state.trials
    quality = trials[gain.best_trial_number].params["quality"]
    assert gain.is_significant and gain.standard_error == pytest.approx(0.002 * 2**0.5)
    for score, value in ((gain.first_score, 0.2), (gain.best_score, quality)):
        assert score == pytest.approx(get_score({"quality": value}, gain.example_count), abs=0.008)


def test_noise_is_no_gain_and_a_single_trial_has_none():
    results = [run_simulation(machine=FLAT, max_trials=8, seed=seed) for seed in range(10)]
    assert sum(get_gain(result).is_significant for result in results) <= 1
    assert get_gain(run_simulation(max_trials=1)) is None


@pytest.mark.parametrize(
    ("half_length", "expected"), [(500_000, BudgetOutlook.LIKELY), (10, BudgetOutlook.UNLIKELY)]
)
def test_outlook_follows_the_learning_curve(half_length, expected):
    machine = {"get_score": lambda params, count: 0.9 * count / (count + half_length)}
    result = run_simulation(machine=machine, max_trials=3, **TRUSTED)
    assert get_gain(result).longer_budget == expected


def test_short_search_tries_new_candidates_before_it_promotes_a_poor_default():
    result = run_simulation(machine={"worker_count": 1}, engine=GUIDED, seconds=60)
    assert [job.request.weights for job in result.jobs[:3]] == [None] * 3
    assert list(result.state.trials[0].rung_scores) == [0]


@pytest.mark.parametrize(("score", "expected"), [(0.74, 1), (0.695, 0)])
def test_longer_training_does_not_hide_a_clearly_better_candidate(score, expected):
    def create_trial(number, *scores):
        history = tuple(JobRecord(0, 100, value, rung) for rung, value in enumerate(scores))
        results = {"score": scores[-1], "rung_scores": dict(enumerate(scores))}
        return Trial(number, {}, standard_error=0.005, history=history, **results)

    trials = [create_trial(0, 0.69, 0.75), create_trial(1, score)]
    assert rank_contenders(trials, SchedulerConfig())[0].number == expected
