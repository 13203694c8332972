"""Which networks the saved model averages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fbeta_tuner.records import CheckpointKey, EnsembleMember, ReplicaResult, SearchGain, Trial
from fbeta_tuner.search.config import SchedulerConfig
from fbeta_tuner.search.gain import compute_gain
from fbeta_tuner.search.ranking import has_full_length_result, rank_trials
from fbeta_tuner.search.validation import ValidationSet
from fbeta_tuner.tasks.base import Predictions
from fbeta_tuner.tasks.evaluator import Evaluator
from fbeta_tuner.utils.errors import RunError

MAX_LOSS_STANDARD_ERRORS = 2.0  # of F-beta, for a member that improves the Brier score
MAX_REFIT_SHORTFALL = 1.0  # standard errors by which a refit may score below its held-out twin

type LimitCheck = Callable[[Sequence[Trial]], bool]  # takes the trial of each network


@dataclass(frozen=True)
class Selection:
    """The outcome of a search.

    Attributes:
        members: The networks to save, the winner's first: `held_out_members` and then any refits,
            or one refit alone if there is no room for more.
        predictions: The mean prediction of `held_out_members` for rows that they never trained on.
        held_out_members: The networks behind `predictions`. Without refits they are `members`.
        gain: What the search gained over its first candidate, if the two can be compared.
    """

    members: tuple[EnsembleMember, ...]
    predictions: Predictions
    held_out_members: tuple[EnsembleMember, ...]
    gain: SearchGain | None = None

    @property
    def is_refitted(self) -> bool:
        """Whether a saved network has trained on validation rows."""
        return any(member.is_refit for member in self.members)


@dataclass(frozen=True)
class _Replica:
    """A held-out replica, and the valid refits of its candidate if it is their twin."""

    trial: Trial
    result: ReplicaResult
    refits: tuple[EnsembleMember, ...]

    @property
    def members(self) -> list[EnsembleMember]:
        checkpoints = self.result.checkpoints
        return [EnsembleMember(self.trial.number, checkpoints[f]) for f in sorted(checkpoints)]


def select_model(
    trials: Sequence[Trial],
    config: SchedulerConfig,
    validation: ValidationSet,
    load_probabilities: Callable[[CheckpointKey], np.ndarray],
    is_within_limits: LimitCheck = lambda trials: True,
    max_member_count: int | None = None,
) -> Selection:
    """Select the best trial's best replica, the others that improve on it, and their refits.

    A replica contributes one network for each of its folds. Only held-out predictions decide
    which candidates are selected.

    Args:
        trials: All trials of the search.
        config: The settings and constants.
        validation: The labels and the evaluator.
        load_probabilities: Returns the validation probabilities stored under a key.
        is_within_limits: Returns whether a saved model with one network for each of these trials
            satisfies `search.max_parameters` and `search.max_latency_ms`.
        max_member_count: Lowers `config.max_member_count`.

    Raises:
        RunError: If no trial has a stored result.
    """
    ranked = [trial for trial in rank_trials(trials) if trial.replicas]
    if not ranked:
        reasons = [trial.failure_reason for trial in trials if trial.failure_reason]
        raise RunError(
            f"No trial succeeded. The last: {reasons[-1]}"
            if reasons
            else "Stopped before any trial had finished."
        )
    max_count = min(config.max_member_count, max_member_count or config.max_member_count)

    def has_room(members: Sequence[EnsembleMember]) -> bool:
        networks = [trials[member.trial_number] for member in members]
        return len(members) <= max_count and is_within_limits(networks)

    def load_predictions(replica: _Replica) -> Predictions:
        checkpoints = replica.result.checkpoints.items()
        return validation.pool_predictions({f: load_probabilities(key) for f, key in checkpoints})

    winner, *others = _list_replicas(ranked, config)
    held_out, predictions = winner.members, [load_predictions(winner)]
    while len(held_out) > 1 and not has_room(held_out):  # the winner's folds exceed a limit
        held_out.pop()
    refits = _take_while_fitting(winner.refits, held_out, has_room)
    gain = compute_gain(trials, winner.trial, config)
    if winner.refits and not refits:
        return Selection(winner.refits[:1], predictions[0], tuple(held_out), gain)
    # Without one of the winner's folds, the file could not reproduce a mean over replicas there.
    for replica in others if held_out == winner.members else ():
        if not has_room([*held_out, *replica.members, *refits, *replica.refits[:1]]):
            continue
        added = load_predictions(replica)
        if is_useful_member(validation.evaluator, predictions, added, bool(replica.refits)):
            held_out, predictions = [*held_out, *replica.members], [*predictions, added]
            refits += _take_while_fitting(replica.refits, [*held_out, *refits], has_room)
    return Selection((*held_out, *refits), _average_predictions(predictions), tuple(held_out), gain)


def is_useful_member(
    evaluator: Evaluator, selected: Sequence[Predictions], added: Predictions, has_refit: bool
) -> bool:
    """Return whether an ensemble gains by one more member.

    It does if F-beta increases. It also does if F-beta decreases by at most 2 paired standard
    errors, and either the Brier score, which is far less noisy, decreases, or the member brings a
    refit, whose gain the validation rows cannot show.

    Args:
        evaluator: Compares predictions.
        selected: The predictions of the present members.
        added: The candidate's predictions for the same rows.
        has_refit: Whether a refit would join together with the candidate.
    """
    change = evaluator.compare_predictions(
        _average_predictions(selected), _average_predictions([*selected, added])
    )
    is_within_noise = change.difference >= -MAX_LOSS_STANDARD_ERRORS * change.standard_error
    return change.difference > 0 or (is_within_noise and (has_refit or change.brier_difference < 0))


def _take_while_fitting(
    refits: Sequence[EnsembleMember],
    members: Sequence[EnsembleMember],
    has_room: Callable[[Sequence[EnsembleMember]], bool],
) -> list[EnsembleMember]:
    return [refit for i, refit in enumerate(refits) if has_room([*members, *refits[: i + 1]])]


def _list_replicas(ranked: list[Trial], config: SchedulerConfig) -> list[_Replica]:
    """Return the winning replica, then the finalists on the same folds, twins of refits first."""
    replicas = []
    for trial in ranked:
        results = sorted(trial.replicas.values(), key=lambda r: (-len(r.checkpoints), -r.score))
        refits = _list_valid_refits(trial, results[0]) if config.use_refit else ()
        replicas += [_Replica(trial, r, refits if r is results[0] else ()) for r in results]
    winner, *others = replicas
    finalists = [
        replica
        for replica in others
        if replica.result.is_final
        or replica.refits
        or has_full_length_result(replica.trial, config)
    ]
    if not (finalists or winner.result.is_final):
        finalists = others[:1]
    folds = winner.result.checkpoints.keys()
    finalists = [replica for replica in finalists if replica.result.checkpoints.keys() == folds]
    return [winner, *sorted(finalists, key=lambda replica: not replica.refits)]


def _list_valid_refits(trial: Trial, twin: ReplicaResult) -> tuple[EnsembleMember, ...]:
    """A sound refit scores at least as well on rows that it trained on as its twin does without."""
    min_score = twin.score - MAX_REFIT_SHORTFALL * trial.standard_error
    return tuple(
        EnsembleMember(trial.number, refit.checkpoint, is_refit=True)
        for refit in sorted(trial.refits.values(), key=lambda refit: -refit.fitted_score)
        if refit.fitted_score >= min_score
    )


def _average_predictions(predictions: Sequence[Predictions]) -> Predictions:
    mean = np.mean([member.probabilities for member in predictions], axis=0)
    return replace(predictions[0], probabilities=mean)
