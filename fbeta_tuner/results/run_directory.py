"""The files of a run, and who may write them."""

import csv
import errno
import io
import json
import os
import shutil
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import filelock
import yaml

from fbeta_tuner.records import Trial
from fbeta_tuner.results.generated_files import GeneratedFiles
from fbeta_tuner.results.tables import build_trial_table, escape_csv_formula
from fbeta_tuner.storage.metadata import FORMAT_VERSION
from fbeta_tuner.storage.sqlite import STATE_FILE, SQLiteStorage
from fbeta_tuner.utils.errors import InputError, RunError
from fbeta_tuner.utils.files import PARTIAL_PREFIX, write_text

SUMMARY_REPAIR_HINT = "Restore it, or delete it and run the same tune command to write it again."
_LOCK_FILE, _SCRATCH_DIRECTORY = ".fbeta-tuner.lock", ".fbeta-tuner.scratch"
# What a run has before its metadata is stored, and what file managers add to an empty directory.
_INITIAL_FILES = {_LOCK_FILE, _SCRATCH_DIRECTORY, STATE_FILE, f"{STATE_FILE}-journal", ".DS_Store"}
_CONFIG_FILE, _TRIALS_FILE = "config.yaml", "trials.csv"
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_DISK_FULL_SQLITE_CODES = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)


class RunDirectory:
    """The paths of a run's files, and access to its storage. It need not exist yet."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.model = self.path / "best.keras"
        self.held_out_model = self.path / "held_out.keras"
        self.report = self.path / "report.html"
        self.summary = self.path / "summary.json"
        self.config = self.path / _CONFIG_FILE
        self.state = self.path / STATE_FILE
        self.scratch = self.path / _SCRATCH_DIRECTORY
        self._generated_files = GeneratedFiles(self.path)

    @property
    def notes(self) -> list[str]:
        """Sentences about the edited or locked files that this object has tried to write."""
        return list(self._generated_files.notes.values())

    def has_run(self) -> bool:
        """Return whether state.db holds a run.

        Raises:
            InputError: If state.db is damaged or has a newer format.
        """
        if not self.state.is_file():
            return False
        with self.open_migrated() as storage:
            return storage.get_format_version() is not None

    def validate_output(self) -> None:
        """Raise `InputError` unless the path holds a run, or nothing that could be overwritten."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"output: {self.path} is a file. Name a new or empty directory.")
        if not self.path.exists() or self.has_run():
            return
        if names := sorted(set(os.listdir(self.path)) - _INITIAL_FILES):
            cause = f"its {STATE_FILE} is empty" if self.state.exists() else "is not a run"
            raise InputError(
                f"output: {self.path} is not empty (it has {names[0]}), and {cause}. "
                "Name a new or empty directory."
            )

    @contextmanager
    def open_for_reading(self) -> Iterator[SQLiteStorage]:
        """Yield the run's storage in the current format, without modifying any file.

        Raises:
            InputError: If there is no run, or state.db is damaged or has a newer format.
        """
        if not self.state.is_file():
            raise InputError(f"{self.path} is not a run directory: it has no {STATE_FILE}.")
        with self.open_migrated() as storage:
            if storage.get_format_version() is None:
                raise InputError(f"{self.state} is empty: the run has not started, or is damaged.")
            yield storage

    @contextmanager
    def open_for_writing(self) -> Iterator[SQLiteStorage]:
        """Lock the run, migrate it to the current format, and yield its storage.

        The system releases the lock if the process dies.

        Raises:
            InputError: If the directory is not usable, is locked, or state.db is damaged.
            RunError: If the disk fills up, or a file of the run cannot be replaced.
        """
        self.validate_output()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.path / _LOCK_FILE).acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(
                f"output: another process is using {self.path}. Wait until it ends."
            ) from None
        except OSError as error:
            raise InputError(f"output: cannot write to {self.path}: {error.strerror}.") from None
        with lock, self._translate_errors(), closing(SQLiteStorage(self.state)) as storage:
            self._remove_temporary_files()
            try:
                self.scratch.mkdir()
                storage.prepare_for_writing()
                if storage.get_format_version() is not None:
                    self._generated_files.adopt_files(lambda: _render_stored_files(storage))
                yield storage
            finally:
                self._remove_temporary_files()

    def read_summary(self) -> dict[str, Any] | None:
        """Return the contents of summary.json, or None if it does not exist."""
        try:
            summary = json.loads(self.summary.read_bytes())
            self._validate_format(summary["format"])
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
            raise InputError(
                f"{self.summary} is damaged: {error!r}. {SUMMARY_REPAIR_HINT}"
            ) from None
        return summary

    def write_summary(self, summary: dict[str, Any]) -> None:
        """Replace summary.json atomically."""
        write_text(self.summary, json.dumps(summary, indent=2, allow_nan=False) + "\n")

    def write_config(self, config: dict[str, Any]) -> bool:
        """Replace config.yaml. See `GeneratedFiles.write_file`."""
        return self._generated_files.write_file(_CONFIG_FILE, _render_config(config))

    def write_trials(self, trials: Iterable[Trial]) -> bool:
        """Replace trials.csv. See `GeneratedFiles.write_file`."""
        return self._generated_files.write_file(_TRIALS_FILE, _render_trials(trials))

    def update_trials(self, trials: Iterable[Trial]) -> None:
        """Replace trials.csv if it is unedited, since an earlier write may have been refused."""
        if self._generated_files.is_unedited(_TRIALS_FILE):
            self.write_trials(trials)

    @contextmanager
    def open_migrated(self) -> Iterator[SQLiteStorage]:
        """Like `open_for_reading`, for an existing state.db that may hold no run yet."""
        with self._translate_errors(), closing(SQLiteStorage(self.state)) as storage:
            version = storage.get_format_version() or FORMAT_VERSION
            self._validate_format(version)
            if version == FORMAT_VERSION:
                yield storage
            else:
                with closing(storage.create_migrated_copy()) as copy:
                    yield copy

    def _validate_format(self, version: int) -> None:
        if version > FORMAT_VERSION:
            raise InputError(
                f"{self.path} has format {version}, from a newer fbeta-tuner. This one reads up "
                f"to format {FORMAT_VERSION}. Upgrade it to open the run."
            )

    def _remove_temporary_files(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)
        for path in self.path.glob(f"{PARTIAL_PREFIX}*"):
            path.unlink(missing_ok=True)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except PermissionError as error:
            if not error.filename2 or not Path(error.filename2).is_relative_to(self.path):
                raise
            raise RunError(
                f"Could not replace {error.filename2}: it is read-only, or open in another "
                "program. Finished trials are safe. Close it, and run the same command."
            ) from None
        except OSError as error:
            if error.errno not in _DISK_FULL_ERRNOS:
                raise
            raise self._create_disk_full_error(error) from None
        except sqlite3.DatabaseError as error:
            if getattr(error, "sqlite_errorcode", 0) & 0xFF in _DISK_FULL_SQLITE_CODES:
                raise self._create_disk_full_error(error) from None
            raise InputError(
                f"{self.state} is damaged, or is not a run's state: {error}. Restore it from a "
                "copy, or name another output directory. best.keras does not depend on it."
            ) from None

    def _create_disk_full_error(self, error: Exception) -> RunError:
        return RunError(
            f"Could not write to {self.path} ({error}): the disk is probably full. Finished "
            "trials are safe. Free some space, and run the same command to resume."
        )


def _render_config(config: dict[str, Any]) -> str:
    return yaml.safe_dump(config, sort_keys=False, allow_unicode=True, default_flow_style=None)


def _render_trials(trials: Iterable[Trial]) -> str:
    header, rows = build_trial_table(list(trials))
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(map(escape_csv_formula, header))
    writer.writerows(map(escape_csv_formula, row) for row in rows)
    return buffer.getvalue()


def _render_stored_files(storage: SQLiteStorage) -> dict[str, str]:
    return {
        _CONFIG_FILE: _render_config(storage.load_metadata().config),
        _TRIALS_FILE: _render_trials(storage.load_state().trials),
    }
