"""The export formats. Nothing here imports Keras."""

from dataclasses import dataclass
from typing import NamedTuple


class InputSpec(NamedTuple):
    """One input of an export. `shape` includes the batch axis, and has None for any size."""

    name: str
    shape: tuple[int | None, ...]
    dtype: str = "float32"


@dataclass(frozen=True)
class ExportFormat:
    """An export target.

    Attributes:
        default_name: The file name in the run directory.
        required_modules: What it needs from the `export` extra.
        converter_module: Runs in a worker, and has the functions of `graph.Converter`.
        output_names: The names of the scores and of the probabilities.
        has_metadata: Whether the file holds the metadata, so that it needs no JSON file.
        example_import: The runtime's module, as an import statement names it.
        example_setup: Two lines that define `model` and `metadata`, from `path` or `json_path`.
        example_call: An expression for the scores and probabilities of the dict `inputs`.
    """

    default_name: str
    required_modules: tuple[str, ...]
    converter_module: str
    output_names: tuple[str, str]
    has_metadata: bool
    example_import: str
    example_setup: str
    example_call: str


# LiteRT and TensorFlow sort a signature's outputs by name, and `scores` must stay first.
SORTED_OUTPUT_NAMES = ("scores", "scores_as_probabilities")
_READ_JSON_FILE = "metadata = json.loads(open({json_path!a}).read())"

FORMATS = {
    "onnx": ExportFormat(
        "best.onnx",
        ("tf2onnx", "onnxruntime"),
        f"{__package__}.onnx_converter",
        ("scores", "probabilities"),
        has_metadata=True,
        example_import="onnxruntime",
        example_setup="model = onnxruntime.InferenceSession({path!a})\n"
        "metadata = {{k: json.loads(v) for k, v in "
        "model.get_modelmeta().custom_metadata_map.items() if k != 'example'}}",
        example_call="model.run(None, inputs)",
    ),
    "litert": ExportFormat(
        "best.tflite",
        ("ai_edge_litert",),
        f"{__package__}.litert_converter",
        SORTED_OUTPUT_NAMES,
        has_metadata=False,
        example_import="ai_edge_litert.interpreter as litert",
        example_setup="model = litert.Interpreter({path!a}).get_signature_runner()\n"
        + _READ_JSON_FILE,
        example_call="map(model(**inputs).get, metadata['outputs'])",
    ),
    "saved_model": ExportFormat(
        "saved_model",
        (),
        f"{__package__}.saved_model_converter",
        SORTED_OUTPUT_NAMES,
        has_metadata=False,
        example_import="tensorflow as tf",
        example_setup="model = tf.saved_model.load({path!a})\n" + _READ_JSON_FILE,
        example_call="map(np.asarray, model.serve_with_probabilities(*inputs.values()))",
    ),
}
