"""The scheduler's corrections to the engines' promotions. Pure, like the scheduler."""

from fbeta_tuner.records import SearchState, Trial
from fbeta_tuner.search.config import REDUCTION_FACTOR, SchedulerConfig
from fbeta_tuner.search.ranking import find_shared_rung, is_clearly_behind, rank_by_rungs


def find_default_promotion(state: SearchState, config: SchedulerConfig) -> int | None:
    """Return the next rung for a trusted default that the best trial has left behind, if any.

    The two can be compared only at equal training, whatever the engine thinks of the default.
    """
    if not (config.is_default_trusted and state.trials and state.trials[0].rung_scores):
        return None
    first, best = state.trials[0], rank_by_rungs(state.trials)[0]
    rung = max(first.rung_scores) + 1
    is_due = rung < len(config.rungs) and rung <= max(best.rung_scores, default=0)
    is_free = first.pending_rung is None and not first.failure_reason
    is_lost = find_shared_rung(first, best) is not None and is_clearly_behind(first, best, config)
    return rung if is_due and is_free and not is_lost else None


def is_early_promotion(trial: Trial, state: SearchState, config: SchedulerConfig) -> bool:
    """Return whether the trial's pending rung should yield to new candidates.

    An engine promotes the first trials for lack of rivals, which can take most of a short search.
    Such a promotion waits until the trial is in the best third of at least three results.
    """
    if not (config.defers_early_promotions and config.seconds and trial.rung_scores):
        return False
    if config.is_default_trusted or config.fold_count > 1 or trial.number >= REDUCTION_FACTOR:
        return False
    rung, score = max(trial.rung_scores.items())
    scores = [other.rung_scores[rung] for other in state.trials if rung in other.rung_scores]
    return sum(other > score for other in scores) >= len(scores) // REDUCTION_FACTOR
