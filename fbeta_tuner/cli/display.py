"""The console output of `evaluate`, `audit` and `export`, as labelled lines."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from fbeta_tuner.api.label_audit.command import AuditResult
from fbeta_tuner.api.label_audit.issues import Reason
from fbeta_tuner.api.result_display import Line
from fbeta_tuner.results.export import Export
from fbeta_tuner.results.new_data_evaluation import EvaluationResult, EvaluationSummary
from fbeta_tuner.tasks.objective import format_objective
from fbeta_tuner.utils.errors import format_count
from fbeta_tuner.utils.files import format_relative_path

MAX_LISTED_CLASSES = 10  # of more classes, only the worst are listed
MAX_CLASS_NAME_WIDTH = 24
MAX_LISTED_ISSUES = 5
# The audit's networks count as undertrained if they make this many times the run's error.
MAX_ERROR_RATIO = 2.0


def describe_evaluation(result: EvaluationResult, output: Path) -> Iterator[Line]:
    """Yield the scores with their intervals, the per-class rows, and any comparison."""
    scores = result.scores
    text = f"{format_count(scores.row_count, 'row')} scored"
    if scores.excluded_row_count:
        text += f"; {scores.excluded_row_count:,} left out, since a run was fitted on them"
    yield Line("Data", text)
    yield Line(
        "Score",
        f"{format_objective(scores.objective)} {scores.fbeta:.4f} "
        "(95% interval {:.4f} to {:.4f})".format(*scores.interval),
        "bold",
    )
    assert scores.precision_interval and scores.recall_interval
    assert scores.precision is not None and scores.recall is not None
    yield Line(
        "",
        "precision {:.3f} ({:.3f} to {:.3f}), recall {:.3f} ({:.3f} to {:.3f})".format(
            scores.precision, *scores.precision_interval, scores.recall, *scores.recall_interval
        ),
    )
    yield Line("", f"the best rule that ignores its input scores {scores.trivial_fbeta:.4f}")
    if scores.fbeta < scores.trivial_fbeta:
        yield Line("Warning", "On this data, the model is worse than that rule.", "yellow")
    yield from _describe_classes(scores)
    if comparison := result.comparison:
        yield Line("Baseline", f"{comparison.baseline_run} scores {comparison.baseline_fbeta:.4f}")
        yield Line("Result", comparison.conclusion, "bold")
    yield from (Line("Note", note, "yellow") for note in scores.notes)
    yield Line("Output", str(output), can_wrap=False)


def describe_audit(result: AuditResult, output: Path) -> Iterator[Line]:
    """Yield the number of issues of each kind, and the most suspicious rows."""
    data, predictions, summary = result.data, result.predictions, result.summary
    network_count = predictions.fold_count * predictions.repetition_count
    yield Line(
        "Checked",
        f"{format_count(len(data.labels), data.noun)}, by {network_count} networks in "
        f"{predictions.fold_count} folds: held-out "
        f"{format_objective(summary.objective)} {result.fbeta:.4f}",
    )
    counts = Counter(issue.reason for issue in result.issues)
    yield Line(
        "Found",
        f"{counts[Reason.SUSPECT]:,} probably mislabelled, "
        f"{format_count(counts[Reason.CONFLICT], 'duplicate')} with conflicting labels, "
        f"{counts[Reason.UNCERTAIN]:,} uncertain",
        "bold",
    )
    for subset, index, path, label, suggestion, probability, _ in result.rows[:MAX_LISTED_ISSUES]:
        name = "/".join(Path(str(path)).parts[-2:]) or f"index {index} ({subset})"
        yield Line("", f"{name}: '{label}', suggested '{suggestion}' ({probability:.2f})")
    yield from (Line("Note", note, "yellow") for note in result.notes)
    if summary.val_fbeta >= 0 and 1 - result.fbeta > MAX_ERROR_RATIO * (1.01 - summary.val_fbeta):
        text = f"The run scored {summary.val_fbeta:.4f} on validation, so more --seconds may help."
        yield Line("Note", text, "yellow")
    yield Line("Output", str(output), can_wrap=False)
    if result.gallery_path:
        yield Line("Gallery", result.gallery_path.as_uri(), can_wrap=False)


def describe_export(result: Export) -> Iterator[Line]:
    """Yield the written paths, and the result of the parity check."""
    yield Line("Wrote", format_relative_path(result.path), can_wrap=False)
    metadata = format_relative_path(result.metadata_path) if result.metadata_path else "the file"
    yield Line("Metadata", f"classes, objective, input and a usage example, in {metadata}")
    agreement = "it predicts what best.keras does"
    if result.changed_count:
        agreement += f", but for {format_count(result.changed_count, 'near tie')}"
    yield Line(
        "Parity",
        f"on {format_count(result.input_count, result.input_kind)} {agreement}, with scores "
        f"within {result.difference:.1g}",
    )
    if result.synthetic_reason:
        text = f"The inputs are synthetic, since the data is unavailable: {result.synthetic_reason}"
        yield Line("Note", text, "yellow")


def _describe_classes(scores: EvaluationSummary) -> Iterator[Line]:
    rows = [row for row in scores.classes if row.support]
    if is_truncated := len(rows) > MAX_LISTED_CLASSES:
        rows = sorted(rows, key=lambda row: row.fbeta)[:MAX_LISTED_CLASSES]
    width = min(max([0, *(len(str(row.name)) for row in rows)]), MAX_CLASS_NAME_WIDTH)
    header = f"{'':{width}} {'rows':>9} precision recall {f'F{scores.objective.beta:g}':>6}"
    yield Line("Worst" if is_truncated else "Classes", header, "dim", can_wrap=False)
    for row in rows:
        text = f"{row.support:9,} {row.precision:9.3f} {row.recall:6.3f} {row.fbeta:6.3f}"
        yield Line("", f"{row.name!s:{width}.{width}} {text}", can_wrap=False)
