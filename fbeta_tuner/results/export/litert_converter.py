"""The `Converter` for LiteRT."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.tools import flatbuffer_utils

from fbeta_tuner.results.export.graph import Runner, ServingGraph, write_archive
from fbeta_tuner.utils.keras_internals import flatten_layers

_UNSUPPORTED_OPERATION = re.compile(r"'tf\.(\w+)' op is neither a custom op nor a flex op")


def write_model(graph: ServingGraph, path: Path, metadata: Mapping[str, Any]) -> None:
    """Write a .tflite file of built-in operations, since the runtime has no others."""
    for layer in flatten_layers(graph.model):
        # As a loop, a recurrent layer needs TensorFlow's own operations.
        if isinstance(layer, keras.layers.RNN):
            layer.unroll = True
    content = _convert_graph(graph)
    model: Any = flatbuffer_utils.read_model_from_bytearray(bytearray(content))
    subgraph, (signature,) = model.subgraphs[0], model.signatureDefs
    output_indices = {output.name.decode(): output.tensorIndex for output in signature.outputs}
    subgraph.outputs = [output_indices[name] for name in graph.output_names]
    if graph.resize_format:  # the shape until the caller resizes the input, otherwise 1x1 pixels
        subgraph.tensors[subgraph.inputs[0]].shape = [1, *graph.resize_format.shape]
    flatbuffer_utils.write_model(model, str(path))


def load_runner(graph: ServingGraph, path: Path) -> Runner:
    """Load the file in LiteRT's interpreter."""
    runner = Interpreter(str(path)).get_signature_runner()

    def run_rows(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        rows = [
            runner(**graph.name_inputs([array[row : row + 1] for array in arrays]))
            for row in range(len(arrays[0]))
        ]
        return [np.concatenate([row[name] for row in rows]) for name in graph.output_names]

    return run_rows


def _convert_graph(graph: ServingGraph) -> bytes:
    """Convert through a SavedModel: from a function, the converter omits Keras's weights."""
    archive = graph.create_archive()
    function = archive.add_endpoint("serving_default", graph.compute_named_outputs, graph.signature)
    with TemporaryDirectory() as directory:
        write_archive(archive, Path(directory))
        try:
            return tf.lite.TFLiteConverter.from_saved_model(directory).convert()
        except Exception as error:  # the converter's exception class is private
            operations = set(_UNSUPPORTED_OPERATION.findall(str(error)))
            if not operations:
                raise
    definition = function.get_concrete_function().graph.as_graph_def()
    node_lists = [definition.node, *(nested.node_def for nested in definition.library.function)]
    nodes = [
        (node.op, node.name) for nodes in node_lists for node in nodes if node.op in operations
    ]
    graph.raise_unsupported("LiteRT", nodes or [(name, "") for name in sorted(operations)])
