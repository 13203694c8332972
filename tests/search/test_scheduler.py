"""Properties of the scheduling policy, on a virtual clock."""

import copy
import random
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fbeta_tuner import RunError
from fbeta_tuner.execution.base import JobFailedError, WorkerLostError
from fbeta_tuner.records import Job, SearchState, StopReason, TrainingLimits, WorkerStatus
from fbeta_tuner.search import events
from fbeta_tuner.search.config import SchedulerConfig
from fbeta_tuner.search.finalization import plan_finalization
from fbeta_tuner.search.ranking import rank_trials
from fbeta_tuner.search.scheduler import apply_event, plan_actions
from fbeta_tuner.search.simulation import SimulatedExecutor
from fbeta_tuner.search.transitions import reset_budget
from fbeta_tuner.storage.sqlite import SQLiteStorage
from tests.search.simulated import get_score, list_stages, run_simulation

GUIDED = ("optuna", "tpe", None)
seeds = st.integers(0, 1000)
PLANS = [
    {},
    {"fold_count": 5},
    {"use_refit": True},
    {"use_refit": True, "is_default_trusted": True},
]
GPU = {
    "worker_count": 1,
    "get_example_rate": lambda params: 600_000,
    "compile_seconds": 5,
    "validation_seconds": 0.02,
}


def create_machine(slowdown, worker_count):
    return {
        "worker_count": worker_count,
        "get_example_rate": lambda params: 8000 / params["width"] / slowdown,
        "startup_seconds": 3 * slowdown,
        "compile_seconds": slowdown,
        "validation_seconds": 0.2 * slowdown,
        "prediction_seconds": 3e-5 * slowdown,
    }


@given(
    seeds, st.floats(25, 200), st.sampled_from([1, 3]), st.integers(1, 6), st.sampled_from(PLANS)
)
def test_deadline_holds_on_a_machine_up_to_three_times_slower(
    seed, seconds, slowdown, worker_count, plan
):
    settings = {"seconds": seconds, "seed": seed, **plan}
    result = run_simulation(machine=create_machine(slowdown, worker_count), **settings)
    # What the estimate would be with this machine's true costs, whatever the run has measured.
    config = SchedulerConfig(**settings)
    finalization = plan_finalization(result.state, config)
    member_count = finalization.member_count
    finalization_seconds = slowdown * (
        config.finalization.compilations
        + config.finalization.member_compilations * member_count
        + 3e-5 * config.verification_row_count * member_count / worker_count
    )
    assert result.end_time + finalization_seconds <= seconds + 0.1
    assert result.end_time >= seconds - finalization.seconds - 3 * slowdown


def test_final_stage_gets_back_the_time_of_an_overestimated_finalization():
    """The leader's cost stands in for the second finalist's, which turns out to be far lower."""
    specs = {"quality": [0.9, 0.901]}
    machine = {
        "get_prediction_factor": lambda params: 30 if params["quality"] > 0.9 else 1,
        "score_deviation": 0.002,
        "get_score": lambda params, count: (
            get_score(params, count) + (params["quality"] > 0.9) / 300
        ),
    }
    result = run_simulation(specs, machine, seconds=120, seed=0)
    assert [slot.trial_number for slot in result.state.progress.slots] == [1, 0]
    reserved = plan_finalization(result.state, SchedulerConfig(seconds=120)).seconds
    assert result.end_time == pytest.approx(120 - reserved, abs=0.1)


@given(seeds, st.floats(60, 200), st.sampled_from([1, 2, 4, 8]), st.booleans())
def test_no_worker_idles_while_time_remains(seed, seconds, worker_count, use_refit):
    machine = create_machine(1, worker_count)
    result = run_simulation(machine=machine, seconds=seconds, seed=seed, use_refit=use_refit)
    busy = Counter()
    for job in result.jobs:
        busy[job.worker_id] += job.end_time - job.start_time
    longest_rung = max(
        job.end_time - job.start_time for job in result.jobs if job.request.limits.min_steps > 1
    )
    assert len(busy) == worker_count
    # A worker may wait once for the last rung results, and once for the last jobs.
    tolerance_seconds = 0.1 if worker_count <= 2 else 2 * longest_rung
    assert min(busy.values()) >= result.end_time - 3 - tolerance_seconds


@given(seeds, st.floats(0, 0.7), st.integers(1, 4), st.sampled_from([1, 3]), st.booleans())
def test_any_failure_sequence_ends_with_the_best_surviving_trial(
    seed, failure_rate, worker_count, fold_count, is_timed
):
    rng = random.Random(seed)

    def get_failure(request):
        if rng.random() < failure_rate:
            return rng.choice([JobFailedError, WorkerLostError])("injected")
        return None

    machine = {"worker_count": worker_count, "get_failure": get_failure, "score_deviation": 0}
    limit = {"seconds": 60} if is_timed else {"max_trials": 12}
    result = run_simulation(machine=machine, seed=seed, fold_count=fold_count, **limit)
    ranked = rank_trials(result.state.trials)
    succeeded = [job for job in result.jobs if not isinstance(job.outcome, JobFailedError)]
    assert len(succeeded) == sum(len(trial.history) for trial in ranked) > 0
    assert ranked[0].replicas, "the winner's checkpoints are stored"
    if fold_count == 1:
        assert ranked[0].score == pytest.approx(
            max(job.outcome.probabilities[0] for job in succeeded)
        )
    if not is_timed and any(not trial.failure_reason for trial in ranked):
        assert any(job.rung is None for trial in ranked for job in trial.history)


def test_planning_is_deterministic_and_leaves_the_state_unchanged():
    state = apply_event(SearchState(), events.WorkersChanged((WorkerStatus("a"),)))
    state = apply_event(state, events.CandidateSampled({"x": 1}))
    before, config = copy.deepcopy(state), SchedulerConfig(seconds=60)
    (action,) = plan_actions(state, config, 5.0)
    assert [action] == plan_actions(state, config, 5.0) and action.job.worker_id == "a"
    started = apply_event(state, events.JobStarted(action.job, 5.0))
    assert state == before and plan_actions(started, config, 5.0) == []


def test_overrunning_job_is_abandoned_only_if_there_is_a_result():
    config = SchedulerConfig(seconds=60)
    state = run_simulation(machine={"worker_count": 1}, seconds=60, stop_after=1).state
    state = apply_event(state, events.CandidateSampled({"quality": 0.5, "width": 1}))
    job = Job(99, "0", len(state.trials) - 1, 0, TrainingLimits(100), timeout=999, rung=0)
    state = apply_event(state, events.JobStarted(job, 10))
    assert plan_actions(state, config, 60) == []
    assert plan_actions(state, config, 70) == [events.StopSearch(StopReason.SECONDS)]
    unscored = apply_event(SearchState(), events.WorkersChanged((WorkerStatus("a"),)))
    unscored = apply_event(unscored, events.CandidateSampled({}))
    unscored = apply_event(unscored, events.JobStarted(plan_actions(unscored, config, 5)[0].job, 5))
    assert plan_actions(unscored, config, 70) == []


def test_search_without_workers_or_successes_is_aborted():
    (action,) = plan_actions(SearchState(), SchedulerConfig(seconds=10), 11)
    assert "No worker joined" in action.message
    with pytest.raises(RunError, match=r"first 3\d trials all failed.*diverged"):
        run_simulation({"quality": {"min": -2.0, "max": -1.0}}, max_trials=1000)


def test_tight_budget_goes_to_the_final_training_without_recompiling():
    result = run_simulation(seconds=12, engine=GUIDED)
    rungs, finals = result.jobs[:2], result.jobs[2:]
    assert len(finals) == 2 and all(job.outcome.timings.compile_seconds == 0 for job in finals[:1])
    assert min(job.outcome.timings.training_seconds for job in finals) > 3
    assert max(job.outcome.timings.training_seconds for job in rungs) < 1


def test_ensemble_is_given_up_only_if_verifying_it_would_take_the_training_time():
    for seconds, member_count in ((12, 1), (60, 2)):
        state = run_simulation(machine={"prediction_seconds": 2e-4}, seconds=seconds).state
        assert (
            plan_finalization(state, SchedulerConfig(seconds=seconds)).member_count == member_count
        )


def test_budget_that_compilation_exhausts_still_trains_one_candidate():
    (job,) = run_simulation(machine=GPU, seconds=1).jobs
    assert job.outcome.timings.training_seconds == pytest.approx(1)


def test_slow_compilation_favors_compiled_candidates():
    jobs = run_simulation(machine=GPU, engine=GUIDED, seconds=60).jobs
    assert len(jobs) > 50 and sum(job.outcome.timings.compile_seconds > 0 for job in jobs) == 1


def test_next_architecture_compiles_in_the_background():
    jobs = run_simulation(machine=GPU, engine=GUIDED, seconds=120, can_precompile=True).jobs
    assert len({job.request.params["width"] for job in jobs}) > 2
    assert sum(job.outcome.timings.compile_seconds > 0 for job in jobs) == 1


def test_failed_final_job_reassigns_slot():
    def get_failure(request):
        is_final = request.limits.example_count > 200_000
        return JobFailedError("diverged") if is_final and request.params["quality"] == 0.9 else None

    machine = {"worker_count": 1, "get_failure": get_failure}
    first, second = run_simulation({"quality": [0.9, 0.8]}, machine, max_trials=2).state.trials
    assert first.failure_reason and first.replicas and second.history[-1].rung is None


def test_promoted_trial_continues_from_its_weights():
    jobs = run_simulation(
        machine={"worker_count": 1}, engine=("optuna", "random", "none"), max_trials=40
    ).jobs
    assert len(jobs) > 80 and sum(job.request.weights is None for job in jobs) == 40


def test_checkpoint_storage_is_bounded(tmp_path):
    for trial_count in (50, 200):
        storage = SQLiteStorage(tmp_path / str(trial_count))
        storage.prepare_for_writing()
        run_simulation(
            machine={"checkpoint_bytes": 500_000}, storage=storage, max_trials=trial_count
        )
        storage.close()
    assert (tmp_path / "200").stat().st_size < 1.2 * (tmp_path / "50").stat().st_size


def test_final_training_resumes_from_its_checkpoint(storage):
    settings = {"specs": {"quality": 0.9}, "max_trials": 1, "epochs": 30, "storage": storage}
    settings["machine"] = {"worker_count": 1}
    (slot,) = run_simulation(stop_after=3, **settings).state.progress.slots
    assert 0 < slot.progress < 1
    resumed = run_simulation(**settings)
    first, last = resumed.jobs[0].request, resumed.jobs[-1].request
    assert first.span[0] == slot.progress and first.optimizer and last.span[1] == 1
    assert resumed.stop_reason == StopReason.TRIALS


def test_every_fold_of_the_finalist_is_trained():
    winner = rank_trials(run_simulation(seconds=120, fold_count=5).state.trials)[0]
    assert {fold for rung, _, fold in list_stages(winner) if rung is None} == set(range(5))


@pytest.mark.parametrize("fold_count", [1, 5])
def test_extension_gives_a_better_new_candidate_the_final_training(fold_count, storage):
    def get_score(params, example_count):  # length matters more than the parameters
        return params["quality"] / 20 + 0.9 * example_count / (example_count + 20_000)

    settings = {"machine": {"worker_count": 1, "get_score": get_score, "score_deviation": 0}}
    settings |= {"storage": storage, "fold_count": fold_count}
    first = run_simulation(seconds=19, **settings).state
    storage.commit_state(reset_budget(first))
    extended = run_simulation(seconds=200, engine=("optuna", "random", "none"), **settings).state
    finalist = extended.trials[extended.progress.slots[0].trial_number]
    assert finalist.number >= len(first.trials) and finalist.params["quality"] > 0.8


def test_resume_under_a_budget_with_fewer_rungs(storage):
    stopped = run_simulation(
        storage=storage, max_trials=10, stop_after=1, engine=("optuna", "random", "none")
    )
    assert any(trial.pending_rung == 1 for trial in stopped.state.trials)
    storage.commit_state(reset_budget(stopped.state))
    assert run_simulation(storage=storage, max_trials=10, seconds=30).state.progress.slots


def test_candidate_whose_batch_size_was_lowered_is_not_sampled_again(monkeypatch):
    simulate_job = SimulatedExecutor._simulate_job

    def lower_batch_size(*args):
        result = simulate_job(*args)
        return replace(result, params=result.params | {"batch_size": 32})

    monkeypatch.setattr(SimulatedExecutor, "_simulate_job", lower_batch_size)
    specs = {"quality": {"min": 0, "max": 1}, "batch_size": 64}
    trials = run_simulation(specs, engine=GUIDED, max_trials=8).state.trials
    assert len({trial.params["quality"] for trial in trials}) == 8


def test_candidates_that_cannot_be_compiled_in_time_do_not_use_up_the_trials():
    specs = {"quality": 0.9, "width": list(range(20))}
    result = run_simulation(specs, {"compile_seconds": 4}, GUIDED, seconds=60, max_trials=8)
    assert len(result.state.trials) <= len(result.state.finished_trials) + 1
    assert result.stop_reason == StopReason.SECONDS


def test_stop_request_keeps_results_that_have_arrived():
    assert len(run_simulation(max_trials=10, stop_after=1).state.finished_trials) == 2
