"""The final stage: which candidates train, on which rows, from which weights and until when.

A finalist is one replica, with a slot for each fold. It is held out, or else a refit, which trains
on the validation rows too. Every refit has a held-out twin of the same candidate, which shows that
the candidate is good and supplies the decision rule. Pure, like the scheduler.
"""

import itertools
import math
from collections import Counter
from dataclasses import replace

from fbeta_tuner.records import CheckpointKey, FinalTrainingSlot, SearchState, Trial
from fbeta_tuner.search.config import SchedulerConfig
from fbeta_tuner.search.finalization import plan_finalization
from fbeta_tuner.search.ranking import (
    has_full_length_result,
    is_clearly_behind,
    rank_contenders,
)


def count_open_finalists(state: SearchState, config: SchedulerConfig) -> int:
    """Return how many more finalists the final stage needs."""
    return config.get_finalist_count(len(state.workers)) - len(state.progress.finalists)


def needs_continuation(state: SearchState, config: SchedulerConfig) -> bool:
    """Return whether the plan has no refit from the start, so that held-out slots continue."""
    finalist_count = config.get_finalist_count(len(state.workers))
    return config.use_refit and (
        config.continues_every_finalist or finalist_count <= config.max_held_out_finalists
    )


def create_finalist_slots(
    state: SearchState, config: SchedulerConfig, busy: set[int]
) -> tuple[FinalTrainingSlot, ...]:
    """Return the slots of the next finalist, or none if there is no usable trial.

    Args:
        state: The search state.
        config: The settings and constants.
        busy: The numbers of the trials that are running a rung, on their replica 0.
    """
    finalists = state.progress.finalists
    use_refit = config.use_refit and plan_finalization(state, config).member_count > 1
    counts = Counter(slot.trial_number for slot in finalists)
    if not (candidates := _list_candidates(state, config, use_refit)):
        return ()
    trial = min(candidates, key=lambda trial: counts[trial.number])
    taken = {slot.replica_index for slot in finalists if slot.trial_number == trial.number}
    done_folds = trial.replicas[0].checkpoints if has_full_length_result(trial, config) else {}
    is_trained = len(done_folds) == config.fold_count
    if is_trained or trial.number in busy:
        taken.add(0)
    if config.get_stated_epochs:  # those of an earlier budget remain members
        taken |= (trial.replicas.keys() | trial.refits.keys()) - {0}
    index = next(index for index in itertools.count() if index not in taken)
    held_out = [slot.trial_number for slot in finalists if not slot.is_refit]
    has_twin = trial.number in held_out and len(held_out) >= config.max_held_out_finalists
    if use_refit and (is_trained or has_twin):
        return (FinalTrainingSlot(trial.number, index, 0, is_refit=True),)
    slots = [
        FinalTrainingSlot(trial.number, index, f, progress=float(index == 0 and f in done_folds))
        for f in range(config.fold_count)
    ]
    is_last_chance = count_open_finalists(state, config) == 1 and not any(
        slot.is_refit for slot in state.progress.slots
    )
    if use_refit and (needs_continuation(state, config) or is_last_chance):
        start = config.continuation_start
        slots.append(replace(slots[0], progress=start, is_refit=True, is_continuation=True))
    return tuple(slots)


def _list_candidates(state: SearchState, config: SchedulerConfig, use_refit: bool) -> list[Trial]:
    """Return the leader, then the default and the runners-up unless they are clearly behind.

    Short rungs underrate wide and strongly regularized networks, so the default, which is sized
    for the final training, precedes the runners-up.
    """
    ranked = rank_contenders(state.trials, config)
    if not ranked:
        return []
    leader = ranked[0]
    candidates = [trial for trial in ranked if not is_clearly_behind(trial, leader, config)]
    if has_full_length_result(leader, config):
        stored = [trial for trial in candidates if trial.replicas]
        return stored[: config.max_full_length_candidates]
    candidates.sort(key=lambda trial: (trial is not leader, trial.number != 0))
    return candidates[: config.max_held_out_finalists] if use_refit else candidates


def list_waiting_slots(state: SearchState) -> list[FinalTrainingSlot]:
    """Return the slots whose next segment can start, those that have begun first."""
    running = {job.slot_key for job in state.running_jobs.values() if job.rung is None}
    unfinished = [slot for slot in state.progress.slots if slot.progress < 1]
    sources = {slot.key[:3] for slot in unfinished if not slot.is_refit}
    waiting = [
        slot
        for slot in unfinished
        if slot.key not in running and not (slot.is_continuation and slot.key[:3] in sources)
    ]
    return sorted(waiting, key=lambda slot: slot.deadline is None and not slot.is_continuation)


def get_slot_deadline(
    state: SearchState,
    config: SchedulerConfig,
    slot: FinalTrainingSlot,
    now: float,
    budget_deadline: float,
) -> float:
    """Return when `slot` must end, so that the slots after it get their share of the time."""
    progress = state.progress
    assert progress.final_deadline is not None
    if slot.deadline is not None:
        return slot.deadline
    unstarted_count = sum(not other.is_continuation for other in list_waiting_slots(state))
    if config.min_finalist_count > len(state.workers):
        unstarted_count += max(count_open_finalists(state, config), 0) * config.fold_count
    length = float(math.ceil(unstarted_count / len(state.workers)))
    if slot.is_continuation:
        length = 1 + length * (1 + 1 / config.continuation_fraction)
    elif any(other.is_continuation and other.key[:3] == slot.key[:3] for other in progress.slots):
        length *= 1 + config.continuation_fraction
    if length == 1:
        return progress.final_deadline
    return now + (min(progress.final_deadline, budget_deadline) - now) / length


def find_starting_checkpoint(
    state: SearchState,
    config: SchedulerConfig,
    trial: Trial,
    fold: int,
    slot: FinalTrainingSlot | None = None,
) -> CheckpointKey | None:
    """Return the weights that a segment of `slot`, or else a rung, starts from.

    Only a refit ever gets weights that have seen the rows of `fold`.
    """
    if slot and slot.checkpoint:
        return slot.checkpoint
    replica = trial.replicas.get(slot.replica_index if slot else 0)
    held_out = replica.checkpoints.get(fold) if replica else None
    if slot and slot.is_continuation:
        return held_out
    if config.get_stated_epochs:
        return None  # training beyond the stated length overfits
    if slot and slot.is_refit and slot.replica_index in trial.refits:
        return trial.refits[slot.replica_index].checkpoint
    # An earlier finalist's weights would give it an advantage in the rungs.
    if replica and held_out and (slot or not replica.is_final):
        return held_out
    first = state.trials[0]
    if trial is not first and (trial.compile_key is None or trial.compile_key != first.compile_key):
        return None
    initial = {weights.fold: weights.checkpoint for weights in state.progress.initial_weights}
    return (initial.get(None) if slot and slot.is_refit else None) or initial.get(fold)
