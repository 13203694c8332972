"""The arguments and the outputs of `audit`."""

import math
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fbeta_tuner.api.label_audit.cross_validation import (
    Candidate,
    OutOfFoldPredictions,
    predict_out_of_fold,
)
from fbeta_tuner.api.label_audit.issues import HEADER, LabelIssue, build_issue_rows, find_issues
from fbeta_tuner.config.loader import load_config
from fbeta_tuner.config.schema import DataConfig
from fbeta_tuner.data.dataset import Dataset, load_dataset
from fbeta_tuner.data.labels import DEFAULT_LABEL_SEPARATOR
from fbeta_tuner.data.source import TEST, TRAIN, ProgressTracker, hide_progress
from fbeta_tuner.execution.local_executor import LocalExecutor
from fbeta_tuner.metrics.signal import SignalStatus
from fbeta_tuner.models.registry import create_model_factory
from fbeta_tuner.results.output_files import check_output_path, record_output
from fbeta_tuner.results.report.gallery_section import show_suspects
from fbeta_tuner.results.run_directory import RunDirectory
from fbeta_tuner.results.source_data import DataArgument, load_row_hashes, load_run_dataset
from fbeta_tuner.results.summary import Summary, require_summary
from fbeta_tuner.results.tables import write_csv
from fbeta_tuner.spaces.builtin import FROM_PYTHON, is_custom_model
from fbeta_tuner.storage.metadata import RunMetadata
from fbeta_tuner.storage.sqlite import ArrayKey
from fbeta_tuner.tasks.base import Predictions
from fbeta_tuner.tasks.evaluator import create_evaluator
from fbeta_tuner.utils.errors import InputError, RunError

if TYPE_CHECKING:
    import pandas

DEFAULT_SECONDS = 60.0
# Ranking, the output file and the gallery take this much of the budget.
RESERVED_SECONDS, RESERVED_SECONDS_PER_ROW = 2.0, 1e-5


@dataclass(frozen=True)
class AuditRequest:
    """The arguments of `audit`."""

    run: str | os.PathLike[str]
    output: str | os.PathLike[str] | None = None
    data: DataArgument = None
    seconds: float = DEFAULT_SECONDS
    code: Any = None
    overwrite: bool = False


@dataclass(frozen=True)
class AuditResult:
    """What `audit` found.

    Attributes:
        rows: The cells of label_issues.csv, for each of `issues`.
        fbeta: The score of the held-out predictions, against the given labels.
        gallery_path: The page that shows the suspects, unless the data is a table.
    """

    summary: Summary
    data: Dataset
    predictions: OutOfFoldPredictions
    fbeta: float
    issues: list[LabelIssue]
    rows: list[list[object]]
    notes: list[str]
    gallery_path: Path | None


def audit(
    run: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    data: DataArgument = None,
    seconds: float = DEFAULT_SECONDS,
    code: Any = None,
    overwrite: bool = False,
) -> "pandas.DataFrame":
    """Rank the labels that are probably wrong, by cross-validating the run's best candidate.

    Every row, of every subset, is judged by networks that did not train on it. The run directory
    is not modified.

    Args:
        run: A run directory, or a `Run`.
        output: A CSV file to write the result to.
        data: What `tune` takes. By default the run's source, in its present state.
        seconds: The wall-clock budget.
        code: For a run of a custom model: its Python file, "file.py:function", or the function or
            HyperModel itself. Without it, the built-in model is trained instead.
        overwrite: Whether to replace an `output` that is not this function's unedited output.

    Returns:
        One row for each doubtful label, most suspicious first: `subset`, `index` (the row in its
        source array or table), `path`, `label`, `suggested_label`, `probability` and `reason`.

    Raises:
        InputError: An argument or the data is refused, or `output` may not be replaced.
        RunError: A training failed, or the networks learned nothing within `seconds`.
    """
    import pandas

    request = AuditRequest(run, output, data, seconds, code, overwrite)
    rows = run_audit(request, time.monotonic(), hide_progress).rows
    return pandas.DataFrame(rows, columns=list(HEADER))


def run_audit(request: AuditRequest, start_time: float, track: ProgressTracker) -> AuditResult:
    """Do the work of `audit`, whose budget began at the `time.monotonic` of `start_time`."""
    if not 0 < request.seconds < math.inf:
        raise InputError(f"--seconds: expected a positive number, got {request.seconds:g}.")
    directory = RunDirectory(request.run)
    summary = require_summary(directory)
    if request.output is not None:
        check_output_path(Path(request.output), request.overwrite, "audit")
    with directory.open_for_reading() as storage:
        metadata = storage.load_metadata()
    with LocalExecutor(device="auto") as executor:
        data = _load_data(metadata, summary, request.data)
        evaluator = create_evaluator(summary.objective, data.classes, data.is_multilabel)
        candidate, notes = _create_candidate(metadata, summary, data, request.code)
        subsets = _load_subsets(directory, summary, data)
        reserved_seconds = RESERVED_SECONDS + RESERVED_SECONDS_PER_ROW * len(subsets)
        deadline = start_time + request.seconds - reserved_seconds
        predictions = predict_out_of_fold(data, candidate, executor, deadline, track)
    held_out = Predictions(data.labels, predictions.probabilities, data.groups)
    if evaluator.task.detect_signal(held_out, 1, True).status == SignalStatus.ABSENT:
        raise RunError(
            f"The networks learned nothing from these labels in {request.seconds:g} s, so they "
            "cannot judge them. Raise --seconds."
        )
    issues = find_issues(data, evaluator, predictions.probabilities)
    separator = candidate.config.data.separator or DEFAULT_LABEL_SEPARATOR
    rows = build_issue_rows(data, subsets, issues, evaluator, separator)
    if request.output is not None:
        path = Path(request.output)
        check_output_path(path, request.overwrite, "audit")  # it may have been edited meanwhile
        path.parent.mkdir(parents=True, exist_ok=True)
        write_csv(path, HEADER, rows)
        record_output(path, "audit")
    suspects = [(issue.row, issue.suggested_indices, issue.probability) for issue in issues]
    gallery_path = show_suspects(directory, summary, data, suspects)
    fbeta = evaluator.evaluate_predictions(held_out).rule.fbeta
    return AuditResult(summary, data, predictions, fbeta, issues, rows, notes, gallery_path)


def _load_data(metadata: RunMetadata, summary: Summary, data: DataArgument) -> Dataset:
    """A run from `save_run` has no source or format, so its data is read as `tune` would."""
    if not summary.is_external:
        return load_run_dataset(metadata.data, None, data)
    if data is None:
        raise InputError("data: a run from save_run has no source. Pass it as data= or --data.")
    if isinstance(data, str | os.PathLike):
        return load_dataset(DataConfig(source=os.fspath(data)))
    return load_dataset(DataConfig(), data)


def _create_candidate(
    metadata: RunMetadata, summary: Summary, data: Dataset, code: Any
) -> tuple[Candidate, list[str]]:
    """Return the run's best candidate or, with a note, the built-in model if code is missing.

    The file that the run's config names is never imported, since a run may come from anyone.
    """
    stored, settings = metadata.config, {}
    if not summary.is_external:
        search = {key: stored["search"][key] for key in ("seed", "precision")}
        settings = {"data": stored["data"], "search": search}
    if summary.is_external or (code is None and is_custom_model(stored["model"])):
        config = load_config(settings).resolve_model(data.is_table)
        hint = "" if summary.is_external else " To train that instead, pass --code."
        note = f"The built-in {config.model} judged the labels, not the run's own model.{hint}"
        return Candidate(config, create_model_factory(config), None), [note]
    model, model_object = stored["model"], None
    if is_custom_model(model):
        if not isinstance(code, str | os.PathLike):
            model, model_object = FROM_PYTHON, code
        elif ".py:" in os.fspath(code) or model == FROM_PYTHON:
            model = os.fspath(code)
        else:
            model = f"{os.fspath(code)}:{model.rpartition(':')[2]}"
    config = load_config(settings | {"model": model, "space": stored["space"]})
    return Candidate(config, create_model_factory(config, model_object), summary.best.params), []


def _load_subsets(directory: RunDirectory, summary: Summary, data: Dataset) -> np.ndarray:
    """Return each row's subset in the run or, if it is new or was left out, in its source."""
    if summary.is_external:
        return data.subsets
    if data.fingerprint == summary.data.fingerprint:
        with directory.open_for_reading() as storage:
            subsets = storage.load_arrays(ArrayKey.SPLIT)["parts"]
    elif hashes := load_row_hashes(directory):
        subsets = hashes.match_rows(data).subsets
    else:
        return data.subsets
    # A row of the source's own validation or test set keeps that name, which its index refers to.
    is_known = (subsets >= TRAIN) & (subsets <= TEST) & (data.subsets == TRAIN)
    return np.where(is_known, subsets, data.subsets)
