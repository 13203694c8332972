"""Refits, stated training lengths and warm starts, on a virtual clock."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fbeta_tuner.execution.base import JobFailedError, WorkerLostError
from fbeta_tuner.records import InitialWeights
from fbeta_tuner.search.config import SchedulerConfig
from fbeta_tuner.search.finalization import plan_finalization
from fbeta_tuner.search.simulation import SimulatedWeights
from fbeta_tuner.search.transitions import reset_budget, update_progress
from fbeta_tuner.storage.sqlite import Checkpoint, SQLiteStorage
from tests.search.simulated import run_simulation

GUIDED = ("optuna", "tpe", None)
ARRANGEMENTS = [
    {},
    {"use_ensemble": False},
    {"min_finalist_count": 2},
    {"max_held_out_finalists": 2},
    {"max_held_out_finalists": 4, "continues_every_finalist": True},
]
TABLE = {"get_stated_epochs": lambda params: 4, "training_row_count": 1000, "max_ensemble_size": 15}


def load_weights(storage, key):
    return SimulatedWeights.parse(storage.load_checkpoint(key).weights)


def assert_held_out_networks_are_clean(state, storage):
    for trial in state.trials:
        for replica in trial.replicas.values():
            assert not load_weights(storage, replica.checkpoints[0]).has_seen_validation


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
@pytest.mark.parametrize("worker_count", [1, 2, 6])
@pytest.mark.parametrize("limit", [{"seconds": 90}, {"max_trials": 4}], ids=["seconds", "trials"])
def test_every_refit_has_an_annealed_held_out_twin(arrangement, worker_count, limit):
    machine = {"worker_count": worker_count}
    result = run_simulation(machine=machine, use_refit=True, **limit, **arrangement)
    refitted = [trial for trial in result.state.trials if trial.refits]
    assert refitted and result.end_time < limit.get("seconds", float("inf"))
    for trial in refitted:
        spans = [
            job.request.span
            for job in result.jobs
            if job.request.params == trial.params and job.request.limits.min_steps == 1
            if not job.request.is_refit
        ]
        assert any(replica.is_final for replica in trial.replicas.values())
        assert any(end == 1 for _, end in spans)


def test_single_worker_continues_its_held_out_network_on_all_rows():
    result = run_simulation(machine={"worker_count": 1}, use_refit=True, max_trials=1, epochs=4)
    *_, final, refit = result.jobs
    assert refit.request.is_refit and refit.request.weights == final.outcome.weights
    assert refit.request.limits.example_count == pytest.approx(200_000 / 4, abs=1)


@given(st.integers(0, 1000), st.integers(1, 3), st.integers(1, 25), st.sampled_from(ARRANGEMENTS))
def test_no_held_out_network_sees_validation_rows_after_faults_resumes_and_extensions(
    seed, worker_count, stop_after, arrangement
):
    rng, storage = random.Random(seed), SQLiteStorage()
    storage.prepare_for_writing()

    def get_failure(request):
        return rng.choice([JobFailedError, WorkerLostError])("") if rng.random() < 0.1 else None

    settings = {"storage": storage, "use_refit": True, "seed": seed, **arrangement}
    machine = {"worker_count": worker_count, "get_failure": get_failure}
    results = [run_simulation(machine=machine, seconds=60, stop_after=stop_after, **settings)]
    results.append(run_simulation(machine=machine, seconds=60, **settings))
    storage.commit_state(reset_budget(results[-1].state))
    machine["worker_count"] = 4 - worker_count
    results.append(run_simulation(machine=machine, seconds=120, **settings))
    for request in (job.request for result in results for job in result.jobs):
        assert request.is_refit or not SimulatedWeights.parse(request.weights).has_seen_validation
    assert_held_out_networks_are_clean(results[-1].state, storage)
    storage.close()


def test_failed_or_interrupted_refit_leaves_its_twin(storage):
    machine = {"get_failure": lambda request: JobFailedError("") if request.is_refit else None}
    (trial,) = run_simulation(machine=machine, use_refit=True, max_trials=1).state.trials
    assert trial.replicas[0].is_final and not trial.refits and not trial.failure_reason
    settings = {"use_refit": True, "max_trials": 1, "epochs": 30, "storage": storage}
    stopped = run_simulation(stop_after=4, **settings).state
    assert 0 < stopped.progress.slots[1].progress < 1 and not stopped.trials[0].refits
    assert run_simulation(**settings).state.trials[0].refits


@pytest.mark.parametrize("plan", [{"fold_count": 5}, {"use_refit": True}])
def test_stated_length_is_never_exceeded_and_spare_time_goes_to_trials_and_members(plan):
    settings = {"seconds": 60, **TABLE, **plan}
    result = run_simulation(engine=GUIDED, **settings)
    lengths = {SimulatedWeights.parse(job.outcome.weights).example_count for job in result.jobs}
    assert lengths == {4000} and len(result.state.trials) > 15
    assert len(result.state.progress.slots) >= 10
    reserved = plan_finalization(result.state, SchedulerConfig(**settings)).seconds
    assert 60 - reserved - 1.5 < result.end_time <= 60 - reserved + 0.1


def test_short_budget_completes_the_folds_of_one_candidate():
    state = run_simulation(engine=GUIDED, seconds=12, fold_count=5, **TABLE).state
    assert any(trial.fold_count == 5 for trial in state.trials)


def test_stated_length_that_does_not_fit_in_a_rung_gets_a_held_out_final_training():
    settings = TABLE | {"training_row_count": 1_000_000}
    specs = {"quality": {"min": 0, "max": 1, "default": 1}}
    result = run_simulation(specs, engine=GUIDED, seconds=60, use_refit=True, **settings)
    held_out, refit = result.state.progress.slots
    assert refit.is_refit and not held_out.is_refit and held_out.trial_number == refit.trial_number
    assert result.end_time > 55


def test_warm_start_gives_weights_only_to_their_architecture_and_fold(storage):
    weights = {"held out": SimulatedWeights(10**6), "refit": SimulatedWeights(10**6, True)}
    state = update_progress(
        storage.load_state(),
        initial_params={"quality": 0.7, "width": 3},
        initial_weights=(InitialWeights("a/held out", 0), InitialWeights("a/refit", None)),
    )
    checkpoints = {f"a/{name}": Checkpoint(value.serialize()) for name, value in weights.items()}
    storage.commit_state(state, checkpoints)
    machine = {"get_score": lambda params, count: 0.9 - abs(params["quality"] - 0.7) - 0.1 / count}
    result = run_simulation(
        machine=machine,
        engine=GUIDED,
        storage=storage,
        max_trials=8,
        use_refit=True,
        is_default_trusted=True,
    )
    assert result.state.trials[0].params == {"quality": 0.7, "width": 3}
    for job in result.jobs:
        is_warm = SimulatedWeights.parse(job.request.weights).example_count >= 10**6
        assert is_warm == (job.request.params["width"] == 3)
    refit = next(job.request for job in result.jobs if job.request.is_refit)
    assert refit.weights == weights["refit"].serialize()
    assert_held_out_networks_are_clean(result.state, storage)
