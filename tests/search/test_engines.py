"""One contract for every engine, through the real scheduler with simulated trials."""

import pytest

from fbeta_tuner.search.engines import EngineSpec
from fbeta_tuner.search.ranking import rank_trials
from fbeta_tuner.storage.sqlite import SQLiteStorage
from tests.search.simulated import create_candidates, list_stages, run_simulation

ENGINES = [
    ("optuna", "tpe", None),
    ("optuna", "random", "median"),
    ("optuna", "tpe", "hyperband"),
    ("keras-tuner", "hyperband", None),
    ("keras-tuner", "random", None),
    ("keras-tuner", "bayesian", None),
]
SPACE = {
    "quality": {"min": 0, "max": 1, "default": 0.2},
    "kind": ["a", None, [1, 2]],
    "extra": {"min": 1, "max": 3, "when": {"kind": "a"}},
    "fixed": 7,
}
ONE_WORKER = {"worker_count": 1}
for_each_engine = pytest.mark.parametrize(
    "engine", ENGINES, ids=lambda e: "-".join(filter(None, e))
)


def list_params(trials):
    return [trial.params for trial in trials]


@for_each_engine
def test_space_has_the_same_meaning_and_default_is_first(engine):
    trials = run_simulation(SPACE, ONE_WORKER, engine, max_trials=12).state.trials
    assert len(trials) == 12
    assert trials[0].params == {"quality": 0.2, "kind": "a", "extra": 2, "fixed": 7}
    assert {params["kind"] == "a" for params in list_params(trials)} == {True, False}
    for params in list_params(trials):
        assert isinstance(params["quality"], float) and 0 <= params["quality"] <= 1
        assert params["kind"] in SPACE["kind"] and params["fixed"] == 7
        assert params.get("extra") in ((1, 2, 3) if params["kind"] == "a" else (None,))
    assert max(trial.score for trial in trials) > trials[0].score + 0.2
    assert any(len(trial.rung_scores) == 2 for trial in trials)
    assert any(trial.status == "pruned" for trial in trials)


@for_each_engine
def test_small_space_is_covered_once_including_both_bounds(engine):
    space = {"quality": {"min": 0.2, "max": 0.8, "step": 0.6}, "n": {"min": 1, "max": 2}}
    result = run_simulation(space, ONE_WORKER, engine, max_trials=10)
    points = sorted(tuple(params.values()) for params in list_params(result.state.trials))
    assert points == [(0.2, 1), (0.2, 2), (0.8, 1), (0.8, 2)]
    assert all(len(set(list_stages(trial))) == len(trial.history) for trial in result.state.trials)
    assert result.stop_reason == "space"


@for_each_engine
def test_seed_repeats_and_resume_does_not(engine):
    first, second = (run_simulation(SPACE, ONE_WORKER, engine, max_trials=9) for _ in range(2))
    assert list_params(first.state.trials) == list_params(second.state.trials)
    storage = SQLiteStorage()
    storage.prepare_for_writing()
    stopped = run_simulation(SPACE, ONE_WORKER, engine, storage, 3, max_trials=8).state.trials
    resumed = run_simulation(SPACE, ONE_WORKER, engine, storage, max_trials=8).state.trials
    storage.close()
    assert len({repr(params) for params in list_params(resumed)}) == len(resumed) == 8
    for before, after in zip(stopped, resumed, strict=False):
        assert after.params == before.params
        assert after.history[: len(before.history)] == before.history
        assert len(set(list_stages(after))) == len(after.history) > 0


@for_each_engine
def test_failures_are_recorded_and_search_continues(engine):
    space = {"quality": [-1, -2, -3, -4, 0.5, 0.9]}
    trials = run_simulation(space, ONE_WORKER, engine, max_trials=6).state.trials
    assert rank_trials(trials)[0].params == {"quality": 0.9}
    failures = [(trial.status, trial.failure_reason) for trial in trials if trial.score is None]
    assert failures == [("failed", "diverged")] * 4


@for_each_engine
def test_folds_are_pooled_and_poor_trials_stop_early(engine):
    trials = run_simulation(SPACE, ONE_WORKER, engine, fold_count=3, max_trials=12).state.trials
    assert {trial.fold_count for trial in trials} == {1, 3}
    assert rank_trials(trials)[0].replicas[0].checkpoints.keys() == {0, 1, 2}


@for_each_engine
def test_fixed_values_are_imposed_and_no_file_is_written(engine, tmp_path):
    """For keras-tuner, this fails if a private method that the oracles override changes."""
    sampler, space = EngineSpec(*engine, 1, 0).create_engine(0), create_candidates(SPACE).space
    qualities = set()
    for number in range(8):
        params, _ = sampler.ask(number, space, {"kind": None})
        assert params["kind"] is None
        qualities.add(params["quality"])
        sampler.tell(number, params["quality"])
        assert sampler.pop_promotion() is None
    assert len(qualities) > 5 and not list(tmp_path.iterdir())
    fixed = {"quality": 0.25, "kind": "a", "extra": 3, "fixed": 7}
    assert sampler.ask(8, space, fixed)[0] == fixed


def count_late_failures(engine, trial_count):
    """The score rises towards a region that fails, which is 40% of the space."""
    sampler = EngineSpec(*engine, 1, 0).create_engine(0)
    space, failures = create_candidates({"x": {"min": 0, "max": 1}}).space, []
    for number in range(trial_count):
        x = sampler.ask(number, space, {})[0]["x"]
        failures.append(x > 0.6)
        if failures[-1]:
            sampler.close_trial(number, None)
        else:
            sampler.tell(number, 0.9 - abs(x - 0.5))
    return sum(failures[trial_count // 2 :])


def test_model_based_engines_avoid_a_failing_region():
    assert count_late_failures(("optuna", "tpe", None), 100) < 13
    assert count_late_failures(("keras-tuner", "bayesian", None), 30) < 5


def test_failure_does_not_cancel_a_hyperband_promotion():
    sampler = EngineSpec("keras-tuner", "hyperband", None, 3, 0).create_engine(0)
    space, number, top_rung = create_candidates(SPACE).space, 0, 0
    while sampler.ask(number, space, {})[1] == 0:  # the first bracket
        if number == 0:
            sampler.close_trial(number, None)
        else:
            sampler.tell(number, number / 100)
        for promoted, rung in iter(sampler.pop_promotion, None):
            assert promoted != 0
            top_rung = max(top_rung, rung)
            sampler.tell(promoted, promoted / 100)
        number += 1
    assert top_rung == 2


def test_bayesian_oracle_accepts_a_new_parameter_while_a_trial_runs():
    sampler = EngineSpec("keras-tuner", "bayesian", None, 1, 0).create_engine(0)
    space = create_candidates({"x": {"min": 0, "max": 1}}).space
    for number in range(7):
        sampler.tell(number, sampler.ask(number, space, {})[0]["x"])
    sampler.ask(7, space, {})
    grown = create_candidates({"x": {"min": 0, "max": 1}, "y": [1, 2]}).space
    assert sampler.ask(8, grown, {})[0].keys() == {"x", "y"}
