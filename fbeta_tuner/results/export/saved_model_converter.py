"""The `Converter` for TensorFlow's SavedModel."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from fbeta_tuner.results.export.graph import Runner, ServingGraph, write_archive


def write_model(graph: ServingGraph, path: Path, metadata: Mapping[str, Any]) -> None:
    """Write the endpoints `serve` and `serve_with_probabilities`, and a default signature."""
    archive = graph.create_archive()
    compute_outputs = tf.function(graph.compute_outputs)  # so that the model is traced once
    endpoints = {
        "serving_default": lambda *inputs: graph.name_outputs(compute_outputs(*inputs)),
        "serve": lambda *inputs: compute_outputs(*inputs)[0],
        "serve_with_probabilities": lambda *inputs: compute_outputs(*inputs),
    }
    for name, function in endpoints.items():
        archive.add_endpoint(name, function, graph.signature)
    write_archive(archive, path)


def load_runner(graph: ServingGraph, path: Path) -> Runner:
    """Load the directory in TensorFlow, without Keras."""
    loaded = tf.saved_model.load(str(path))  # its functions do not keep its variables alive
    return lambda arrays: [output.numpy() for output in loaded.serve_with_probabilities(*arrays)]
