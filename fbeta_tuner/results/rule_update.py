"""A run's weights under another decision rule, as a new run directory."""

import os
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from fbeta_tuner.config.schema import ObjectiveConfig
from fbeta_tuner.data.source import TEST, VALIDATION
from fbeta_tuner.execution.local_executor import LocalExecutor
from fbeta_tuner.models.custom import create_custom_object_loader
from fbeta_tuner.results import artifacts, checks, saver
from fbeta_tuner.results.evaluation import load_predictions
from fbeta_tuner.results.model_runner import SAVED_MODEL_MODULE, RuleReplacement
from fbeta_tuner.results.run_directory import RunDirectory
from fbeta_tuner.results.summary import ModelSummary, Summary, require_summary
from fbeta_tuner.results.verdict import raise_if_unverified
from fbeta_tuner.storage.sqlite import ArrayKey, SQLiteStorage
from fbeta_tuner.tasks.evaluator import create_evaluator
from fbeta_tuner.tasks.objective import serialize_objective
from fbeta_tuner.utils.errors import InputError


def save_with_rule(
    source: RunDirectory,
    target: RunDirectory,
    objective: ObjectiveConfig,
    code: str | os.PathLike[str] | None = None,
) -> Summary:
    """Fit a rule on the stored validation predictions, and write the model with it to `target`.

    No input is scored: the source must have the verified weights, and the new file's own rule
    layers are applied to the stored output of those weights. If `objective` has a floor, the new
    model has only the held-out networks, since the floor is established for those alone.

    Args:
        source: A finished run. It is not modified.
        target: A new or empty directory. Its report is not written.
        objective: What to fit the rule for.
        code: The Python file that defines any custom layers.

    Returns:
        The new summary. `verdict.raise_if_unusable` reports a floor that it does not meet.

    Raises:
        InputError: `target` is not empty, or the validation set cannot establish a floor.
        RunError: The model is damaged, altered or unusable, or verification failed.
    """
    original = require_summary(source)
    saver.check_empty_directory(target, "--output")
    for path in artifacts.list_model_files(source, original):
        artifacts.check_model_file(source, original, path)
    raise_if_unverified(original, source.path)
    with TemporaryDirectory() as scratch, source.open_for_reading() as source_storage:
        model = _refit_rule(source, source_storage, original, objective, Path(scratch), code)
        checks.raise_verification_error(model.discrepancies)
        with target.open_for_writing() as storage:
            if storage.get_format_version() is not None:
                raise InputError(f"--output: another process has written to {target.path}.")
            _copy_records(source_storage, storage, original, objective)
            target.write_config(storage.load_metadata().config)
            target.write_trials(storage.load_state().trials)
            saver.commit_model(target, storage, model)
    return model.summary


def _refit_rule(
    source: RunDirectory,
    storage: SQLiteStorage,
    original: Summary,
    objective: ObjectiveConfig,
    scratch: Path,
    code: str | os.PathLike[str] | None,
) -> saver.CheckedModel:
    """Save the model files with the new rule in `scratch`, and check them."""
    classes, trial_count = original.classes, original.candidate_count
    evaluator = create_evaluator(objective, classes, original.is_multilabel, trial_count)
    validation = load_predictions(storage, ArrayKey.VALIDATION)
    if evaluator.floors:
        evaluator.check_validation_labels(validation.labels, validation.groups, classes)
    rule = evaluator.fit_rule(validation)

    files, member_count = artifacts.list_model_files(source, original), None
    test_key, held_out_test = ArrayKey.TEST, None
    if original.is_refitted and evaluator.floors:
        path, model = list(files.items())[-1]
        files, member_count = {path: model}, len(model.members) - model.refit_count
        test_key = ArrayKey.HELD_OUT_TEST
    elif original.is_refitted:
        held_out_test = load_predictions(storage, ArrayKey.HELD_OUT_TEST).probabilities
    stored = {VALIDATION: validation}
    if original.test:
        stored[TEST] = load_predictions(storage, test_key)
    probabilities = np.concatenate([subset.probabilities for subset in stored.values()])
    new_paths = [scratch / path.name for path in (source.model, source.held_out_model)][
        : len(files)
    ]
    arguments = (evaluator.task, rule.offsets, probabilities, create_custom_object_loader(code))
    with LocalExecutor(1) as executor:
        calls = [(*paths, *arguments, member_count) for paths in zip(files, new_paths, strict=True)]
        results = list(executor.map(f"{SAVED_MODEL_MODULE}:replace_rule", calls))
        models = [
            _describe_copy(*file, new_path, result, member_count)
            for file, new_path, result in zip(files.items(), new_paths, results, strict=True)
        ]
        output = results[0].output
        changes: dict[str, Any] = {
            "searched_for": original.searched_for or original.objective,
            "val_fbeta": rule.fbeta,
            "default_val_fbeta": None,
            "model": models[0],
            "held_out_model": models[1] if len(models) > 1 else None,
            "search": original.search.model_copy(update={"kept_previous_model": False}),
        }
        if output.latency:
            changes["latency_ms"], changes["latency_runtime"] = output.latency
        scores = np.split(output.scores, [len(validation.labels)])
        subsets = {
            subset: (predictions.labels, values)
            for (subset, predictions), values in zip(stored.items(), scores, strict=False)
            if subset == TEST or original.fitted_val_fbeta is not None
        }
        reloaded = saver.ReloadedModel(
            original.model_copy(update=changes),
            new_paths,
            subsets,
            stored[TEST].groups if original.test else None,
            stored[TEST].probabilities if original.test else None,
            held_out_test,
        )
        evaluation_count = original.test.evaluations + 1 if original.test else 0
        return saver.check_model(reloaded, objective, rule, validation, evaluation_count, executor)


def _describe_copy(
    path: Path,
    model: ModelSummary,
    new_path: Path,
    result: RuleReplacement,
    member_count: int | None,
) -> ModelSummary:
    """Check the weights of the file `path` and of its copy, and describe the copy."""
    if result.source_weights_sha256 != model.weights_sha256:
        checks.raise_verification_error([f"the weights in {path} are not the verified ones"])
    checks.check_weights(result.output.weights_sha256, result.saved.weights_sha256)
    members = model.members[:member_count]
    changes = {
        "members": members,
        "refit_count": model.refit_count if member_count is None else 0,
        "parameters": result.saved.parameter_count,
        "weights_sha256": result.saved.weights_sha256,
        "seconds_per_image": model.seconds_per_image
        * (result.saved.parameter_count / model.parameters if member_count else 1),
    }
    return artifacts.update_file_fields(model.model_copy(update=changes), new_path)


def _copy_records(
    source: SQLiteStorage, target: SQLiteStorage, original: Summary, objective: ObjectiveConfig
) -> None:
    """Copy the trials, the split and the row hashes, but no checkpoints or format 1 images."""
    metadata, state = source.load_metadata(), source.load_state()
    with target.transaction():
        target.save_metadata(
            replace(
                metadata,
                config=metadata.config | {"objective": serialize_objective(objective)},
                decided_from=serialize_objective(original.objective),
                saved_members=(),
                held_out_members=(),
            )
        )
        trials = tuple(replace(trial, replicas={}, refits={}) for trial in state.trials)
        target.commit_state(replace(state, trials=trials))
        for key in (ArrayKey.SPLIT, ArrayKey.ROW_HASHES):
            target.save_arrays(key, source.load_arrays(key))
