import pytest

from fbeta_tuner import RunError
from fbeta_tuner.results import descriptions
from fbeta_tuner.results.summary import Summary
from fbeta_tuner.results.verdict import (
    Severity,
    get_verdict,
    list_likely_causes,
    raise_if_unusable,
    raise_if_unverified,
)
from tests.helpers import read_summary


@pytest.mark.parametrize(
    ("section", "changes", "severity", "text"),
    [
        ("test", {}, Severity.OK, ""),
        ("test", {"fbeta": 0.05}, Severity.WARNING, "does not beat the baseline"),
        ("test", {"interval": [0.05, 1]}, Severity.WARNING, "within the 95% interval"),
        ("signal", {"status": "inconclusive", "row_count": 4}, Severity.WARNING, "(4 images)"),
        ("signal", {"status": "absent"}, Severity.ERROR, "learned nothing"),
    ],
)
def test_only_validation_can_make_result_an_error(completed_run, section, changes, severity, text):
    fields = read_summary(completed_run)
    fields[section] |= changes
    verdict = get_verdict(Summary.model_validate(fields))
    assert verdict.severity == severity and text in " ".join(verdict.explanations)


def test_short_training_is_the_first_likely_cause(completed_run):
    fields = read_summary(completed_run)
    fields["best"]["epochs"] = 0.013
    assert "trained for 0.013 epochs" in list_likely_causes(Summary.model_validate(fields))[0]


@pytest.mark.parametrize(
    ("latency_ms", "severity"), [(5, Severity.OK), (5.5, Severity.WARNING), (8, Severity.ERROR)]
)
def test_latency_is_checked_against_its_limit(completed_run, latency_ms, severity):
    fields = read_summary(completed_run) | {"latency_ms": latency_ms, "max_latency_ms": 5}
    summary = Summary.model_validate(fields)
    assert get_verdict(summary).severity == severity
    text = descriptions.format_latency(summary)
    assert "at batch size 1 (Keras" in text and text.endswith("the limit is 5 ms")


def test_unmet_floor_fails_with_what_can_be_met(completed_run):
    fields = read_summary(completed_run)
    floor = {"metric": "recall", "class_index": 3, "required": 0.99, "estimate": 0.97}
    fields["rule"]["floors"] = [floor | {"lower_bound": 0.9124, "is_met": False}]
    summary = Summary.model_validate(fields)
    assert get_verdict(summary).severity == Severity.ERROR
    raise_if_unverified(summary, completed_run)  # so that decide can lower the floor
    with pytest.raises(RunError, match=r"0\.99 cannot be met for '3'.* reaches 0\.912"):
        raise_if_unusable(summary, completed_run)


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({}, "gained +0.0300 (standard error 0.0100) over the first candidate's 0.9000"),
        ({"is_significant": False}, "gained nothing beyond noise"),
        ({"best_trial_number": 0}, "no trial beat the first candidate"),
        ({"longer_budget": "unlikely"}, "A longer budget is unlikely to help."),
    ],
)
def test_gain_is_described(completed_run, changes, text):
    fields = read_summary(completed_run)
    scores = {"first_score": 0.9, "best_score": 0.93, "standard_error": 0.01}
    significant = {"best_trial_number": 2, "is_significant": True, "longer_budget": "likely"}
    fields["search"]["gain"] |= scores | significant | changes
    assert text in descriptions.format_gain(Summary.model_validate(fields))


def test_messages_about_a_table_say_rows(table_run):
    signal = table_run.summary["signal"] | {"status": "absent"}
    summary = Summary.model_validate(table_run.summary | {"signal": signal})
    text = " ".join([*get_verdict(summary).explanations, *list_likely_causes(summary)])
    assert "rows" in text and "image" not in text and "data.size" not in text
