"""The integrity and ownership of best.keras, its exports and the report."""

import hashlib
import itertools
import json
import os
import shutil
import zipfile
import zlib
from pathlib import Path

from fbeta_tuner.results.generated_files import PREVIOUS_DIRECTORY
from fbeta_tuner.results.run_directory import RunDirectory
from fbeta_tuner.results.summary import ModelSummary, Summary, load_summary
from fbeta_tuner.utils.errors import InputError, RunError
from fbeta_tuner.utils.files import write_atomically, write_text

EXPORT_MANIFEST = ".fbeta-tuner.exports.json"  # the digest of each export, by file name
_FORMAT_1_EXPORT_NAMES = ("best.onnx", "best.tflite", "saved_model")
_ARCHIVE_MEMBERS = {"config.json", "model.weights.h5"}
_REPORT_CHECKSUM_PREFIX = b"<!-- fbeta-tuner sha256 "
_FORMAT_1_REPORT_MARKER = b'<p class="note">fbeta-tuner run '


def hash_path(path: Path) -> str:
    """Return the SHA-256 digest of a file, or of the names and contents of a directory tree."""
    if path.is_dir():
        entries = [(entry.name, hash_path(entry)) for entry in sorted(path.iterdir())]
        return hashlib.sha256(json.dumps(entries).encode()).hexdigest()
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def find_model_damage(path: Path) -> str | None:
    """Return why `path` is not a readable Keras archive, as a predicate, or None if it is."""
    if not path.exists():
        return "is missing"
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                if missing_names := _ARCHIVE_MEMBERS - set(archive.namelist()):
                    return f"is damaged: it has no {min(missing_names)}"
                failed_name = archive.testzip()
        # Corrupt headers surface as any of these, depending on the field.
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError):
            return "is damaged: it is truncated, or not a zip archive"
    return failed_name and f"is damaged: its {failed_name} fails its checksum"


def list_model_files(directory: RunDirectory, summary: Summary) -> dict[Path, ModelSummary]:
    """Return best.keras, then held_out.keras if the run has one, each with its description."""
    held_out = {directory.held_out_model: summary.held_out_model} if summary.held_out_model else {}
    return {directory.model: summary.model} | held_out


def check_model_file(directory: RunDirectory, summary: Summary, path: Path | None = None) -> None:
    """Raise RunError, naming the repair, if `path`, by default best.keras, is unreadable."""
    path = path or directory.model
    if damage := find_model_damage(path):
        repair = "Run the same tune command again to rebuild it from the stored weights."
        if summary.searched_for:
            repair = "Run decide again on the original run to recreate it."
        elif summary.is_external:
            repair = "Restore it from a copy, or call save_run again with a new directory."
        raise RunError(f"{path} {damage}. {repair}")


def is_verified_file(path: Path, model: ModelSummary) -> bool:
    """Return whether `path` is the file that `model` describes. Format 1 records only a size."""
    has_size = path.is_file() and path.stat().st_size == model.bytes
    return has_size and (model.sha256 is None or model.sha256 == hash_path(path))


def update_file_fields(model: ModelSummary, path: Path) -> ModelSummary:
    """Return `model` with the size and digest of `path`, another file with the same weights."""
    return model.model_copy(update={"bytes": path.stat().st_size, "sha256": hash_path(path)})


def archive_damaged_model(directory: RunDirectory, path: Path) -> None:
    """Move the model file `path`, if it exists, to a new directory under previous/."""
    if path.exists():
        path.rename(_create_archive(directory) / f"{path.name}.damaged")


def archive_result(directory: RunDirectory) -> None:
    """Move the model files, their summary and its exports to a new directory, previous/N."""
    archive = _create_archive(directory)
    # The model is copied first, so that a kill cannot leave it both unprotected and unarchived.
    if directory.model.exists():
        shutil.copy2(directory.model, archive)
    exports = [directory.path / name for name in _load_export_digests(directory)]
    exports += list_format_1_exports(directory)
    for path in [*exports, directory.held_out_model, directory.summary]:
        if path.parent == directory.path and path.exists():
            os.replace(path, archive / path.name)
    (directory.path / EXPORT_MANIFEST).unlink(missing_ok=True)


def list_format_1_exports(directory: RunDirectory) -> list[Path]:
    """Return the exports of a format 1 run that have no recorded digest, so may be edited."""
    summary = load_summary(directory)
    if summary is None or summary.format != 1:
        return []
    names = set(_FORMAT_1_EXPORT_NAMES) - _load_export_digests(directory).keys()
    return [path for name in sorted(names) if (path := directory.path / name).exists()]


def archive_file(directory: RunDirectory, path: Path) -> None:
    """Move `path` to a new directory, previous/N."""
    path.rename(_create_archive(directory) / path.name)


def is_unmodified_export(directory: RunDirectory, path: Path) -> bool:
    """Return whether `path` in the run directory is exactly what `export` last wrote there."""
    digest = _load_export_digests(directory).get(path.name)
    return digest is not None and path.exists() and digest == hash_path(path)


def record_export(directory: RunDirectory, path: Path) -> None:
    """Record that `export` wrote `path` in the run directory."""
    digests = _load_export_digests(directory) | {path.name: hash_path(path)}
    write_text(directory.path / EXPORT_MANIFEST, json.dumps(digests))


def save_report(directory: RunDirectory, html: str) -> None:
    """Write report.html, with a checksum that reveals later edits."""
    with write_atomically(directory.report) as temporary:
        temporary.write_bytes(_append_checksum(html.encode("utf-8", "backslashreplace")))


def is_report_replaceable(directory: RunDirectory) -> bool:
    """Return whether report.html is absent, empty, or an unedited report."""
    content = directory.report.read_bytes() if directory.report.exists() else b""
    page = content.rpartition(_REPORT_CHECKSUM_PREFIX)[0]
    return content in (b"", _append_checksum(page)) or _FORMAT_1_REPORT_MARKER in content


def check_report_replaceable(directory: RunDirectory) -> None:
    """Raise InputError unless `is_report_replaceable`."""
    if not is_report_replaceable(directory):
        raise InputError(
            f"{directory.report} was edited, or not written by fbeta-tuner, so it will not be "
            "replaced. Move or delete it, and run the command again."
        )


def _append_checksum(page: bytes) -> bytes:
    return page + _REPORT_CHECKSUM_PREFIX + hashlib.sha256(page).hexdigest().encode() + b" -->\n"


def _create_archive(directory: RunDirectory) -> Path:
    paths = (directory.path / PREVIOUS_DIRECTORY / str(number) for number in itertools.count(1))
    archive = next(path for path in paths if not path.exists())
    archive.mkdir(parents=True)
    return archive


def _load_export_digests(directory: RunDirectory) -> dict[str, str]:
    """A missing or damaged manifest claims no file, so none is replaced."""
    try:
        return dict(json.loads((directory.path / EXPORT_MANIFEST).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}
