"""Building, loading and running best.keras. It imports Keras, and mostly runs in workers."""

import hashlib
import importlib.util
import json
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers

from fbeta_tuner.data.input_format import InputFormat
from fbeta_tuner.models.base import ModelFactory
from fbeta_tuner.results.model_runner import (
    Latency,
    ModelOutput,
    ModelRequest,
    RuleReplacement,
    SavedFile,
)
from fbeta_tuner.spaces.parameters import Params
from fbeta_tuner.tasks.base import Task, Tensor
from fbeta_tuner.training import backends
from fbeta_tuner.training.inference import build_inference_model, predict
from fbeta_tuner.training.latency import get_latency_runtime, measure_latency_ms
from fbeta_tuner.training.messages import TrainingContext
from fbeta_tuner.training.preprocessing import build_input_front
from fbeta_tuner.utils.errors import InputError, RunError, format_install_hint

# Layer names in best.keras, of every format: the model before the rule, and the rule's first layer.
PROBABILITY_MODEL_NAME, RULE_INPUT_NAME = "probabilities", "floor"


def save_model(
    context: TrainingContext,
    input_format: InputFormat,
    members: Sequence[tuple[Params, bytes]],
    offsets: Sequence[float],
    path: Path,
) -> SavedFile:
    """Save one model: input scaling, the mean of the members, and the decision rule.

    Args:
        context: The search's model factory and data profile.
        input_format: The shape and scaling of the raw input.
        members: Each network's hyperparameters and serialized weights.
        offsets: The decision rule.
        path: The .keras file to write.
    """
    inputs, scaled = build_input_front(context, input_format)
    uses_features = [context.model.uses_features(params) for params, _ in members]
    features = context.model.build_backbone(context.profile)(scaled) if any(uses_features) else None
    outputs = [
        build_inference_model(context, params, weights, f"member_{index}")(
            features if uses_features[index] else scaled
        )
        for index, (params, weights) in enumerate(members)
    ]
    outer_inputs = keras.Input(
        input_format.shape, name="features" if input_format.is_table else "pixels"
    )
    network = keras.Model(inputs, _average_tensors(outputs, "mean"), name=PROBABILITY_MODEL_NAME)
    return _save_with_rule(context.task, outer_inputs, network, offsets, path)


def save_external_model(
    model: keras.Model, task: Task, offsets: Sequence[float], path: Path
) -> SavedFile:
    """Save a Functional `model` from any inputs to probabilities, followed by a decision rule."""
    network = keras.Model(model.input, model.outputs[0], name=PROBABILITY_MODEL_NAME)
    return _save_with_rule(task, _clone_inputs(model), network, offsets, path)


def load_model(path: Path, code: ModelFactory | None = None) -> keras.Model:
    """Load an intact archive in Keras's safe mode, which runs no code from the file.

    Args:
        path: The .keras file.
        code: Registers the user's custom layers.

    Raises:
        InputError: The model needs the `pretrained` extra.
        RunError: The model needs unregistered custom objects, or Keras cannot load it.
    """
    if code:
        code.register_custom_objects()
    try:
        return keras.saving.load_model(path, compile=False, safe_mode=True)
    except (TypeError, ValueError) as error:
        _raise_if_objects_missing(path)
        cause: BaseException = error
        while cause.__context__ is not None:  # each enclosing layer repeats its whole config
            cause = cause.__context__
        raise RunError(f"{path} could not be loaded: {cause!s:.300}") from error


def run_model(request: ModelRequest, code: ModelFactory | None) -> ModelOutput:
    """Load the file, and run it on the raw values of `request.inputs`."""
    backend, input_format = backends.get_backend(), request.input_format
    model = backend.build_model(lambda: load_model(request.path, code))
    probe = backend.build_model(lambda: build_probe(model, request.member_groups))
    forward = backends.compile_forward(probe)
    outputs, _ = predict(probe, request.inputs, lambda x: forward(input_format.recover_raw(x)))
    scores, probabilities, *groups = np.split(outputs, 2 + 2 * len(request.member_groups), axis=1)
    weights_sha256 = hash_weights(model)
    latency = _measure_latency(model) if request.measure_latency else None
    return ModelOutput(
        scores, probabilities, weights_sha256, latency, tuple(groups[::2]), tuple(groups[1::2])
    )


def replace_rule(
    source: Path,
    target: Path,
    task: Task,
    offsets: Sequence[float],
    probabilities: np.ndarray,
    code: ModelFactory | None,
    member_count: int | None = None,
) -> RuleReplacement:
    """Save a copy of `source` with other offsets, and reload it.

    Args:
        source: The .keras file to read. `target` is the file to write.
        task: Builds the rule's layers for `offsets`.
        probabilities: The reloaded rule layers are applied to these.
        code: Registers the user's custom layers.
        member_count: If given, the copy averages only that many networks, the first ones, and
            its latency is measured.
    """
    original = load_model(source, code)
    network = original.get_layer(PROBABILITY_MODEL_NAME)
    if member_count is not None:
        mean = _average_tensors(_list_member_outputs(network)[:member_count], "mean")
        network = keras.Model(network.input, mean, name=PROBABILITY_MODEL_NAME)
    saved = _save_with_rule(task, _clone_inputs(original), network, offsets, target)
    model = backends.get_backend().build_model(lambda: load_model(target))
    scores = _extract_rule(model).predict_on_batch(probabilities.astype("float32"))
    weights_sha256 = hash_weights(model)
    latency = None if member_count is None else _measure_latency(model)
    return RuleReplacement(
        hash_weights(original), saved, ModelOutput(scores, probabilities, weights_sha256, latency)
    )


def hash_weights(model: keras.Model) -> str:
    """Return the SHA-256 digest of the model's weights."""
    digest = hashlib.sha256()
    for weights in model.get_weights():
        digest.update(np.ascontiguousarray(weights).data)
    return digest.hexdigest()


def _save_with_rule(
    task: Task, inputs: Any, network: keras.Model, offsets: Sequence[float], path: Path
) -> SavedFile:
    model = keras.Model(inputs, task.build_rule_layers(network(inputs), offsets), name="best")
    model.save(path)
    return SavedFile(int(model.count_params()), hash_weights(model))


def _clone_inputs(model: keras.Model) -> Any:
    """Return new symbolic inputs with the structure, names, shapes and types of the model's."""
    return keras.tree.map_structure(
        lambda x: keras.Input(x.shape[1:], dtype=x.dtype, sparse=x.sparse, name=x.name), model.input
    )


def _average_tensors(tensors: Sequence[Tensor], name: str) -> Tensor:
    return layers.Average(name=name)(list(tensors)) if len(tensors) > 1 else tensors[0]


def _list_member_outputs(network: keras.Model) -> list[Tensor]:
    last_layer = network.layers[-1]
    return list(last_layer.input if isinstance(last_layer, layers.Average) else network.outputs)


def _extract_rule(model: keras.Model) -> keras.Model:
    return keras.Model(model.get_layer(RULE_INPUT_NAME).input, model.outputs[0], name="rule")


def build_probe(model: keras.Model, member_groups: Sequence[Sequence[int]] = ()) -> keras.Model:
    """Concatenate the scores and probabilities of the model, then of each group of its networks."""
    if not member_groups:
        tensors = [model.outputs[0], model.get_layer(RULE_INPUT_NAME).input]
        return keras.Model(model.input, layers.Concatenate(name="all_outputs")(tensors))
    network, rule = model.get_layer(PROBABILITY_MODEL_NAME), _extract_rule(model)
    outputs = _list_member_outputs(network)
    means = [
        _average_tensors([outputs[index] for index in group], f"group_{group_index}")
        for group_index, group in enumerate(member_groups)
    ]
    tensors = [tensor for mean in (network.outputs[0], *means) for tensor in (rule(mean), mean)]
    return keras.Model(network.input, layers.Concatenate(name="all_outputs")(tensors))


def _measure_latency(model: keras.Model) -> Latency:
    return Latency(measure_latency_ms(model), f"{get_latency_runtime()}, one CPU thread")


def _raise_if_objects_missing(path: Path) -> None:
    """Raise an error that names the package or custom objects that the file's config needs."""
    with zipfile.ZipFile(path) as archive:
        objects = list(_iterate_serialized_objects(json.loads(archive.read("config.json"))))
    packages = [str(config["module"]).partition(".")[0] for config in objects]
    if "keras_hub" in packages and importlib.util.find_spec("keras_hub") is None:
        raise InputError(f"{path} has a pretrained backbone. {format_install_hint('pretrained')}")
    names = {
        config["config"] if config["class_name"] == "function" else config["registered_name"]
        for config, package in zip(objects, packages, strict=True)
        if package not in ("keras", "keras_hub")
    }
    if missing := sorted(n for n in names if n and not keras.saving.get_registered_object(n)):
        raise RunError(
            f"{path} could not be loaded: it uses the custom objects {', '.join(missing)}. Pass "
            "the file that defines them with --code, or import it first."
        )


def _iterate_serialized_objects(config: Any) -> Iterator[dict[str, Any]]:
    if isinstance(config, dict):
        if config.keys() >= {"module", "class_name", "config", "registered_name"}:
            yield config
        config = list(config.values())
    if isinstance(config, list):
        for item in config:
            yield from _iterate_serialized_objects(item)
