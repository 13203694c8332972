"""Sentences about a saved model and its search, which the console and the report share."""

from fbeta_tuner.records import BudgetOutlook
from fbeta_tuner.results.summary import Summary
from fbeta_tuner.utils.errors import format_count

_OUTLOOKS = {
    BudgetOutlook.LIKELY: "A longer budget is likely to help.",
    BudgetOutlook.UNLIKELY: "A longer budget is unlikely to help.",
    BudgetOutlook.UNKNOWN: "It is unclear whether a longer budget would help.",
}


def format_rule(summary: Summary) -> str:
    """Return the decision rule in words."""
    rule = summary.rule
    if not any(rule.offsets):
        return format_default_rule(summary)
    if rule.threshold is not None:
        return (
            f"'{rule.threshold_class}' if its uncalibrated probability exceeds {rule.threshold:.3g}"
        )
    if rule.thresholds is not None:
        low, high = f"{min(rule.thresholds):.2g}", f"{max(rule.thresholds):.2g}"
        if low == high:
            return f"a fitted threshold of {low} for every label"
        return f"a fitted threshold for each label, from {low} to {high}"
    return f"fitted offsets ({rule.kind})"


def format_default_rule(summary: Summary) -> str:
    """Return the name of the decision that needs no fitting."""
    is_per_label = summary.rule.thresholds is not None and summary.rule.threshold is None
    return "a threshold of 0.5" if is_per_label else "plain argmax"


def format_gain(summary: Summary) -> str | None:
    """Return what the search gained over its first candidate, and whether more time would help."""
    if (gain := summary.search.gain) is None:
        return None
    difference = gain.best_score - gain.first_score
    comparison = (
        f"{difference:+.4f} (standard error {gain.standard_error:.4f}) over the first "
        f"candidate's {gain.first_score:.4f} at equal training"
    )
    if gain.best_trial_number == 0:
        text = "The search gained nothing: no trial beat the first candidate."
    elif gain.is_significant:
        text = f"The search gained {comparison}."
    else:
        text = f"The search gained nothing beyond noise: {comparison}."
    return f"{text} {_OUTLOOKS[gain.longer_budget]}"


def format_refit(summary: Summary) -> str | None:
    """Return which scores are held out, if best.keras has trained on validation rows."""
    if not summary.is_refitted:
        return None
    subject = "best.keras"
    if not summary.held_out_model:
        model = summary.model
        subject = f"{model.refit_count} of the {len(model.members)} networks in best.keras"
    return (
        f"{subject} trained on the validation {summary.model.input.noun}s too. The validation "
        "scores and the rule come from networks that did not. Only the test score is of the "
        "saved model."
    )


def format_missing_folds(summary: Summary) -> str | None:
    """Return why best.keras has no network for some folds, if that is so."""
    data = summary.data
    if data.scored_folds is None or data.saved_folds is None:
        return None
    text = f"best.keras has networks for only {data.saved_folds} of the {data.folds} folds."
    if data.scored_folds < data.folds:
        text += f" The search ended when the winner had completed {data.scored_folds}."
    if data.saved_folds < data.scored_folds:
        text += (
            " More would exceed search.max_parameters or search.max_latency_ms. The validation "
            f"scores and the rule come from {data.scored_folds} folds."
        )
    return text


def format_latency(summary: Summary) -> str | None:
    """Return the latency with its batch size and runtime, if it was measured."""
    if summary.latency_ms is None:
        return None
    # Older runs padded the input to a batch of 2 on a CPU, and to a full batch on a GPU.
    conditions = (
        f"at batch size 1 ({summary.latency_runtime})"
        if summary.latency_runtime
        else f"for one padded batch ({summary.backend}, {summary.device_name})"
    )
    limit = (
        "" if summary.max_latency_ms is None else f"; the limit is {summary.max_latency_ms:g} ms"
    )
    return f"{summary.latency_ms:.3g} ms {conditions}{limit}"


def format_model_size(summary: Summary) -> str:
    """Return the numbers of networks and weights, and the size of best.keras."""
    model = summary.model
    size = f"{model.bytes / 1e6:.1f} MB" if model.bytes >= 1e6 else f"{model.bytes / 1e3:.0f} kB"
    return (
        f"{format_count(len(model.members), 'network')}, "
        f"{format_count(model.parameters, 'weight')}, {size}"
    )
