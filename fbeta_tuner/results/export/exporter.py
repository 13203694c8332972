"""The `export` command: which paths it may write, and when."""

import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from fbeta_tuner.execution.local_executor import LocalExecutor
from fbeta_tuner.models.custom import create_custom_object_loader
from fbeta_tuner.results import artifacts
from fbeta_tuner.results.evaluation import load_complete_summary
from fbeta_tuner.results.export.contract import build_metadata, create_input_contract, get_json_path
from fbeta_tuner.results.export.formats import FORMATS
from fbeta_tuner.results.export.parity import check_parity, load_parity_sample
from fbeta_tuner.results.run_directory import RunDirectory
from fbeta_tuner.results.source_data import DataArgument
from fbeta_tuner.utils.errors import InputError, format_suggestion, require_extra

EXPORT_BACKEND = "tensorflow"  # best.keras is portable, and only this one has all the converters


@dataclass(frozen=True)
class Export:
    """The result of `export`.

    Attributes:
        path: The written file or directory.
        metadata_path: The JSON file beside it, or None if the format holds its own metadata.
        example: A Python program that runs the export on a file, from the export's directory.
        input_count: The number of inputs on which the export was compared with best.keras.
        input_kind: What each of those was, such as "original file" or "synthetic input".
        difference: The largest absolute difference between the two models' scores.
        changed_count: The inputs so near the decision boundary that the decisions differ.
        synthetic_reason: Why the inputs were synthetic, or None if they were the user's.
    """

    path: Path
    metadata_path: Path | None
    example: str
    input_count: int
    input_kind: str
    difference: float
    changed_count: int
    synthetic_reason: str | None


def export(
    run: str | os.PathLike[str],
    format: str,
    output: str | os.PathLike[str] | None = None,
    code: str | os.PathLike[str] | None = None,
    data: DataArgument = None,
) -> Export:
    """Convert a run's best.keras. The result is written only if it passes the parity check.

    The export returns scores and calibrated probabilities, each of shape (N, class_count). If the
    run was made from image files, it takes any height and width.

    Args:
        run: A run directory, or a `Run`.
        format: "onnx", "litert" or "saved_model".
        output: A path that does not exist yet. By default, a name in the run directory.
        code: The Python file that defines any custom layers.
        data: The data's current location, or the arrays. By default the check uses the recorded
            source, or synthetic inputs if that is unavailable.

    Returns:
        The written paths, a usage example, and the result of the check.

    Raises:
        InputError: An argument is invalid, or the output would replace a file of the user's.
        RunError: best.keras is damaged or has an operation that the format lacks, or the converted
            model's output differs from it.
    """
    if format not in FORMATS:
        raise InputError(f"--format: '{format}' is unknown. {format_suggestion(format, FORMATS)}")
    export_format, directory = FORMATS[format], RunDirectory(run)
    require_extra("export", f"Export to {format}", *export_format.required_modules)
    summary = load_complete_summary(directory)
    artifacts.check_model_file(directory, summary)
    path = Path(output).absolute() if output else directory.path / export_format.default_name
    json_path = None if export_format.has_metadata else get_json_path(path)
    targets = [path, json_path] if json_path else [path]
    for target in targets:
        _check_target(directory, target, is_default=not output)
    # The converters print pages of messages, which a worker keeps out of the console.
    with LocalExecutor(1, backend=EXPORT_BACKEND) as executor:
        sample = load_parity_sample(directory, summary, data)
        contract = create_input_contract(summary, bool(sample.paths) or _has_image_files(directory))
        metadata = build_metadata(summary, contract, export_format, path)
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent, prefix=".export") as scratch:
            outputs = executor.submit(
                f"{__package__}.conversion:convert_model",
                directory.model,
                create_custom_object_loader(code),
                summary.calibrator,
                contract,
                export_format,
                metadata,
                Path(scratch, path.name),
                sample,
            ).result()
            difference, changed_count = check_parity(format, summary, outputs)
            if json_path:
                Path(scratch, json_path.name).write_text(json.dumps(metadata, indent=2) + "\n")
            for target in targets:
                _replace_target(directory, Path(scratch, target.name), target, not output)
    input_kind = "original file" if sample.paths else f"real {summary.model.input.noun}"
    return Export(
        path,
        json_path,
        metadata["example"],
        len(outputs.expected),
        "synthetic input" if sample.synthetic_reason else input_kind,
        difference,
        changed_count,
        sample.synthetic_reason,
    )


def _has_image_files(directory: RunDirectory) -> bool:
    """The resolved config has `data.channels` if the run decoded files."""
    with directory.open_for_reading() as storage:
        return storage.load_metadata().config.get("data", {}).get("channels") is not None


def _check_target(directory: RunDirectory, target: Path, is_default: bool) -> None:
    """Refuse an existing path, unless it is an earlier export in the run directory."""
    if not os.path.lexists(target):
        return
    if not is_default:
        raise InputError(f"--output: {target} exists. Remove it, or name a new path.")
    is_format_1_export = target in artifacts.list_format_1_exports(directory)
    if not (is_format_1_export or artifacts.is_unmodified_export(directory, target)):
        raise InputError(
            f"--output: {target} exists and is not an unmodified export of this run. Remove it, "
            "or name a new path."
        )


def _replace_target(directory: RunDirectory, source: Path, target: Path, is_default: bool) -> None:
    _check_target(directory, target, is_default)  # again, since the conversion may take minutes
    if target in artifacts.list_format_1_exports(directory):
        artifacts.archive_file(directory, target)
    elif target.is_dir():
        shutil.rmtree(target)
    os.replace(source, target)
    if is_default:
        artifacts.record_export(directory, target)
