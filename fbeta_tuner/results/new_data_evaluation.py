"""The `evaluate` command: a saved run's scores on labelled data, alone or against another run."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fbeta_tuner.data.source import TEST, ProgressTracker, hide_progress
from fbeta_tuner.execution.local_executor import LocalExecutor
from fbeta_tuner.models.base import ModelFactory
from fbeta_tuner.models.custom import create_custom_object_loader
from fbeta_tuner.results.evaluation import describe_scores, load_predictions
from fbeta_tuner.results.labelled_rows import LabelledRows, SavedRun
from fbeta_tuner.results.output_files import check_output_path, record_output
from fbeta_tuner.results.source_data import DataArgument
from fbeta_tuner.results.summary import Interval, Objective, Record, ScoreSummary
from fbeta_tuner.storage.sqlite import ArrayKey
from fbeta_tuner.tasks.objective import format_objective
from fbeta_tuner.utils.errors import InputError, format_count
from fbeta_tuner.utils.files import write_text

type RunArgument = str | os.PathLike[str]


class RunComparison(Record):
    """A run against a baseline run, on the same rows and under the first run's objective.

    Attributes:
        difference: The run's F-beta minus `baseline_fbeta`.
        difference_interval: Its 95% interval, by a paired bootstrap that keeps groups whole.
        conclusion: One sentence that says which is better, or that the rows cannot tell.
    """

    fbeta: float
    row_count: int
    baseline_run: str
    baseline_fbeta: float
    difference: float
    difference_interval: Interval
    conclusion: str


class EvaluationSummary(ScoreSummary):
    """The fields of evaluation.json, apart from those of a `RunComparison`.

    Attributes:
        row_count: The number of scored rows.
        excluded_row_count: The rows that were left out because a run trained or validated on them.
        trivial_fbeta: The score of the best rule that ignores its input.
    """

    run: str
    objective: Objective
    row_count: int
    excluded_row_count: int
    trivial_fbeta: float
    notes: list[str]


@dataclass(frozen=True)
class EvaluationResult:
    """The scores of a run, and its comparison with any baseline run."""

    scores: EvaluationSummary
    comparison: RunComparison | None

    def serialize(self) -> dict[str, Any]:
        """Return the contents of evaluation.json."""
        comparison = self.comparison.model_dump(mode="json") if self.comparison else {}
        return self.scores.model_dump(mode="json") | comparison


def evaluate(
    run: RunArgument,
    data: DataArgument,
    baseline: RunArgument | None = None,
    output: str | os.PathLike[str] | None = None,
    code: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Score a run's best.keras on labelled data, without the rows that it was fitted on.

    Args:
        run: A run directory, or a `Run`.
        data: Any labelled source that `tune` takes. All its subsets are scored together.
        baseline: Another run, which is scored on the same rows under the objective of `run`.
        output: A JSON file to write the result to.
        code: The Python file that defines any custom layers.
        overwrite: Whether to replace an `output` that is not this function's unedited output.

    Returns:
        The contents of evaluation.json: `fbeta`, `interval`, `precision`, `recall`, `classes`,
        `row_count` and `excluded_row_count`; with a baseline also `difference`,
        `difference_interval` and `conclusion`.

    Raises:
        InputError: A run is not finished, the data does not fit it or has no unseen row, or
            `output` may not be replaced.
        RunError: A best.keras is damaged, or gives NaN scores.
    """
    return run_evaluation(run, data, baseline, output, code, overwrite, hide_progress).serialize()


def run_evaluation(
    run: RunArgument,
    data: DataArgument,
    baseline: RunArgument | None,
    output: str | os.PathLike[str] | None,
    code: str | os.PathLike[str] | None,
    overwrite: bool,
    track: ProgressTracker,
) -> EvaluationResult:
    """Do the work of `evaluate`. `track` shows the progress of decoding."""
    first = SavedRun.open(run)
    runs = [first] if baseline is None else [first, first.open_comparable(baseline)]
    if output is not None:
        check_output_path(Path(output), overwrite, "evaluate")
    with LocalExecutor(device="auto") as executor:
        sources = [saved.load_rows(data, first.record, track) for saved in runs]
        rows = _select_unseen_rows(sources, np.arange(len(sources[0].labels)))
        custom_objects = create_custom_object_loader(code)
        scores = [source.compute_scores(rows, executor, custom_objects) for source in sources]
    summary, labels, groups = first.summary, sources[0].labels[rows], sources[0].get_groups(rows)
    notes = [note for source in sources for note in source.notes]
    if absent := _list_absent_classes(first, labels):
        notes.append(f"No scored row has the class {absent}, so its recall is not measured.")
    if runs[-1].summary.objective != summary.objective:
        notes.append(
            f"The baseline's decision rule is for {format_objective(runs[-1].summary.objective)}. "
            "It is scored here with that rule, under this run's objective."
        )
    result = EvaluationResult(
        EvaluationSummary(
            **dict(describe_scores(summary.evaluator, summary.classes, labels, scores[0], groups)),
            run=first.name,
            objective=summary.objective,
            row_count=len(rows),
            excluded_row_count=len(sources[0].labels) - len(rows),
            trivial_fbeta=summary.evaluator.compute_baseline(labels).fbeta,
            notes=list(dict.fromkeys(notes)),
        ),
        None
        if baseline is None
        else _compare_scores(first, sources[1], rows, scores[0], scores[1]),
    )
    if output is not None:
        Path(output).parent.mkdir(parents=True, exist_ok=True)
        write_text(Path(output), json.dumps(result.serialize(), indent=2, allow_nan=False) + "\n")
        record_output(Path(output), "evaluate")
    return result


def compare_runs(
    run: RunArgument,
    baseline: RunArgument,
    data: DataArgument,
    executor: LocalExecutor,
    code: ModelFactory | None,
) -> RunComparison:
    """Compare two runs on the test rows of `run` that `baseline` was not fitted on.

    Args:
        run: A finished run. Its stored test predictions are used, so only the baseline is run.
        baseline: The other run.
        data: The data of `run` if it came from Python, or None for its recorded source.
        executor: Runs the baseline.
        code: Registers any custom layers.

    Raises:
        InputError: The baseline cannot take these rows, or was fitted on all of them.
        RunError: The baseline's best.keras is damaged.
    """
    first = SavedRun.open(run)
    source = first.open_comparable(baseline).load_rows(data, first.record, hide_progress)
    with first.directory.open_for_reading() as storage:
        test_rows = np.flatnonzero(storage.load_arrays(ArrayKey.SPLIT)["parts"] == TEST)
        test = load_predictions(storage, ArrayKey.TEST)
    is_in_range = test_rows[-1] < len(source.labels)
    if not (is_in_range and np.array_equal(source.labels[test_rows], test.labels)):
        raise InputError(f"data: it has changed since {first.name} was made.")
    rows = _select_unseen_rows([source], test_rows)
    probabilities = test.probabilities[np.isin(test_rows, rows)]
    scores = first.summary.task.apply_rule(probabilities, first.summary.rule.offsets)
    return _compare_scores(first, source, rows, scores, source.compute_scores(rows, executor, code))


def _select_unseen_rows(sources: list[LabelledRows], rows: np.ndarray) -> np.ndarray:
    """Return those of `rows` that no run trained or validated on."""
    is_seen = np.any([source.is_seen[rows] for source in sources], axis=0)
    if is_seen.all():
        names = " or ".join(source.run.name for source in sources)
        raise InputError(
            f"data: {names} trained or validated on all {len(rows):,} rows, so their score would "
            "be too high. Pass rows that are new."
        )
    return rows[~is_seen]


def _list_absent_classes(run: SavedRun, labels: np.ndarray) -> str:
    """Name up to five classes that count for the objective and have no row."""
    counts, classes = run.summary.task.count_classes(labels), run.summary.classes
    scored = run.summary.evaluator.fbeta_spec.selected_labels or range(len(classes))
    names = [f"'{classes[index]}'" for index in scored if not counts[index]]
    return ", ".join(names[:5]) + (f" or {len(names) - 5} others" if len(names) > 5 else "")


def _compare_scores(
    run: SavedRun,
    baseline: LabelledRows,
    rows: np.ndarray,
    scores: np.ndarray,
    baseline_scores: np.ndarray,
) -> RunComparison:
    evaluator, labels = run.summary.evaluator, baseline.labels[rows]
    paired = evaluator.compare_scores(labels, scores, baseline_scores, baseline.get_groups(rows))
    (low, high), names = paired.interval, (run.name, baseline.run.name)
    if low > 0 or high < 0:
        verdict = "{} is better than {}".format(*(names if low > 0 else names[::-1]))
    else:
        count = format_count(len(rows), run.summary.model.input.noun)
        verdict = "{} cannot tell which of {} and {} is better".format(count, *names)
    return RunComparison(
        fbeta=evaluator.compute_fbeta(labels, scores),
        row_count=len(rows),
        baseline_run=baseline.run.name,
        baseline_fbeta=evaluator.compute_fbeta(labels, baseline_scores),
        difference=paired.difference,
        difference_interval=paired.interval,
        conclusion=f"{verdict}: the difference is {paired.difference:+.4f} (95% interval "
        f"{low:+.4f} to {high:+.4f}).",
    )
