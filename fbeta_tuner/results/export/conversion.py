"""The worker's part of an export. This module imports TensorFlow."""

import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np

from fbeta_tuner.metrics.calibration import Calibrator
from fbeta_tuner.models.base import ModelFactory
from fbeta_tuner.results.export.contract import InputContract
from fbeta_tuner.results.export.formats import ExportFormat
from fbeta_tuner.results.export.graph import Converter, ServingGraph, pack_inputs
from fbeta_tuner.results.export.parity import ParityOutputs, ParitySample, read_original_image
from fbeta_tuner.results.saved_model import load_model


def convert_model(
    source: Path,
    code: ModelFactory | None,
    calibrator: Calibrator,
    contract: InputContract,
    export_format: ExportFormat,
    metadata: Mapping[str, Any],
    path: Path,
    sample: ParitySample,
) -> ParityOutputs:
    """Convert the .keras file `source` to `path`, and run both on `sample`."""
    model = load_model(source, code)
    expected = np.asarray(model.predict_on_batch(pack_inputs(model, sample.arrays)))
    pixels = contract.resize_format
    graph = ServingGraph(
        model, contract.specs, export_format.output_names, calibrator.build_layers, pixels
    )
    converter = cast(Converter, importlib.import_module(export_format.converter_module))
    converter.write_model(graph, path, metadata)
    run_export = converter.load_runner(graph, path)
    scores, probabilities = run_export(sample.arrays)
    file_scores = None
    if pixels and sample.paths:
        images = (read_original_image(image_path, pixels) for image_path in sample.paths)
        file_scores = np.concatenate([run_export([image[None]])[0] for image in images])
    return ParityOutputs(expected, scores, probabilities, file_scores)
