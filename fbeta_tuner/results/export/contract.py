"""What an export takes and returns, as metadata and as a usage example that needs only the file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fbeta_tuner.data.image_files import get_draft_size
from fbeta_tuner.data.pixels import PixelFormat
from fbeta_tuner.data.tables.format import TableFormat
from fbeta_tuner.results.export.formats import ExportFormat, InputSpec
from fbeta_tuner.results.summary import Summary
from fbeta_tuner.results.tensor_format import TensorFormat
from fbeta_tuner.tasks.objective import serialize_objective

_READ_8_BIT_FILE = """\
from PIL import Image, ImageOps
image = Image.open(sys.argv[1])
image.draft(None, {draft_size})  # decodes a large JPEG file faster, as training did
pixels = np.float32(ImageOps.exif_transpose(image).convert({mode!r}))
inputs = {{'pixels': np.atleast_3d(pixels)[None]}}  # any height and width"""
_READ_DEEP_FILE = """\
from PIL import Image, ImageOps
pixels = np.atleast_3d(np.float32(ImageOps.exif_transpose(Image.open(sys.argv[1]))))
pixels = np.broadcast_to(pixels, (1, *pixels.shape[:2], {channels})).copy()
inputs = {{'pixels': pixels}}  # any height and width"""
_READ_ARRAY = """\
pixels = np.load(sys.argv[1])  # an .npy file of images
inputs = {{'pixels': np.float32(pixels).reshape(-1, {height}, {width}, {channels})}}"""
_READ_TABLE = """\
frame = pd.read_csv(sys.argv[1], dtype=str, keep_default_na=False).map(str.strip).replace(\
metadata['input']['missing_markers'], '')
{definitions}
inputs = {{'features': np.float32(np.column_stack([x for c in metadata['input']['columns'] \
for x in encoders[c['type']](frame[c['name']].replace(c.get('missing_values', []), ''), c)]))}}"""
_GET_KEYS = (
    "get_keys = lambda v: [k.casefold() if len(k) > 2 else k for k in pd.Series(v, dtype=str)"
    r".str.replace(r'^\+?0*(\d+)([.,]00?)?$', r'\1', regex=True)]"
)
_SPLIT_DATE = """\
split_date = lambda t: dict(days=(t - pd.Timestamp(0, tz='UTC')) / pd.Timedelta(days=1), \
month=t.dt.month, day=t.dt.day, weekday=t.dt.weekday, hour=(t - t.dt.normalize()) / \
pd.Timedelta(hours=1))"""
# For each column type, an expression for its features, from the cells `v` and the column `c`.
# They raise an exception for a cell in another notation, such as a decimal comma.
_COLUMN_ENCODERS = {
    "numeric": "[pd.to_numeric(v)]",
    "categorical": "[pd.Index(get_keys(c['categories'])).get_indexer(get_keys(v)) + 1]",
    "boolean": "[[metadata['input']['booleans'][t.lower()] if t else np.nan for t in v]]",
    "date": "map(split_date(pd.to_datetime(v, format='ISO8601', utc=True)).get, c['parts'])",
}
_COLUMN_HELPERS = {"categorical": _GET_KEYS, "date": _SPLIT_DATE}
_READ_TENSORS = """\
arrays = np.load(sys.argv[1])  # an .npz file with one array for each input
inputs = {t['name']: arrays[t['name']].astype(t['dtype']) for t in metadata['input']['tensors']}"""
_PRINT_CLASS = (
    "for s, p in zip(scores, probabilities): print(metadata['classes'][s.argmax()], p[s.argmax()])"
)
_PRINT_LABELS = (
    "for s, p in zip(scores, probabilities): "
    "print({metadata['classes'][i]: float(p[i]) for i in np.flatnonzero(s >= 0.5)})"
)


@dataclass(frozen=True)
class InputContract:
    """The inputs of an export.

    Attributes:
        specs: In the order of the inputs of best.keras.
        description: The metadata that `model.input` of summary.json lacks.
        example: At most five lines that read the file `sys.argv[1]` into the dict `inputs`.
        resize_format: The format to which the graph resizes images of any size, if it does.
        example_imports: Appended to the example's import statement.
    """

    specs: tuple[InputSpec, ...]
    description: dict[str, Any]
    example: str
    resize_format: PixelFormat | None = None
    example_imports: str = ""


def create_input_contract(summary: Summary, has_image_files: bool) -> InputContract:
    """Return the inputs of a run's exports, which take any image size if `has_image_files`."""
    match summary.model.input:
        case TensorFormat(tensors):
            specs = tuple(InputSpec(t.name, (None, *t.shape), t.dtype) for t in tensors)
            return InputContract(specs, {}, _READ_TENSORS)
        case TableFormat() as table:
            return _create_table_contract(table)
        case PixelFormat() as pixels:
            return (_create_file_contract if has_image_files else _create_array_contract)(pixels)
    raise TypeError(f"unknown input format: {summary.model.input}")


def build_metadata(
    summary: Summary, contract: InputContract, export_format: ExportFormat, path: Path
) -> dict[str, Any]:
    """Return the JSON-compatible metadata of the export at `path`. Only `example` is a string."""
    scores_name, probabilities_name = export_format.output_names
    setup = export_format.example_setup.format(path=path.name, json_path=get_json_path(path).name)
    example_lines = [
        f"import json, sys, numpy as np, {export_format.example_import}{contract.example_imports}",
        setup,
        contract.example,
        f"scores, probabilities = {export_format.example_call}",
        _PRINT_LABELS if summary.is_multilabel else _PRINT_CLASS,
    ]
    inputs = summary.model.input.serialize() | contract.description
    if len(contract.specs) == 1:
        inputs |= contract.specs[0]._asdict()
    return {
        "classes": summary.classes,
        "objective": serialize_objective(summary.objective),
        "input": inputs,
        "outputs": {
            scores_name: f"Shape (N, classes). To decide, {summary.task.decision_phrase}.",
            probabilities_name: "Shape (N, classes). Calibrated, without the decision rule.",
        },
        "example": "\n".join(example_lines) + "\n",
    }


def get_json_path(path: Path) -> Path:
    """Return the metadata file of an export whose format has no metadata."""
    return path.with_name(f"{path.name}.json")


def _create_array_contract(pixels: PixelFormat) -> InputContract:
    description = {"description": f"Images of {pixels.format_contract()}."}
    example = _READ_ARRAY.format(height=pixels.height, width=pixels.width, channels=pixels.channels)
    return InputContract((InputSpec("pixels", (None, *pixels.shape)),), description, example)


def _create_file_contract(pixels: PixelFormat) -> InputContract:
    mode, color = ("L", "gray (ITU-R 601-2 luma)") if pixels.channels == 1 else ("RGB", "RGB")
    text = (
        f"Upright {color} images of any height and width, with values from "
        f"{pixels.format_range()}. Do not resize them: the graph resizes them to {pixels.height}x"
        f"{pixels.width} with an antialiased bilinear filter, as training did. Composite any "
        "transparency onto white, or onto black if the content is nearly white."
    )
    if pixels.deep_file_format != pixels:
        text += f" Multiply values of more than 8 bits by 255 / {pixels.white:g}."
    template = _READ_8_BIT_FILE if pixels.is_identity else _READ_DEEP_FILE
    example = template.format(
        draft_size=get_draft_size(pixels), mode=mode, channels=pixels.channels
    )
    spec = InputSpec("pixels", (None, None, None, pixels.channels))
    return InputContract((spec,), {"description": text}, example, pixels)


def _create_table_contract(table: TableFormat) -> InputContract:
    from fbeta_tuner.data.tables.cells import BOOLEANS, MISSING_MARKERS  # which imports pyarrow

    text = (
        "One unscaled feature for each of `columns`, in order, or one for each of a date's "
        "`parts`. A missing number, boolean or date is NaN. A category is 1 plus its index in "
        "`categories`, or 0 if it is not there; a missing one is the empty string. Categories of "
        "more than 2 characters ignore case, and integers ignore leading zeros."
    )
    types = table.describe_columns()
    encoders = ", ".join(f"{name}=lambda v, c: {_COLUMN_ENCODERS[name]}" for name in types)
    definitions = [line for name, line in _COLUMN_HELPERS.items() if name in types]
    description = {
        "description": text,
        "feature_names": table.feature_names,
        "missing_markers": MISSING_MARKERS,
        "booleans": BOOLEANS,
    }
    return InputContract(
        (InputSpec("features", (None, *table.shape)),),
        description,
        _READ_TABLE.format(definitions="\n".join([*definitions, f"encoders = dict({encoders})"])),
        example_imports=", pandas as pd",
    )
