"""The scheduling policy: state in, actions out. Pure: no clock, storage, engine or Keras.

The runner and the simulator call `plan_actions` until it returns nothing, execute each action,
and pass what happened to `apply_event`.
"""

import math
import random
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fbeta_tuner.records import (
    Job,
    JobKind,
    SearchState,
    StopReason,
    TrainingLimits,
    Trial,
    TrialStatus,
    WorkerId,
)
from fbeta_tuner.search import events
from fbeta_tuner.search.budget import Budget, create_budget
from fbeta_tuner.search.config import SchedulerConfig
from fbeta_tuner.search.finalists import (
    count_open_finalists,
    create_finalist_slots,
    find_starting_checkpoint,
    get_slot_deadline,
    list_waiting_slots,
)
from fbeta_tuner.search.finalization import estimate_compilation
from fbeta_tuner.search.promotion import find_default_promotion, is_early_promotion
from fbeta_tuner.search.ranking import rank_trials
from fbeta_tuner.search.transitions import apply_event

__all__ = ["apply_event", "plan_actions"]


def plan_actions(state: SearchState, config: SchedulerConfig, now: float) -> list[events.Action]:
    """Return what to do next, or an empty list to wait for an event.

    Args:
        state: The state after all events so far.
        config: The settings and constants.
        now: Seconds since the start of the run.
    """
    planner = _Planner(state, config, now, create_budget(state, config, now))
    action = planner.plan_abort() or planner.plan_work() or planner.plan_stop()
    return [action] if action else planner.plan_deletions()


@dataclass(frozen=True)
class _Planner:
    state: SearchState
    config: SchedulerConfig
    now: float
    budget: Budget

    @cached_property
    def ranked(self) -> list[Trial]:
        return rank_trials(self.state.trials)

    @cached_property
    def idle_workers(self) -> list[WorkerId]:
        busy = {job.worker_id for job in self.state.running_jobs.values()}
        return [w.worker_id for w in self.state.workers if w.is_ready and w.worker_id not in busy]

    @cached_property
    def trials_in_rungs(self) -> set[int]:
        jobs = self.state.running_jobs.values()
        return {job.trial_number for job in jobs if job.kind == JobKind.RUNG}

    @cached_property
    def unstarted_count(self) -> int:
        """The number of sampled trials that have no result and no running job."""
        return sum(
            trial.status == TrialStatus.RUNNING and trial.number not in self.trials_in_rungs
            for trial in self.state.trials
        )

    @property
    def stop_reason(self) -> StopReason:
        """Why no further candidate is sampled, assuming that none is."""
        if self.state.progress.stop_reason:
            return self.state.progress.stop_reason
        if self.unstarted_count:
            return StopReason.SECONDS
        if len(self.state.trials) >= (self.config.max_trials or math.inf):
            return StopReason.TRIALS
        return StopReason.SPACE if self.state.is_space_exhausted else StopReason.SECONDS

    def plan_abort(self) -> events.Action | None:
        if self.ranked:
            return None
        if not self.state.workers and self.now > self.budget.deadline:
            return events.AbortSearch("No worker joined the cluster within search.seconds.")
        failed = [trial for trial in self.state.trials if trial.status == TrialStatus.FAILED]
        is_late = self.now > self.budget.deadline + self.config.min_compile_timeout_grace
        if len(failed) >= self.config.max_initial_failures or (
            failed and is_late and not self.state.running_jobs
        ):
            return events.AbortSearch(
                f"The first {len(failed)} trials all failed. The last: {failed[-1].failure_reason}"
            )
        return None

    def plan_stop(self) -> events.Action | None:
        """Stop when no work remains, or when jobs overrun and there is a result to save."""
        config = self.config
        if self.idle_workers and not self.state.running_jobs:
            return events.StopSearch(self.stop_reason)
        grace = max(
            config.min_deadline_grace, config.deadline_grace_fraction * (config.seconds or 0)
        )
        end = self.budget.deadline
        if self.state.running_jobs:
            end = max(end, self.state.latest_job_deadline) + grace
        return events.StopSearch(self.stop_reason) if self.ranked and self.now > end else None

    def plan_deletions(self) -> list[events.Action]:
        """Bound the storage: keep the best trials, the default, and those that still train."""
        retained = {0, *(trial.number for trial in self.ranked[: self.config.max_retained_trials])}
        retained |= {slot.trial_number for slot in self.state.progress.slots}
        retained |= {job.trial_number for job in self.state.running_jobs.values()}
        return [
            events.RecordEvent(events.CheckpointsDeleted(trial.number))
            for trial in self.ranked
            if trial.replicas and trial.pending_rung is None and trial.number not in retained
        ]

    def plan_work(self) -> events.Action | None:
        if not self.idle_workers:
            return None
        progress = self.state.progress
        if progress.final_deadline is None:
            if rung := find_default_promotion(self.state, self.config):
                return events.RecordEvent(events.TrialPromoted(0, rung))
            search_end = self.budget.search_end if self._has_usable_trial() else math.inf
            return self._plan_rung(search_end) or self._plan_finalist()
        if action := self._plan_segment() or self._plan_finalist():
            return action
        if not self._has_usable_trial():
            return self._plan_rung(progress.final_deadline)
        # Workers without a slot continue the search for as long as the final stage lasts. A rung
        # of the model's full length needs no final training, so it is worth any spare time.
        has_spare_worker = len(self.state.workers) > self.config.get_slot_count(
            len(self.state.workers)
        ) and any(slot.progress < 1 for slot in progress.slots)
        if count_open_finalists(self.state, self.config) <= 0 and (
            has_spare_worker or self.config.get_stated_epochs
        ):
            return self._plan_rung(progress.final_deadline)
        return None

    def _has_usable_trial(self) -> bool:
        return any(not trial.failure_reason for trial in self.ranked)

    def _plan_rung(self, end: float) -> events.Action | None:
        """Run a pending rung, or sample a candidate, if half of the job fits before `end`."""
        if self.ranked:
            end = min(end, self.budget.deadline)
        pending = [
            trial
            for trial in self.state.trials
            if trial.pending_rung is not None
            and trial.number not in self.trials_in_rungs
            and self._can_fit_rung(trial.pending_rung, self._get_compile_seconds(trial), end)
        ]
        # On a GPU, a new architecture waits while a worker compiles it in the background.
        compiling = [
            trial
            for trial in pending
            if self.config.can_precompile
            and trial.compile_key is not None
            and self._get_compile_seconds(trial)
            and self._get_idle_keys()
        ]
        runnable = [t for t in pending if t not in compiling and not self._awaits_cost_bound(t)]
        if due := [t for t in runnable if not is_early_promotion(t, self.state, self.config)]:
            return self._create_rung_job(due[0], compiling)
        if action := self._plan_sampling(end, bool(compiling)):
            return action
        if runnable:
            return self._create_rung_job(runnable[0], compiling)
        return self._create_rung_job(compiling[0], compiling[1:]) if compiling else None

    def _awaits_cost_bound(self, trial: Trial) -> bool:
        """Without `seconds`, only the first result bounds the cost of another architecture."""
        state = self.state
        return (
            self.config.seconds is None
            and state.progress.reference_rung is None
            and bool(state.running_jobs)
            and (trial.compile_key is None or trial.compile_key != state.trials[0].compile_key)
        )

    def _plan_sampling(self, end: float, is_compiling: bool) -> events.Action | None:
        state, config = self.state, self.config
        if state.is_space_exhausted or len(state.trials) >= (config.max_trials or math.inf):
            return None
        compile_seconds, keys = state.progress.costs.compile_seconds, self._get_idle_keys()
        if state.running_jobs and not self._can_fit_rung(0, compile_seconds, self.budget.deadline):
            return None  # a second job would only delay the result of a budget that is too small
        if self.unstarted_count > config.can_precompile:
            return None  # the latest candidate needs a compilation that is not done or does not fit
        if not self._can_fit_rung(0, 0 if keys else compile_seconds, end):
            return None
        can_compile = self._can_fit_rung(0, 2 * compile_seconds, end)
        if config.can_precompile:
            can_compile &= not is_compiling
        elif config.seconds is not None:
            search_seconds = (end - (state.progress.search_start_time or 0)) * len(state.workers)
            total = state.progress.costs.recompile_seconds + compile_seconds
            can_compile &= total <= config.max_compile_fraction * search_seconds
        return events.SampleCandidate(end - self.now, frozenset() if can_compile else keys)

    def _can_fit_rung(self, rung: int, compile_seconds: float, end: float) -> bool:
        seconds = self.budget.estimate_rung_seconds(rung)
        overhead = compile_seconds + self.state.progress.costs.overhead_seconds
        return self.now + overhead + seconds / 2 < end

    def _create_rung_job(self, trial: Trial, precompile: list[Trial]) -> events.Action:
        rung = trial.pending_rung
        assert rung is not None
        fold_count = self.config.rungs[rung].fold_count
        checkpoints = trial.replicas[0].checkpoints if 0 in trial.replicas else {}
        fold = next((f for f in range(fold_count) if f not in checkpoints), fold_count - 1)
        return self._create_job(
            trial,
            self.budget.get_rung_limits(rung, trial.params),
            f"rung {rung}/{fold}",
            rung=rung,
            fold=fold,
            checkpoint=find_starting_checkpoint(self.state, self.config, trial, fold),
            rung_fold_count=fold_count,
            precompile=tuple(other.params for other in precompile),
        )

    def _plan_finalist(self) -> events.Action | None:
        state, config, progress = self.state, self.config, self.state.progress
        open_count = count_open_finalists(state, config)
        # Running rungs may change the choice. Only if time is short do some finalists start early.
        must_wait = open_count == 1 or self.stop_reason != StopReason.SECONDS
        if self.trials_in_rungs and must_wait and open_count > 0:
            return None
        if open_count <= 0 and not config.get_stated_epochs:
            return None
        if not (slots := create_finalist_slots(state, config, self.trials_in_rungs)):
            return None
        if open_count <= 0 and not self.budget.can_add_member(state.trials[slots[0].trial_number]):
            return None
        deadline = progress.final_deadline
        if deadline is None:
            deadline = self.budget.get_final_deadline(self.stop_reason)
        return events.RecordEvent(events.FinalistAssigned(slots, self.stop_reason, deadline))

    def _plan_segment(self) -> events.Action | None:
        state, config = self.state, self.config
        if not (waiting := list_waiting_slots(state)):
            return None
        slot = waiting[0]
        trial = state.trials[slot.trial_number]
        deadline = get_slot_deadline(state, config, slot, self.now, self.budget.deadline)
        # A model without a compile key stays cached too, from one of its segments to the next.
        is_cached = trial.compile_key is None and (slot.checkpoint or slot.is_continuation)
        compile_seconds = 0.0 if is_cached else self._get_compile_seconds(trial)
        if (segment := self.budget.plan_segment(slot, deadline, compile_seconds)) is None:
            return events.RecordEvent(events.SlotClosed(slot))
        stage = "refit" if slot.is_refit else "final"
        return self._create_job(
            trial,
            segment.limits,
            f"{stage} {slot.replica_index}/{slot.fold}/{slot.progress:.6f}",
            replica_index=slot.replica_index,
            fold=slot.fold,
            span=(slot.progress, segment.end_progress),
            checkpoint=find_starting_checkpoint(state, config, trial, slot.fold, slot),
            slot_deadline=deadline,
            is_refit=slot.is_refit,
        )

    def _create_job(
        self, trial: Trial, limits: TrainingLimits, stage: str, **fields: Any
    ) -> events.Action:
        """Assign the job to an idle worker, preferring one that has compiled the candidate."""
        compiled = [w for w in self.idle_workers if trial.compile_key in self._get_keys(w)]
        job = Job(
            self.state.progress.job_count,
            (compiled or self.idle_workers)[0],
            trial.number,
            random.Random(f"{self.config.seed}/{trial.number}/{stage}").getrandbits(31),
            limits,
            self.config.timeout or self.budget.get_job_timeout(limits, not compiled),
            **fields,
        )
        return events.SubmitJob(job)

    def _get_compile_seconds(self, trial: Trial) -> float:
        """Return the compilation time of `trial` on the best idle worker."""
        is_compiled = trial.compile_key in self._get_idle_keys()
        return 0.0 if is_compiled else estimate_compilation(self.state, trial)

    def _get_idle_keys(self) -> frozenset[str]:
        return frozenset().union(*map(self._get_keys, self.idle_workers))

    def _get_keys(self, worker_id: WorkerId) -> frozenset[str]:
        return self.state.compiled_keys.get(worker_id, frozenset())
