"""What a summary means, in the sentences that the console, the report and errors share."""

import math
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from fbeta_tuner.metrics.signal import SignalStatus
from fbeta_tuner.results.summary import Summary
from fbeta_tuner.tasks.objective import describe_unmet_floors
from fbeta_tuner.utils.errors import RunError, format_count

BASELINE_TOLERANCE = 1e-6  # `FBeta` is float32, so a model that equals the baseline may exceed it
MIN_SUFFICIENT_EPOCHS = 3.0
MIN_SUFFICIENT_VALIDATION_ROWS = 200
MAX_LATENCY_RATIO = 1.25  # of the limit; repeated timings of one model differ by less
_UNINFORMATIVE_INPUT_CAUSES = {
    "image": "The classes differ in detail that resizing removes. Raise data.size.",
    "row": "The features hold no information about the labels.",
}


class Severity(StrEnum):
    OK = "ok"
    WARNING = "warning"
    ERROR = "error"


@dataclass(frozen=True)
class Verdict:
    """A short label for the headline score, and sentences that qualify it."""

    severity: Severity
    label: str
    explanations: tuple[str, ...] = ()


def get_verdict(summary: Summary) -> Verdict:
    """Classify a result. Only ERROR makes a command fail, and no test label can cause it."""
    if summary.lacks_signal:
        return Verdict(Severity.ERROR, "NOT usable", (_format_absent_signal(summary),))
    if not summary.verified:
        return Verdict(Severity.ERROR, "NOT verified")
    if violations := _list_violations(summary):
        return Verdict(Severity.ERROR, "requirement NOT met", tuple(violations))
    warnings, signal, noun = _compare_with_baseline(summary), summary.signal, _get_noun(summary)
    if signal and signal.status == SignalStatus.INCONCLUSIVE:
        warnings.append(
            f"The validation set ({format_count(signal.row_count, noun)}) has too few {noun}s, "
            "groups or classes to show that the model is better than chance. "
            + _suggest_more_data(summary)
        )
    if _get_latency_ratio(summary) > 1:
        warnings.append(f"{_format_latency_excess(summary)} That is within the noise of timing.")
    return Verdict(Severity.WARNING if warnings else Severity.OK, "verified", tuple(warnings))


def raise_if_unusable(summary: Summary, run_path: Path) -> None:
    """Like `raise_if_unverified`, and also if the model misses a floor or its latency limit."""
    raise_if_unverified(summary, run_path)
    if violations := _list_violations(summary):
        raise RunError("\n".join([*violations, f"The run's files are kept in {run_path}."]))


def raise_if_unverified(summary: Summary, run_path: Path) -> None:
    """Raise RunError if the model has learned nothing, or failed its verification."""
    if summary.lacks_signal:
        causes = "".join(f"\n  - {cause}" for cause in list_likely_causes(summary))
        raise RunError(
            f"{_format_absent_signal(summary)}\nLikely causes:{causes}\n"
            f"The run's files are kept in {run_path}."
        )
    if not summary.verified:
        raise RunError(
            f"Verification failed when the model in {run_path} was saved. Run its tune command "
            "again to save and verify it anew."
        )


def list_likely_causes(summary: Summary) -> list[str]:
    """Return the likely causes of an absent signal, those with evidence in the run first."""
    causes, epochs, noun = [], summary.best.epochs, _get_noun(summary)
    is_undertrained = epochs is not None and epochs < MIN_SUFFICIENT_EPOCHS
    remedy = "Train for more epochs." if summary.is_external else "Raise search.seconds."
    if is_undertrained:
        causes.append(
            f"The budget was too small: the best trial trained for {epochs:.2g} epochs. {remedy}"
        )
    causes.append(f"The labels are random, shuffled, or not aligned with the {noun}s.")
    if summary.signal and summary.signal.row_count < MIN_SUFFICIENT_VALIDATION_ROWS:
        causes.append(
            f"The validation set is too small to show a weak signal. {_suggest_more_data(summary)}"
        )
    causes.append(_UNINFORMATIVE_INPUT_CAUSES[noun])
    causes.append("The model or its learning rate does not suit the data.")
    return causes + ([] if is_undertrained else [f"It needs more training. {remedy}"])


def format_baseline_rule(summary: Summary) -> str:
    """Return the baseline rule as a gerund phrase, such as "always predicting 'ok'"."""
    baseline = summary.baseline
    if baseline and (labels := baseline.constant_labels):
        if len(labels) == len(summary.classes):
            return "always predicting every label"
        return f"always predicting the same {format_count(len(labels), 'label')}"
    if baseline is None or baseline.constant_class is None:
        return "guessing by class frequency"
    if summary.objective.average == "binary":
        return f"flagging everything as '{baseline.constant_class}'"
    return f"always predicting '{baseline.constant_class}'"


def _get_noun(summary: Summary) -> str:
    return summary.model.input.noun


def _compare_with_baseline(summary: Summary) -> list[str]:
    test, baseline = summary.test, summary.baseline.test_fbeta if summary.baseline else None
    if test is None or baseline is None:
        return []
    if test.fbeta <= baseline + BASELINE_TOLERANCE:
        return [
            f"The model does not beat the baseline: {format_baseline_rule(summary)} scores "
            f"{baseline:.4f} on the test set, and the model {test.fbeta:.4f}. "
            "For this objective, it is no better than ignoring the input."
        ]
    if test.interval[0] <= baseline:
        return [
            f"The baseline, {baseline:.4f}, is within the 95% interval of the test "
            "score, so the model may be no better than ignoring the input."
        ]
    return []


def _list_violations(summary: Summary) -> list[str]:
    unmet_floors = describe_unmet_floors(summary.rule.floors, summary.classes)
    violations = [unmet_floors] if unmet_floors else []
    if _get_latency_ratio(summary) > MAX_LATENCY_RATIO:
        violations.append(
            f"{_format_latency_excess(summary)} Tune again into a new directory, on an idle "
            "machine or with search.ensemble: false."
        )
    return violations


def _get_latency_ratio(summary: Summary) -> float:
    return (summary.latency_ms or 0.0) / (summary.max_latency_ms or math.inf)


def _format_latency_excess(summary: Summary) -> str:
    return (
        f"best.keras takes {summary.latency_ms:.3g} ms at batch size 1 "
        f"({summary.latency_runtime}), above search.max_latency_ms ({summary.max_latency_ms:g})."
    )


def _suggest_more_data(summary: Summary) -> str:
    has_folds_option = summary.data.folds == 1 and not summary.is_external
    return "Add data, or set data.folds." if has_folds_option else "Add data."


def _format_absent_signal(summary: Summary) -> str:
    signal = summary.signal
    assert signal is not None
    return (
        f"The model has learned nothing that validation can detect: its AUC is {signal.auc:.3f} "
        f"on {format_count(signal.row_count, _get_noun(summary))}, no better than chance (0.5) for "
        f"the best of {format_count(signal.candidate_count, 'trial')}."
    )
