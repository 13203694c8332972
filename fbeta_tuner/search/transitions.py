"""How each event changes the search state. Pure: no clock, storage, engine or Keras."""

from dataclasses import replace
from typing import Any, assert_never

from fbeta_tuner.records import (
    CostEstimates,
    FinalTrainingSlot,
    Job,
    JobKind,
    JobRecord,
    RefitResult,
    ReplicaResult,
    SearchState,
    SlotKey,
    Trial,
    TrialStatus,
)
from fbeta_tuner.search import events
from fbeta_tuner.spaces.parameters import Parameter


def apply_event(state: SearchState, event: events.Event) -> SearchState:
    """Return the state after `event`. The argument is not modified."""
    match event:
        case events.WorkersChanged(workers):
            worker_ids = {worker.worker_id for worker in workers}
            keys = {k: v for k, v in state.compiled_keys.items() if k in worker_ids}
            return replace(state, workers=workers, compiled_keys=keys)
        case events.CandidateSampled(params, rung, compile_key):
            trial = Trial(
                len(state.trials), params, params, pending_rung=rung, compile_key=compile_key
            )
            return replace(state, trials=(*state.trials, trial))
        case events.SpaceExhausted():
            return replace(state, is_space_exhausted=True)
        case events.JobStarted():
            return _start_job(state, event)
        case events.JobCompleted():
            return _complete_job(_remove_job(state, event.job), event)
        case events.JobFailed():
            return _fail_job(_remove_job(state, event.job), event)
        case events.JobLost(job):
            counts = state.worker_loss_counts
            counts = counts | {job.trial_number: counts.get(job.trial_number, 0) + 1}
            return replace(_remove_job(state, job), worker_loss_counts=counts)
        case events.TrialPromoted(number, rung):
            trial = state.trials[number]
            is_finalist = any(slot.trial_number == number for slot in state.progress.slots)
            if is_finalist or trial.pending_rung is not None or trial.failure_reason:
                return state
            return _update_trial(state, number, pending_rung=rung, status=TrialStatus.COMPLETE)
        case events.TrialPruned(number):
            return _update_trial(state, number, status=TrialStatus.PRUNED)
        case events.FinalistAssigned(slots, stop_reason, final_deadline):
            return update_progress(
                _update_trial(state, slots[0].trial_number, pending_rung=None),
                slots=(*state.progress.slots, *slots),
                stop_reason=stop_reason,
                final_deadline=final_deadline,
            )
        case events.SlotClosed(slot):
            return _update_slot(state, slot.key, progress=1.0, checkpoint=None)
        case events.CheckpointsDeleted(number):
            return _update_trial(state, number, replicas={}, refits={})
        case _:
            assert_never(event)


def update_progress(state: SearchState, **changes: Any) -> SearchState:
    """Return `state` with the given fields of `state.progress` replaced."""
    return replace(state, progress=replace(state.progress, **changes))


def reset_budget(state: SearchState) -> SearchState:
    """Forget the plan for the previous budget, so that the remaining time is planned afresh."""
    costs = replace(state.progress.costs, recompile_seconds=0.0)
    return update_progress(
        state, search_start_time=None, stop_reason=None, final_deadline=None, slots=(), costs=costs
    )


def limit_rungs(state: SearchState, rung_count: int) -> SearchState:
    """Drop the promotions to rungs that only an earlier budget had."""
    for trial in state.trials:
        if trial.pending_rung is not None and trial.pending_rung >= rung_count:
            rung = rung_count - 1 if trial.score is None else None
            state = _update_trial(state, trial.number, pending_rung=rung)
    return state


def _start_job(state: SearchState, event: events.JobStarted) -> SearchState:
    job, start_time = event.job, state.progress.search_start_time
    job_deadline = event.time + max(job.limits.max_seconds or 0, job.limits.min_seconds)
    state = replace(
        state,
        running_jobs=state.running_jobs | {job.number: job},
        latest_job_deadline=max(state.latest_job_deadline, job_deadline),
    )
    if job.kind != JobKind.RUNG:
        state = _update_slot(state, job.slot_key, deadline=job.slot_deadline)
    return update_progress(
        state,
        job_count=job.number + 1,
        search_start_time=event.time if start_time is None else start_time,
    )


def _complete_job(state: SearchState, event: events.JobCompleted) -> SearchState:
    job, timings = event.job, event.timings
    state = _add_declared(_record_costs(state, event), event.declared)
    if job.rung is None:
        checkpoint = job.output_key if job.span[1] < 1 else None
        state = _update_slot(state, job.slot_key, progress=job.span[1], checkpoint=checkpoint)
    trial = state.trials[job.trial_number]
    trial = replace(trial, seconds=trial.seconds + timings.total_seconds)
    if job.is_refit:
        if job.span[1] >= 1:
            refit = RefitResult(job.output_key, event.score)
            trial = replace(trial, refits=trial.refits | {job.replica_index: refit})
        return _set_trial(state, trial)
    trial = _record_score(trial, event)
    record = JobRecord(
        round(event.time, 2),
        timings.example_count,
        event.score,
        job.rung,
        job.replica_index,
        job.fold,
        event.losses,
        event.paired_standard_error,
    )
    trial = replace(
        trial,
        params=event.params,
        status=TrialStatus.COMPLETE,
        parameter_count=event.parameter_count,
        latency_ms=event.latency_ms or trial.latency_ms,
        timings=timings,
        compile_key=event.compile_key,
        compile_seconds=max(trial.compile_seconds, timings.compile_seconds),
        history=(*trial.history, record),
    )
    if job.rung is not None and len(trial.replicas[0].checkpoints) >= job.rung_fold_count:
        rung_scores = trial.rung_scores | {job.rung: event.score}
        trial = replace(trial, pending_rung=None, rung_scores=rung_scores)
    return _set_trial(state, trial)


def _record_score(trial: Trial, event: events.JobCompleted) -> Trial:
    """Make the job's checkpoint the replica's, unless the previous one scored clearly higher."""
    job = event.job
    previous = trial.replicas.get(job.replica_index, ReplicaResult(0.0, {}))
    # Longer training usually generalizes better, so it loses only by over one standard error.
    margin = max(event.standard_error, trial.standard_error)
    if job.fold in previous.checkpoints and event.score < previous.score - margin:
        return trial
    checkpoints = previous.checkpoints | {job.fold: job.output_key}
    replica = ReplicaResult(event.score, checkpoints, job.kind == JobKind.FINAL)
    replicas = trial.replicas | {job.replica_index: replica}
    fold_count, score = max((len(r.checkpoints), r.score) for r in replicas.values())
    return replace(
        trial,
        replicas=replicas,
        score=score,
        fold_count=fold_count,
        standard_error=event.standard_error,
    )


def _record_costs(state: SearchState, event: events.JobCompleted) -> SearchState:
    job, timings, progress = event.job, event.timings, state.progress
    costs, is_first_result = progress.costs, progress.costs.max_job_seconds == 0

    def update_average(estimate: float, measured: float) -> float:
        return measured if is_first_result else (estimate + measured) / 2

    is_recompilation = bool(state.compiled_keys.get(job.worker_id))
    costs = CostEstimates(
        update_average(costs.overhead_seconds, timings.overhead_seconds),
        update_average(costs.compile_seconds, timings.compile_seconds or costs.compile_seconds),
        max(costs.max_job_seconds, timings.total_seconds),
        costs.recompile_seconds + timings.compile_seconds * is_recompilation,
    )
    usage = replace(
        progress.usage,
        step_seconds=progress.usage.step_seconds + timings.step_seconds,
        job_seconds=progress.usage.job_seconds + timings.total_seconds,
    )
    state = replace(state, compiled_keys=state.compiled_keys | {job.worker_id: event.compiled_keys})
    if progress.reference_rung is None and job.rung == 0:
        # The first compilation is start-up, not a part of the time that the search divides.
        start_time = (progress.search_start_time or 0) + timings.compile_seconds
        state = update_progress(state, reference_rung=timings, search_start_time=start_time)
    return update_progress(state, costs=costs, usage=usage)


def _fail_job(state: SearchState, event: events.JobFailed) -> SearchState:
    """A trial that fails in a later job keeps its earlier score and checkpoints."""
    job, trial = event.job, state.trials[event.job.trial_number]
    state = _update_trial(state, trial.number, seconds=trial.seconds + event.seconds)
    if not event.is_rejection:  # the worker's process may have been replaced
        state = replace(state, compiled_keys=state.compiled_keys | {job.worker_id: frozenset()})
    if job.is_refit:  # its held-out twin remains usable
        return _update_slot(state, job.slot_key, progress=1.0, checkpoint=None)
    state = _update_trial(
        _add_declared(state, event.declared),
        trial.number,
        params=trial.params if event.params is None else event.params,
        status=TrialStatus.FAILED if trial.score is None else trial.status,
        failure_reason=event.reason,
        is_rejected=event.is_rejection,
        pending_rung=None,
    )
    # Removing a failed finalist's slots lets the next candidate have the remaining time.
    slots = tuple(
        slot
        for slot in state.progress.slots
        if slot.trial_number != trial.number
        or not (slot.replica_index == job.replica_index or slot.is_refit)
    )
    return update_progress(state, slots=slots)


def _add_declared(state: SearchState, declared: dict[str, Parameter]) -> SearchState:
    """The first declaration of a name stands. New names may reopen an exhausted space."""
    added = {name: declared[name] for name in sorted(declared.keys() - state.declared.keys())}
    if not added:
        return state
    return replace(state, declared=state.declared | added, is_space_exhausted=False)


def _remove_job(state: SearchState, job: Job) -> SearchState:
    jobs = {number: other for number, other in state.running_jobs.items() if number != job.number}
    return replace(state, running_jobs=jobs)


def _set_trial(state: SearchState, trial: Trial) -> SearchState:
    trials = state.trials
    return replace(state, trials=(*trials[: trial.number], trial, *trials[trial.number + 1 :]))


def _update_trial(state: SearchState, number: int, **changes: Any) -> SearchState:
    return _set_trial(state, replace(state.trials[number], **changes))


def _update_slot(state: SearchState, key: SlotKey, **changes: Any) -> SearchState:
    slots: tuple[FinalTrainingSlot, ...] = tuple(
        replace(slot, **changes) if slot.key == key else slot for slot in state.progress.slots
    )
    return update_progress(state, slots=slots)
