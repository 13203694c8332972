"""The console's description of a finished run, as labelled lines."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fbeta_tuner.records import Trial
from fbeta_tuner.results import descriptions, verdict
from fbeta_tuner.results.evaluation import upgrade_summary
from fbeta_tuner.results.gallery import find_gallery_page
from fbeta_tuner.results.run_directory import RunDirectory
from fbeta_tuner.results.summary import HeldOutScores, Summary, require_summary
from fbeta_tuner.results.tables import format_value
from fbeta_tuner.results.verdict import Severity
from fbeta_tuner.tasks.objective import format_floor, format_objective
from fbeta_tuner.utils.errors import format_count
from fbeta_tuner.utils.files import format_relative_path

MAX_WORST_CLASSES = 3
PERFECT_FBETA = 0.9995  # is printed as 1.000
SEVERITY_STYLES = {
    Severity.OK: "bold green",
    Severity.WARNING: "bold yellow",
    Severity.ERROR: "bold red",
}


class Line(NamedTuple):
    """One entry of the console's two-column layout. Paths and code set `can_wrap` to false."""

    label: str
    text: str
    style: str | None = None
    can_wrap: bool = True


def describe_result(directory: RunDirectory) -> Iterator[Line]:
    """Yield the lines that describe the run in `directory`."""
    with directory.open_for_reading() as storage:
        summary = upgrade_summary(require_summary(directory), storage)
        trials = storage.load_state().trials
    if summary.search.kept_previous_model:
        text = "No new model is better on validation, so best.keras is unchanged."
        yield Line("Note", text, "yellow")
    yield Line("Winner", _format_winner(summary, trials))
    yield from _describe_validation(summary)
    if summary.test:
        yield from _describe_test(summary, summary.test)
    for index, floor in enumerate(summary.rule.floors):
        style = None if floor.is_met else SEVERITY_STYLES[Severity.ERROR]
        yield Line("" if index else "Floor", format_floor(floor, summary.classes), style)
    if summary.warm_start:
        yield Line("Previous", summary.warm_start.conclusion)
    yield Line("Model", descriptions.format_model_size(summary))
    if latency := descriptions.format_latency(summary):
        yield Line("Latency", latency)
    yield Line("Report", format_relative_path(directory.report), can_wrap=False)
    if page := find_gallery_page(summary):
        yield Line("Gallery", page.as_uri(), can_wrap=False)
    if summary.verified:
        path = format_relative_path(directory.model)
        yield Line("Load", f"model = keras.saving.load_model({path!r})", can_wrap=False)
        yield Line("Input", summary.model.input.format_contract())


def _format_winner(summary: Summary, trials: Sequence[Trial]) -> str:
    """Name the winner by its differences from the default candidate, which is trial 0."""
    default_params = trials[0].params
    changes = ", ".join(
        f"{name}={format_value(value)}"
        for name, value in summary.best.params.items()
        if name not in default_params or default_params[name] != value
    )
    return (
        f"trial {summary.best.trial} (of {format_count(summary.search.trials, 'trial')}): "
        f"the default candidate{f' with {changes}' if changes else ''}"
    )


def _describe_validation(summary: Summary) -> Iterator[Line]:
    if gain := descriptions.format_gain(summary):
        yield Line("Gain", gain)
    data = summary.data
    folds = (
        f" over {format_count(data.scored_folds or data.folds, 'fold')}" if data.folds > 1 else ""
    )
    yield Line("Val", f"{summary.rule.val_fbeta:.4f}, held out{folds}")
    if missing_folds := descriptions.format_missing_folds(summary):
        yield Line("Folds", missing_folds, "yellow")
    if refit := descriptions.format_refit(summary):
        yield Line("Refit", refit)


def _describe_test(summary: Summary, test: HeldOutScores) -> Iterator[Line]:
    baseline, result = summary.baseline, verdict.get_verdict(summary)
    assert baseline and test.precision_interval and test.recall_interval
    assert test.precision is not None and test.recall is not None
    yield Line(
        "Test",
        f"{format_objective(summary.objective)} {test.fbeta:.5f} by FBeta, "
        f"{test.sklearn_fbeta:.5f} by scikit-learn: {result.label}",
        SEVERITY_STYLES[result.severity],
    )
    yield Line(
        "",
        "95% interval {:.4f} to {:.4f}, on ".format(*test.interval)
        + format_count(test.row_count, summary.model.input.noun),
    )
    yield Line(
        "",
        "precision {:.3f} ({:.3f} to {:.3f}), recall {:.3f} ({:.3f} to {:.3f})".format(
            test.precision, *test.precision_interval, test.recall, *test.recall_interval
        ),
    )
    yield Line(
        "Baseline",
        f"test {baseline.test_fbeta:.4f}, val {baseline.val_fbeta:.4f}, by "
        f"{verdict.format_baseline_rule(summary)}",
    )
    if result.severity == Severity.WARNING:
        yield from (Line("Warning", text, "yellow") for text in result.explanations)
    yield from _describe_worst_classes(summary, test)
    rule = descriptions.format_rule(summary)
    if any(summary.rule.offsets):
        rule += f"; {descriptions.format_default_rule(summary)} scores {test.argmax_fbeta:.4f}"
    yield Line("Rule", rule)


def _describe_worst_classes(summary: Summary, test: HeldOutScores) -> Iterator[Line]:
    """With one scored class, the precision and recall of the Test entry are already its own."""
    labels = summary.objective.labels
    scored = [row for row in test.classes if not labels or str(row.name) in labels]
    if summary.objective.average == "binary" or len(scored) == 1:
        return
    imperfect = [row for row in scored if row.support and row.fbeta < PERFECT_FBETA]
    for index, row in enumerate(sorted(imperfect, key=lambda r: r.fbeta)[:MAX_WORST_CLASSES]):
        yield Line(
            "" if index else "Worst",
            f"'{row.name}': precision {row.precision:.3f}, recall {row.recall:.3f}, "
            f"F{summary.objective.beta:g} {row.fbeta:.3f} "
            f"({format_count(row.support, summary.model.input.noun)})",
        )
