"""`verify`: scoring a run's files again, and comparing the result with summary.json."""

import os
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from fbeta_tuner.data.source import TEST, VALIDATION
from fbeta_tuner.execution.local_executor import LocalExecutor
from fbeta_tuner.models.base import ModelFactory
from fbeta_tuner.models.custom import create_custom_object_loader
from fbeta_tuner.results import artifacts, checks
from fbeta_tuner.results.evaluation import ScoredSubset, load_predictions
from fbeta_tuner.results.model_runner import ModelRequest, run_saved_models
from fbeta_tuner.results.run_directory import RunDirectory
from fbeta_tuner.results.source_data import DataArgument, load_run_dataset
from fbeta_tuner.results.summary import Summary, require_summary
from fbeta_tuner.results.verdict import raise_if_unverified
from fbeta_tuner.search.inputs import share_images
from fbeta_tuner.storage.sqlite import ArrayKey
from fbeta_tuner.utils.errors import InputError
from fbeta_tuner.utils.keras_import import import_keras


@dataclass(frozen=True)
class _Rescoring:
    """The scores of each subset, and the digest of each model file's weights."""

    scored: dict[int, ScoredSubset]
    weight_digests: list[str]
    has_recorded_classes: bool = True


def verify(
    run: str | os.PathLike[str],
    data: DataArgument = None,
    code: str | os.PathLike[str] | None = None,
) -> dict[str, float]:
    """Score a run's best.keras again, and compare the result with summary.json.

    Args:
        run: A run directory, or a `Run`.
        data: The data's current location, or the arrays. By default, the recorded source. For a
            run that `save_run` wrote, its `test_data`, in the same order.
        code: The Python file that defines any custom layers.

    Returns:
        The recomputed scores, by their keys in summary.json, such as "test.fbeta".

    Raises:
        InputError: `run` is not a finished run, or the data is not the run's.
        RunError: best.keras is damaged, does not match the record, or has learned nothing.
    """
    directory = RunDirectory(run)
    with directory.open_for_reading():  # a damaged state.db is named before a missing summary
        summary = require_summary(directory)
    files = artifacts.list_model_files(directory, summary)
    for path in files:
        artifacts.check_model_file(directory, summary, path)
    if summary.test is None:
        raise InputError(f"{directory.path} was saved without test_data, so it has no test score.")
    rescore = _rescore_external_run if summary.is_external else _rescore_run
    result = rescore(directory, summary, data, create_custom_object_loader(code))
    evaluator, test = summary.evaluator, result.scored[TEST]
    precision, recall = evaluator.compute_precision_recall(test.labels, test.scores)
    pairs = {
        "test.fbeta": (test.fbeta, summary.test.fbeta),
        "test.sklearn_fbeta": (test.sklearn_fbeta, summary.test.sklearn_fbeta),
        "test.precision": (precision, summary.test.precision),
        "test.recall": (recall, summary.test.recall),
        "baseline.test_fbeta": (
            evaluator.compute_baseline(test.labels).fbeta,
            summary.baseline.test_fbeta if summary.baseline else None,
        ),
    }
    if VALIDATION in result.scored:
        key = "held_out_val_fbeta" if summary.is_refitted else "saved_val_fbeta"
        pairs[key] = (result.scored[VALIDATION].fbeta, summary.fitted_val_fbeta)
    discrepancies = checks.find_metric_discrepancies(result.scored) + [
        f"{key}: {actual:.7f}, not {recorded} as recorded"
        for key, (actual, recorded) in pairs.items()
        if recorded is not None and not abs(actual - recorded) <= checks.SCORE_TOLERANCE
    ]
    discrepancies += [
        f"the weights in {path.name} are not those that were saved"
        for (path, model), digest in zip(files.items(), result.weight_digests, strict=True)
        if digest != model.weights_sha256
    ]
    if not result.has_recorded_classes:
        discrepancies.append("the recorded classes are not those of the data")
    checks.raise_verification_error(discrepancies)
    raise_if_unverified(summary, directory.path)
    return {key: actual for key, (actual, _) in pairs.items()}


def _rescore_run(
    directory: RunDirectory, summary: Summary, data: DataArgument, code: ModelFactory | None
) -> _Rescoring:
    """Run best.keras on the test set, and the held-out networks on any validation set."""
    with directory.open_for_reading() as storage:
        record, subsets = storage.load_metadata().data, storage.load_arrays(ArrayKey.SPLIT)["parts"]
    test_rows, validation_rows = (np.flatnonzero(subsets == part) for part in (TEST, VALIDATION))
    *other_paths, held_out_path = artifacts.list_model_files(directory, summary)
    model = summary.held_out_model or summary.model
    groups = [range(len(model.members) - model.refit_count)] if model.refit_count else []
    with LocalExecutor(device="auto") as executor, TemporaryDirectory() as scratch:
        dataset = load_run_dataset(record, summary.data.fingerprint, data)
        inputs, input_format = share_images(dataset, Path(scratch)), dataset.input_format
        rows = np.concatenate([test_rows, validation_rows])
        requests = [ModelRequest(path, inputs[test_rows], input_format) for path in other_paths]
        requests.append(ModelRequest(held_out_path, inputs[rows], input_format, False, groups))
        outputs = run_saved_models(executor, requests, code)
        pairs = {TEST: (dataset.labels[test_rows], outputs[0].scores[: len(test_rows)])}
        if len(validation_rows):
            (scores,) = outputs[-1].group_scores or (outputs[-1].scores,)
            pairs[VALIDATION] = (dataset.labels[validation_rows], scores[len(test_rows) :])
        scored = checks.score_subsets(executor, summary.evaluator, pairs)
    digests = [output.weights_sha256 for output in outputs]
    return _Rescoring(scored, digests, summary.classes == list(dataset.classes))


def _rescore_external_run(
    directory: RunDirectory, summary: Summary, data: DataArgument, code: ModelFactory | None
) -> _Rescoring:
    """Run best.keras in this process, on the user's test inputs, against the stored labels."""
    if data is None or isinstance(data, str | os.PathLike):
        raise InputError(
            "data: this run was written by save_run, and has no data source. Call verify from "
            "Python, with the same test_data as data=."
        )
    with directory.open_for_reading() as storage:
        labels = load_predictions(storage, ArrayKey.TEST).labels
    import_keras()
    from fbeta_tuner.results.saved_model import hash_weights, load_model

    model = load_model(directory.model, code)
    scores = model.predict(data[0] if isinstance(data, tuple) else data, verbose=0)
    if len(scores) != len(labels):
        raise InputError(
            f"data: it has {len(scores):,} rows, and the run's test_data had {len(labels):,}."
        )
    scored = checks.score_subsets(None, summary.evaluator, {TEST: (labels, scores)})
    return _Rescoring(scored, [hash_weights(model)])
