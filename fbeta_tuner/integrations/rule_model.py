"""A user's trained model with the decision rule, or with the ordinary output, in stock layers."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import keras
from keras import layers, ops, tree

from fbeta_tuner.integrations.internals import get_compile_arguments
from fbeta_tuner.integrations.labelled_data import (
    LabelledData,
    OutputName,
    Structure,
    convert_to_array,
    select_output,
)
from fbeta_tuner.integrations.objective import OutputFormat, get_symbolic_outputs
from fbeta_tuner.metrics.decision import LOG_EPSILON
from fbeta_tuner.tasks import create_task
from fbeta_tuner.tasks.base import Tensor
from fbeta_tuner.utils import keras_internals

# Added to each positive logit, so that `> 0.5` and `> 0` both give the decision.
POSITIVE_LOGIT_MARGIN = 0.500001


def describe_inputs(model: keras.Model, data: LabelledData) -> Structure:
    """Return JSON for the inputs of a model without a graph, and None for any other model.

    Each input is a string such as "int32 None 8": its dtype, and its shape without the batch axis.
    """
    if get_symbolic_outputs(model) is not None:
        return None

    def describe_tensor(*batches: tuple[str, ...]) -> str:
        return " ".join(s[0] if len(set(s)) == 1 else "None" for s in zip(*batches, strict=True))

    inputs, descriptions = None, []
    for inputs, _ in data.iterate_batches():
        descriptions.append([_describe_batch(tensor) for tensor in tree.flatten(inputs)])
    return tree.pack_sequence_as(inputs, list(map(describe_tensor, *descriptions)))


def create_inputs(input_description: Structure) -> Structure:
    """Return the symbolic inputs that `describe_inputs` described."""

    def create_input(path: tuple[Any, ...], description: str) -> keras.KerasTensor:
        dtype, *sizes = description.split()
        shape = tuple(None if size == "None" else int(size) for size in sizes)
        name = path[0] if len(path) == 1 and isinstance(path[0], str) else None
        return keras.Input(shape, dtype=dtype, name=name)

    tensors = [create_input(*item) for item in tree.flatten_with_path(input_description)]
    return tree.pack_sequence_as(input_description, tensors)


def build_decision_model(
    model: keras.Model,
    input_description: Structure,
    output_name: OutputName,
    output_format: OutputFormat,
    offsets: Sequence[float],
) -> keras.Model:
    """Return a model that shares the layers of `model`, and applies the rule to one output.

    It has the same inputs, output shapes and compilation. Logits stay logits.
    """
    inputs, outputs = _get_graph(model, input_description)
    original = select_output(outputs, model, output_name)
    with use_float32():
        scores = _apply_rule(_convert_to_columns(original), output_format, offsets)
        if len(original.shape) == 1:
            scores = ops.squeeze(scores, axis=1)
        scores = layers.Identity(name=_transfer_output_name(model, outputs, original))(scores)
    outputs = tree.map_structure(lambda output: scores if output is original else output, outputs)
    decision_model = keras.Model(inputs, outputs, name=model.name)
    if model.compiled and type(model).compile is keras.Model.compile:
        decision_model.compile(**get_compile_arguments(model))
    return decision_model


def build_probability_model(
    model: keras.Model,
    input_description: Structure,
    output_name: OutputName,
    output_format: OutputFormat,
) -> keras.Model:
    """Return a model from the inputs of `model` to probabilities of shape (N, class_count)."""
    inputs, outputs = _get_graph(model, input_description)
    with use_float32():
        columns = _convert_to_columns(select_output(outputs, model, output_name))
        return keras.Model(inputs, _convert_to_probabilities(columns, output_format))


def _describe_batch(tensor: Any) -> tuple[str, ...]:
    array = convert_to_array(tensor[:1])
    dtype = "string" if array.dtype.kind in "OSU" else array.dtype.name
    return (dtype.replace("float64", keras.config.floatx()), *map(str, array.shape[1:]))


def _get_graph(model: keras.Model, input_description: Structure) -> tuple[Structure, Structure]:
    """Return the symbolic inputs and outputs of `model`, and reserve the names of its layers."""
    keras_internals.reserve_layer_names(
        layer.name for layer in keras_internals.flatten_layers(model)
    )
    if isinstance(model, keras.Function):
        return model.input, model.output
    if input_description is None:
        return model.inputs[0], model.outputs[0] if len(model.outputs) == 1 else model.outputs
    inputs = create_inputs(input_description)
    return inputs, model(inputs)


def _transfer_output_name(model: keras.Model, outputs: Structure, output: Tensor) -> str | None:
    """Free the output layer's name for the new last layer, if labels or losses are keyed by it."""
    is_keyed = tree.is_nested(outputs) or isinstance(getattr(model, "loss", None), Mapping)
    if not is_keyed or isinstance(outputs, Mapping) or not hasattr(model, "output_names"):
        return None
    name = model.output_names[[tensor is output for tensor in model.outputs].index(True)]
    keras_internals.get_source_operation(output).name = f"{name}_before_rule"
    return name


@contextmanager
def use_float32() -> Iterator[None]:
    """Create layers in float32, whatever mixed-precision policy the script has set."""
    policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy("float32")
    try:
        yield
    finally:
        keras.config.set_dtype_policy(policy)


def _convert_to_columns(output: Tensor) -> Tensor:
    if output.dtype != "float32":
        output = ops.cast(output, "float32")
    return ops.expand_dims(output, axis=1) if len(output.shape) == 1 else output


def _convert_to_probabilities(columns: Tensor, output_format: OutputFormat) -> Tensor:
    """The layers for `OutputFormat.convert_to_probabilities`."""
    if output_format.is_multilabel:
        return layers.Activation("sigmoid" if output_format.is_logits else "linear")(columns)
    if output_format.column_count == 1:
        scale, offset = (0.0, 0.0) if output_format.is_logits else (-1.0, 1.0)
        columns = layers.Concatenate()([layers.Rescaling(scale, offset)(columns), columns])
    if not output_format.is_logits:
        columns = ops.log(layers.Rescaling(1.0, LOG_EPSILON)(columns))
    return layers.Softmax()(columns)


def _apply_rule(columns: Tensor, output_format: OutputFormat, offsets: Sequence[float]) -> Tensor:
    is_single_column = output_format.column_count == 1
    if not output_format.is_logits:
        task = create_task(output_format.class_count, output_format.is_multilabel)
        if is_single_column:
            columns = _convert_to_probabilities(columns, output_format)
        # A nested model keeps the rule's layer names apart from the user's.
        probabilities = keras.Input(columns.shape[1:])
        rule_model = keras.Model(
            probabilities, task.build_rule_layers(probabilities, offsets), name="fbeta_rule"
        )
        scores = rule_model(columns)
        return ops.take(scores, [1], axis=1) if is_single_column else scores
    shifts = offsets[1] - offsets[0] if is_single_column else list(offsets)
    logits = layers.Rescaling(1.0, shifts, name="fbeta_rule")(columns)
    if not (is_single_column or output_format.is_multilabel):
        return logits
    return logits + POSITIVE_LOGIT_MARGIN * ops.cast(logits > 0, "float32")
