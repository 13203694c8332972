"""The trials of either engine as an Optuna study, for its dashboard and parameter importances."""

from collections.abc import Sequence
from pathlib import Path

import optuna
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from fbeta_tuner.records import Trial, TrialStatus
from fbeta_tuner.search.config import REDUCTION_FACTOR
from fbeta_tuner.search.engines.optuna_engine import create_distribution, encode_value
from fbeta_tuner.spaces.parameters import Space
from fbeta_tuner.utils.files import write_atomically

TRIAL_STATES = {TrialStatus.COMPLETE: TrialState.COMPLETE, TrialStatus.PRUNED: TrialState.PRUNED}
MIN_IMPORTANCE_TRIALS = 15
IMPORTANCE_QUANTILE = 0.3  # PED-ANOVA contrasts this top fraction of the trials with all of them


def write_journal(path: Path, trials: Sequence[Trial], space: Space) -> None:
    """Write `trials` to the Optuna journal file `path`, as a study named "fbeta-tuner"."""
    with write_atomically(path) as temporary:
        # The default lock is a symbolic link, which exFAT and most Windows accounts refuse.
        backend = JournalFileBackend(str(temporary), JournalFileOpenLock(str(temporary)))
        study = optuna.create_study(
            storage=JournalStorage(backend), study_name="fbeta-tuner", direction="maximize"
        )
        study.add_trials(
            _convert_trial(
                trial, space, trial.score, TRIAL_STATES.get(trial.status, TrialState.FAIL)
            )
            for trial in trials
        )


def compute_importances(trials: Sequence[Trial], space: Space) -> dict[str, float]:
    """Return each varied parameter's importance, in descending order, or {} with too few trials.

    It uses the scores at rung 0, because later scores mostly reflect the length of training.
    """
    scored = [trial for trial in trials if 0 in trial.rung_scores]
    varied_names = [
        name
        for name in space
        if all(name in trial.params for trial in scored)
        and len({repr(trial.params[name]) for trial in scored}) > 1
    ]
    scores = sorted(trial.rung_scores[0] for trial in scored)
    if len(scored) < MIN_IMPORTANCE_TRIALS or not varied_names:
        return {}
    if scores[0] == scores[int((1 - IMPORTANCE_QUANTILE) * len(scores)) - 1]:
        return {}  # with so many ties, the top fraction may be all trials
    study = optuna.create_study(direction="maximize")
    study.add_trials(
        _convert_trial(trial, space, trial.rung_scores[0], TrialState.COMPLETE) for trial in scored
    )
    evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=IMPORTANCE_QUANTILE)
    return optuna.importance.get_param_importances(study, evaluator=evaluator, params=varied_names)


def _convert_trial(
    trial: Trial, space: Space, score: float | None, state: TrialState
) -> FrozenTrial:
    domains = {name: space[name].domain for name in trial.params if name in space}
    return optuna.trial.create_trial(
        state=state,
        value=None if state == TrialState.FAIL else score,
        params={name: encode_value(domain, trial.params[name]) for name, domain in domains.items()},
        distributions={name: create_distribution(domain) for name, domain in domains.items()},
        intermediate_values={
            REDUCTION_FACTOR**rung: value for rung, value in trial.rung_scores.items()
        },
        user_attrs={"seconds": trial.seconds, "reason": trial.failure_reason},
    )
