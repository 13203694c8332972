"""From held-out predictions to the rows of label_issues.csv."""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from fbeta_tuner.data.dataset import Dataset
from fbeta_tuner.data.duplicates import find_label_conflicts
from fbeta_tuner.data.source import SUBSET_NAMES
from fbeta_tuner.tasks.base import Predictions
from fbeta_tuner.tasks.evaluator import Evaluator

HEADER = ("subset", "index", "path", "label", "suggested_label", "probability", "reason")
MIN_SUSPICION = 0.5  # a label is listed if it is more likely wrong than right


class Reason(StrEnum):
    CONFLICT = "duplicate with another label"
    SUSPECT = "probably mislabelled"
    UNCERTAIN = "uncertain"


@dataclass(frozen=True)
class LabelIssue:
    """One doubtful label.

    Attributes:
        row: The index in the data set.
        suggested_indices: The classes that the held-out networks suggest.
        probability: Their probability of that suggestion.
        duplicate_row: A row with the same input and another label, if `reason` is a conflict.
    """

    row: int
    suggested_indices: list[int]
    probability: float
    reason: Reason
    duplicate_row: int | None


def find_issues(data: Dataset, evaluator: Evaluator, probabilities: np.ndarray) -> list[LabelIssue]:
    """List each improbable label and each conflicting duplicate, most suspicious first."""
    ranking = evaluator.find_label_issues(Predictions(data.labels, probabilities, data.groups))
    duplicate_rows = _pair_conflicting_rows(data)
    is_doubted = ranking.suspicion > MIN_SUSPICION
    is_listed = is_doubted.copy()
    is_listed[list(duplicate_rows)] = True
    rows = np.argsort(-ranking.suspicion, kind="stable")
    rows = rows[is_listed[rows]]
    # For the duplicate whose label is plausible, the suggestion is to keep it.
    suggestions = ranking.suggested_labels.copy()
    suggestions[~is_doubted] = data.labels[~is_doubted]
    confidences = np.where(is_doubted, ranking.probabilities, 1 - ranking.suspicion)

    def get_reason(row: int) -> Reason:
        if row in duplicate_rows:
            return Reason.CONFLICT
        return Reason.SUSPECT if ranking.is_suspect[row] else Reason.UNCERTAIN

    pairs = zip(rows.tolist(), evaluator.task.list_class_indices(suggestions[rows]), strict=True)
    return [
        LabelIssue(row, indices, float(confidences[row]), get_reason(row), duplicate_rows.get(row))
        for row, indices in pairs
    ]


def build_issue_rows(
    data: Dataset,
    subsets: np.ndarray,
    issues: list[LabelIssue],
    evaluator: Evaluator,
    separator: str,
) -> list[list[object]]:
    """Return the cells of `HEADER` for each issue. `separator` joins the labels of one row."""

    def format_labels(indices: list[int]) -> object:
        names = [data.classes[index] for index in indices]
        return separator.join(map(str, names)) if data.is_multilabel else names[0]

    def format_reason(issue: LabelIssue) -> str:
        if (row := issue.duplicate_row) is None:
            return issue.reason.value
        name = f"{SUBSET_NAMES[subsets[row]]} index {data.source_indices[row]}"
        return f"{issue.reason.value}: {data.paths[row] if data.paths else name}"

    labels = evaluator.task.list_class_indices(data.labels[[issue.row for issue in issues]])
    return [
        [
            SUBSET_NAMES[subsets[issue.row]],
            int(data.source_indices[issue.row]),
            str(data.paths[issue.row]) if data.paths else "",
            format_labels(label_indices),
            format_labels(issue.suggested_indices),
            round(issue.probability, 6),
            format_reason(issue),
        ]
        for issue, label_indices in zip(issues, labels, strict=True)
    ]


def _pair_conflicting_rows(data: Dataset) -> dict[int, int]:
    """Map each row that has a duplicate with another label to one such duplicate."""
    pairs: dict[int, int] = {}
    for rows in find_label_conflicts(data):
        is_different = (
            (data.labels[rows] != data.labels[rows[0]]).reshape(len(rows), -1).any(axis=1)
        )
        others = np.where(is_different, rows[0], rows[is_different.argmax()])
        pairs.update(zip(rows.tolist(), others.tolist(), strict=True))
    return pairs
