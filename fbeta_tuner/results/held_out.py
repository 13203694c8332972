"""Which saved networks must reproduce which of the search's validation predictions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fbeta_tuner.data.splits import Split
from fbeta_tuner.records import Trial
from fbeta_tuner.results.model_runner import ModelOutput
from fbeta_tuner.search.selection import Selection

# Under cross-validation every row is a validation row, so running them all would cost as much
# as an epoch. A wrong network or input scaling changes nearly every row.
CHECKED_ROWS_PER_FOLD = 8


@dataclass(frozen=True)
class HeldOutCheck:
    """How to get the held-out networks' scores from the file that holds them.

    Attributes:
        is_in_saved_model: Whether they are the first networks of best.keras. Otherwise they need
            a file of their own.
        member_groups: For `ModelRequest`: all of them, then those of each fold if there are
            several. It is empty if the file's own output suffices.
        rows: The validation rows to run, as indices into the data set.
        prediction_indices: The same rows, as indices into `Selection.predictions`.
        group_indices: For each row, the group that held it out.
        scored_fold_count: The number of folds in `Selection.predictions`.
        saved_fold_count: How many of those have a network in the file.
    """

    is_in_saved_model: bool
    member_groups: list[list[int]]
    rows: np.ndarray
    prediction_indices: np.ndarray
    group_indices: np.ndarray
    scored_fold_count: int = 1
    saved_fold_count: int = 1

    def split_output(self, output: ModelOutput, test_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the probabilities of the first `test_count` rows, and the scores of `rows`."""
        groups = output.group_scores or (output.scores,)
        by_group = np.stack([scores[test_count:] for scores in groups])
        probabilities = (output.group_probabilities or (output.probabilities,))[0]
        return probabilities[:test_count], by_group[self.group_indices, np.arange(len(self.rows))]


def plan_held_out_check(
    selection: Selection, trials: Sequence[Trial], split: Split
) -> HeldOutCheck:
    """Choose the whole validation set, or a few rows of each fold that has a saved network."""
    members = selection.held_out_members
    is_in_saved_model = selection.members[: len(members)] == members
    all_members = [list(range(len(members)))]
    if split.fold_count == 1:
        rows = np.flatnonzero(split.folds == 0)
        has_other_members = is_in_saved_model and len(selection.members) > len(members)
        groups = all_members if has_other_members else []
        return HeldOutCheck(is_in_saved_model, groups, rows, np.arange(len(rows)), 0 * rows)

    def find_replica_folds(trial_number: int, checkpoint: str) -> dict[str, int]:
        replicas = [replica.checkpoints for replica in trials[trial_number].replicas.values()]
        checkpoints = next(keys for keys in replicas if checkpoint in keys.values())
        return {key: fold for fold, key in checkpoints.items()}

    member_folds = [find_replica_folds(m.trial_number, m.checkpoint) for m in members]
    folds = np.array([keys[m.checkpoint] for m, keys in zip(members, member_folds, strict=True)])
    # The predictions are in fold order, and include any fold that a limit left out of the file.
    pooled_rows = np.concatenate(
        [np.flatnonzero(split.folds == fold) for fold in sorted(member_folds[0].values())]
    )
    saved_folds = np.unique(folds)
    indices = np.concatenate(
        [
            np.flatnonzero(split.folds[pooled_rows] == fold)[:CHECKED_ROWS_PER_FOLD]
            for fold in saved_folds
        ]
    )
    rows = pooled_rows[indices]
    return HeldOutCheck(
        is_in_saved_model,
        all_members + [np.flatnonzero(folds == fold).tolist() for fold in saved_folds],
        rows,
        indices,
        1 + np.searchsorted(saved_folds, split.folds[rows]),
        len(member_folds[0]),
        len(saved_folds),
    )
