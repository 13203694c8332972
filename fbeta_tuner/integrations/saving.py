"""`save_run`: a user's trained model as a run directory. Importing this module loads `results`."""

import functools
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import tree

from fbeta_tuner.config.schema import ObjectiveConfig
from fbeta_tuner.integrations.labelled_data import LabelledData, Structure, convert_to_array
from fbeta_tuner.integrations.objective import ScoringObjective
from fbeta_tuner.integrations.rule_model import use_float32
from fbeta_tuner.integrations.trial_record import TrialRecord
from fbeta_tuner.metrics.formula import FBetaSpec
from fbeta_tuner.results.external_run import ExternalResult, ExternalTrial, save_external_run
from fbeta_tuner.results.run import Run
from fbeta_tuner.utils import keras_internals
from fbeta_tuner.utils.errors import InputError

DEFAULT_BATCH_SIZE = 128


@dataclass(frozen=True)
class SearchHistory:
    """The search that found the model. `ExternalResult` documents the fields."""

    trials: Sequence[ExternalTrial]
    best_trial_index: int
    engine: str
    algorithm: str
    seconds: float
    ended_by: str = "trials"


def create_trial(
    params: Mapping[str, Any],
    record: TrialRecord | None,
    score: float | None = None,
    failure_reason: str = "",
) -> ExternalTrial:
    """Describe a trial, which failed if `record` is None. `score` defaults to its best epoch's."""
    if record is None:
        return ExternalTrial(dict(params), None, failure_reason=failure_reason or "no finite score")
    return ExternalTrial(
        dict(params),
        record.best.score if score is None else float(score),
        seconds=record.seconds,
        epoch_scores=tuple(score for score in record.epoch_scores if np.isfinite(score)),
    )


def save_run(
    output: str | os.PathLike[str],
    model: keras.Model,
    record: TrialRecord,
    objective: ScoringObjective,
    search: SearchHistory,
    *,
    validation_data: LabelledData | None,
    test_data: Any,
    class_names: Sequence[str] | None,
) -> Run:
    """Save `model`, which has the weights of `record`'s epoch, with its rule, and verify the file.

    Args:
        validation_data: What the epoch was scored on, if this process still has it. The saved file
            must reproduce the epoch's predictions on it, unless its rows change between passes.

    The tuners' `save_run` documents the other arguments, the result and the exceptions.
    """
    output_format, validation = record.best.output_format, record.best.predictions
    classes = _parse_class_names(class_names, output_format.class_count)

    def run_model(data: LabelledData, saved_model: keras.Model) -> tuple[np.ndarray, np.ndarray]:
        labels, scores = data.predict_outputs(saved_model, objective.output, labels_model=model)
        encoded, rows = objective.encode_labels(labels, output_format)
        return encoded, scores[rows]

    test = None
    if test_data is not None:
        batch_size = validation_data.batch_size if validation_data else None
        test = LabelledData.parse_argument(
            test_data, batch_size=batch_size or DEFAULT_BATCH_SIZE, argument_name="test_data"
        )
    if test and validation_data and test.x is validation_data.x:
        warnings.warn(
            "test_data is the validation data, on which the trial, the epoch and the decision rule "
            "were chosen, so the run's test score is optimistic. Pass other rows.",
            stacklevel=3,
        )
    if validation_data and not _has_constant_rows(validation_data):
        validation_data = None
    sample_source = validation_data or (test if test and not test.is_single_use else None)
    result = ExternalResult(
        model=record.build_probability_model(model),
        objective=_create_objective_config(
            objective.create_evaluator(output_format).fbeta_spec, classes
        ),
        classes=classes,
        is_multilabel=output_format.is_multilabel,
        validation=validation,
        run_on_validation=functools.partial(run_model, validation_data)
        if validation_data
        else None,
        run_on_test=functools.partial(run_model, test) if test else None,
        epochs=record.best.number + 1,
        sample_input=_read_first_row(sample_source) if sample_source else None,
        custom_objects=_collect_custom_objects(model),
        **vars(search),
    )
    with use_float32():
        return save_external_run(output, result)


def _parse_class_names(class_names: Sequence[str] | None, class_count: int) -> list[str | int]:
    if class_names is None:
        return list(range(class_count))
    names: list[str | int] = [str(name) for name in class_names]
    if len(names) != class_count or len(set(names)) != class_count:
        raise InputError(f"class_names must be {class_count} distinct names, got {names}.")
    return names


def _create_objective_config(spec: FBetaSpec, classes: Sequence[str | int]) -> ObjectiveConfig:
    is_binary = spec.average == "binary"
    return ObjectiveConfig.model_validate(
        {
            "beta": spec.beta,
            "average": spec.average,
            "pos_label": str(classes[spec.pos_label]) if is_binary else None,
            "labels": None if is_binary else spec.labels and [str(classes[i]) for i in spec.labels],
        }
    )


def _has_constant_rows(data: LabelledData) -> bool:
    """Return whether each pass has the same rows in some order: no augmentation or sampling."""
    if data.y is not None:
        return True
    if data.is_single_use or data.step_count is not None:
        return False

    def hash_rows() -> int:
        if isinstance(data.x, keras.utils.PyDataset):
            data.x.on_epoch_end()
        return sum(
            hash(repr(row.tolist()) if row.dtype == object else row.tobytes())
            for inputs, _ in data.iterate_batches()
            for array in map(convert_to_array, tree.flatten(inputs))
            for row in array.reshape(len(array), -1)
        )

    return hash_rows() == hash_rows()


def _read_first_row(data: LabelledData) -> Structure:
    inputs, _ = next(data.iterate_batches())
    return tree.map_structure(lambda tensor: convert_to_array(tensor[:1]), inputs)


def _collect_custom_objects(model: keras.Model) -> dict[str, Any]:
    """Return the script's own layer classes and activations, which it may not have registered.

    Raises:
        InputError: A layer could be saved only as bytecode.
    """
    layers = keras_internals.flatten_layers(model)
    for layer in layers:
        if isinstance(layer, keras.layers.Lambda) and "__lambda__" in str(layer.get_config()):
            raise InputError(
                f"The layer {layer.name} holds a Python lambda, and a run directory stores no "
                "code. Replace it with keras.ops calls, a stock layer or a Layer subclass."
            )
    objects: list[Any] = [type(layer) for layer in layers]
    objects += [getattr(layer, "activation", None) for layer in layers]
    return {
        item.__name__: item
        for item in objects
        if hasattr(item, "__name__") and not item.__module__.startswith("keras.")
    }
