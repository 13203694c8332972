"""The `Converter` for ONNX."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import tensorflow as tf
import tf2onnx
from tf2onnx import handler, utils

from fbeta_tuner.results.export.graph import Runner, ServingGraph

_AXIS_NAMES = ("batch", "height", "width")


def write_model(graph: ServingGraph, path: Path, metadata: Mapping[str, Any]) -> None:
    """Write an .onnx file whose metadata values are JSON, apart from plain text."""
    function = tf.function(graph.compute_named_outputs)
    model, _ = tf2onnx.convert.from_function(function, graph.signature)
    # tf2onnx logs an operation that it cannot convert, and leaves it in the graph.
    unsupported = [
        (node.op_type, node.name)
        for node in _iterate_nodes(model.graph)
        if not onnx.defs.has(node.op_type, node.domain)
    ]
    if unsupported:
        graph.raise_unsupported("ONNX", unsupported)
    model.graph.output.sort(key=lambda output: graph.output_names.index(output.name))
    for value in (*model.graph.input, *model.graph.output):
        axis_names = _AXIS_NAMES if graph.resize_format else _AXIS_NAMES[:1]
        for axis, name in zip(value.type.tensor_type.shape.dim, axis_names, strict=False):
            if not axis.HasField("dim_value"):
                axis.dim_param = name
    onnx.helper.set_model_props(
        model, {key: v if isinstance(v, str) else json.dumps(v) for key, v in metadata.items()}
    )
    onnx.save(model, path)


def load_runner(graph: ServingGraph, path: Path) -> Runner:
    """Load the file in ONNX Runtime."""
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda arrays: session.run(None, graph.name_inputs(arrays))


def _iterate_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _iterate_nodes(attribute.g)


@handler.tf_op("Erfc")
class _Erfc:
    """Converts Erfc, which TensorFlow's GELU uses and tf2onnx lacks, to 1 - Erf."""

    @classmethod
    def version_9(cls, graph: Any, node: Any, **_: Any) -> None:
        one = graph.make_const(utils.make_name("one"), np.ones((), "float32"))
        erf = graph.make_node("Erf", node.input)
        node.type = "Sub"
        graph.replace_inputs(node, [one.output[0], erf.output[0]])
