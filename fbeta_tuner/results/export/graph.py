"""The function that every format converts. This module imports TensorFlow, and runs in workers."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, Protocol

import keras
import numpy as np
import tensorflow as tf

from fbeta_tuner.data.pixels import PixelFormat
from fbeta_tuner.results.export.formats import InputSpec
from fbeta_tuner.results.export.resizing import resize_pixels
from fbeta_tuner.tasks.base import Tensor
from fbeta_tuner.utils.errors import RunError
from fbeta_tuner.utils.keras_internals import flatten_layers

# From one array for each input to the scores and the probabilities.
type Runner = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]


@dataclass(frozen=True)
class ServingGraph:
    """best.keras in inference mode, between an optional resize and the calibrator.

    Attributes:
        model: best.keras.
        inputs: In the order of `model.inputs`.
        output_names: The names of the scores and of the probabilities.
        calibrate: Maps a tensor of scores to probabilities.
        resize_format: The format to which images of any size are resized, if any.
    """

    model: keras.Model
    inputs: Sequence[InputSpec]
    output_names: tuple[str, str]
    calibrate: Callable[[Tensor], Tensor]
    resize_format: PixelFormat | None

    @property
    def signature(self) -> list[tf.TensorSpec]:
        return [tf.TensorSpec(spec.shape, spec.dtype, spec.name) for spec in self.inputs]

    def compute_outputs(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scores and the probabilities, each of shape (N, class_count)."""
        if self.resize_format:
            inputs = (resize_pixels(inputs[0], self.resize_format),)
        scores = self.model(pack_inputs(self.model, inputs), training=False)
        return scores, self.calibrate(scores)

    def compute_named_outputs(self, *inputs: Tensor) -> dict[str, Tensor]:
        """Return `compute_outputs` by `output_names`."""
        return self.name_outputs(self.compute_outputs(*inputs))

    def name_outputs(self, outputs: Sequence[Tensor]) -> dict[str, Tensor]:
        """Return the scores and the probabilities by `output_names`."""
        return dict(zip(self.output_names, outputs, strict=True))

    def create_archive(self) -> keras.export.ExportArchive:
        """Return a SavedModel archive without endpoints.

        It finds the weights through its endpoints. Tracking the whole model would also trace the
        layers that act only in training, so it tracks only the layers that hold lookup tables.
        """
        archive = keras.export.ExportArchive()
        for layer in flatten_layers(self.model):
            if isinstance(layer, keras.layers.StringLookup | keras.layers.IntegerLookup):
                archive.track(layer)
        return archive

    def name_inputs(self, arrays: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """Return one array for each input by its name."""
        return {spec.name: array for spec, array in zip(self.inputs, arrays, strict=True)}

    def raise_unsupported(self, runtime: str, nodes: Iterable[tuple[str, str]]) -> NoReturn:
        """Raise a RunError that names each operation with the innermost layer that uses it.

        Args:
            runtime: The name of the target format.
            nodes: The type and the TensorFlow name of each node that could not be converted.
        """
        layers = {layer.name: layer for layer in flatten_layers(self.model)}
        lines = dict[str, None]()
        for operation, node_name in nodes:
            # A node's name has one scope for each enclosing layer, with a number to be unique.
            scopes = node_name.split("/")[-2::-1]
            names = (name for scope in scopes for name in (re.sub(r"_\d+$", "", scope), scope))
            layer = next((layers[name] for name in names if name in layers), self.model)
            lines[f"\n  {operation}, in layer '{layer.name}' ({type(layer).__name__})"] = None
        raise RunError(
            f"{runtime} does not support these operations of the model:{''.join(lines)}\n"
            "Replace those layers, or choose another --format. saved_model supports all."
        )


class Converter(Protocol):
    """The functions of an `ExportFormat.converter_module`."""

    def write_model(self, graph: ServingGraph, path: Path, metadata: Mapping[str, Any]) -> None:
        """Convert `graph`, or raise RunError if the format lacks one of its operations."""

    def load_runner(self, graph: ServingGraph, path: Path) -> Runner:
        """Load the written model in the format's own runtime."""


def write_archive(archive: keras.export.ExportArchive, path: Path) -> None:
    """Write a SavedModel for inference, without tracing any gradient function."""
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    archive.write_out(str(path), options, verbose=False)


def pack_inputs(model: keras.Model, inputs: Sequence[Any]) -> Any:
    """Arrange one value for each of `model.inputs` as the model takes them, such as in a dict."""
    return keras.tree.pack_sequence_as(model.input, list(inputs))
