"""A run's durable state: one SQLite file, in which a trial and its weights commit together.

The table `facts` holds JSON by name, `trials` holds JSON by trial number, and `blobs` holds .npz
archives by name.
"""

import functools
import json
import sqlite3
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import TypeAdapter, ValidationError

from fbeta_tuner.records import CheckpointKey, SearchProgress, SearchState, Trial
from fbeta_tuner.spaces.serialization import parse_parameter, serialize_parameter
from fbeta_tuner.storage.metadata import FORMAT_VERSION, RunMetadata
from fbeta_tuner.storage.migrations import migrate_database
from fbeta_tuner.utils.files import deserialize_arrays, serialize_arrays

STATE_FILE = "state.db"
_SCHEMA = """PRAGMA auto_vacuum = FULL; BEGIN;
CREATE TABLE facts (name TEXT PRIMARY KEY, json TEXT);
CREATE TABLE trials (number INTEGER PRIMARY KEY, json TEXT);
CREATE TABLE blobs (name TEXT PRIMARY KEY, npz BLOB); COMMIT;"""
_get_adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)


class ArrayKey(StrEnum):
    """The named sets of arrays that a run stores."""

    SPLIT = "split"  # "parts" and "folds", for each row of the data set
    VALIDATION = "validation"  # "scores" before the rule, "labels", and "groups" if any
    TEST = "test"  # the same, for the test set
    HELD_OUT_TEST = "held_out_test"  # the test probabilities of a refitted run's held-out networks
    ROW_HASHES = "row_hashes"  # see `data.row_hashes`
    # Images, which only an unmodified format 1 run has. Writing to the run deletes them.
    FORMAT_1_SAMPLE = "sample"
    FORMAT_1_MISTAKES = "mistakes"


@dataclass(frozen=True)
class Checkpoint:
    """The serialized result of one job. A part that no record refers to is not stored."""

    weights: bytes
    optimizer: bytes | None = None
    probabilities: np.ndarray | None = None


class SQLiteStorage:
    """Each call is one transaction, unless it is made inside `transaction`.

    Every method raises `sqlite3.DatabaseError` if the file or a record in it is damaged.
    """

    def __init__(self, path: Path | str = ":memory:") -> None:
        self._connection = sqlite3.connect(path, timeout=60, isolation_level=None)
        self._committed_trials: tuple[Trial, ...] = ()

    def close(self) -> None:
        """Close the database."""
        self._connection.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Commit the enclosed calls together, or not at all."""
        if self._connection.in_transaction:
            yield
            return
        with self._connection:
            self._connection.execute("BEGIN")
            yield

    def get_format_version(self) -> int | None:
        """Return the format of the stored run, or None if no run has been stored."""
        if not self._connection.execute("SELECT 1 FROM sqlite_master").fetchone():
            return None
        return self._load_fact("format", int)

    def prepare_for_writing(self) -> None:
        """Check the file, then create its tables or migrate it to the current format."""
        (status,) = self._connection.execute("PRAGMA quick_check(1)").fetchone()
        if status != "ok":
            raise sqlite3.DatabaseError(status)
        if not self._connection.execute("SELECT 1 FROM sqlite_master").fetchone():
            self._connection.executescript(_SCHEMA)
        self._connection.execute("PRAGMA secure_delete = FAST")
        with self.transaction():
            migrate_database(self._connection, self.get_format_version() or FORMAT_VERSION)
            images = [(ArrayKey.FORMAT_1_SAMPLE,), (ArrayKey.FORMAT_1_MISTAKES,)]
            self._connection.executemany("DELETE FROM blobs WHERE name = ?", images)

    def create_migrated_copy(self) -> Self:
        """Return a copy in memory and in the current format. The file is not modified."""
        copy = type(self)()
        self._connection.backup(copy._connection)
        with copy.transaction():
            migrate_database(copy._connection, self.get_format_version() or FORMAT_VERSION)
        return copy

    def clear_tables(self) -> None:
        """Delete the stored run."""
        with self.transaction():
            for table in ("facts", "trials", "blobs"):
                self._connection.execute(f"DELETE FROM {table}")
        self._committed_trials = ()

    def load_metadata(self) -> RunMetadata:
        """Return the settings and the outcome of the stored run."""
        metadata = self._load_fact("metadata", RunMetadata)
        if metadata is None:
            raise sqlite3.DatabaseError("it has no metadata")
        return metadata

    def save_metadata(self, metadata: RunMetadata) -> None:
        """Store `metadata`, which marks the file as a run of the current format."""
        self._save_facts(format=FORMAT_VERSION, metadata=asdict(metadata))

    def update_metadata(self, **changes: Any) -> RunMetadata:
        """Replace the given fields of the metadata, and return the result."""
        metadata = replace(self.load_metadata(), **changes)
        self.save_metadata(metadata)
        return metadata

    def load_state(self) -> SearchState:
        """Return the stored search, without workers or running jobs."""
        with self.transaction():
            rows = self._connection.execute("SELECT json FROM trials ORDER BY number").fetchall()
            progress = self._load_fact("progress", SearchProgress) or SearchProgress()
            declared = self._load_fact("declared", dict) or {}
        self._committed_trials = tuple(_parse_record(text, Trial) for (text,) in rows)
        parameters = {name: parse_parameter(spec) for name, spec in declared.items()}
        return SearchState(self._committed_trials, progress, parameters)

    def commit_state(
        self, state: SearchState, checkpoints: Mapping[CheckpointKey, Checkpoint] = {}
    ) -> None:
        """Store `state` with new checkpoints, and delete those that nothing refers to any more."""
        committed = self._committed_trials
        rows = [
            (trial.number, json.dumps(asdict(trial)))
            for trial in state.trials
            if trial.number >= len(committed) or trial is not committed[trial.number]
        ]
        declared = {name: serialize_parameter(p) for name, p in state.declared.items()}
        with self.transaction():
            self._connection.executemany("REPLACE INTO trials VALUES (?, ?)", rows)
            self._save_facts(progress=asdict(state.progress), declared=declared)
            referenced = self._list_referenced_blobs(state)
            stored = self._connection.execute("SELECT name FROM blobs WHERE name GLOB '*/*'")
            unreferenced = [row for row in stored if row[0] not in referenced]
            self._connection.executemany("DELETE FROM blobs WHERE name = ?", unreferenced)
            for key, checkpoint in checkpoints.items():
                parts = {"weights": checkpoint.weights, "optimizer": checkpoint.optimizer}
                if checkpoint.probabilities is not None:
                    parts["scores"] = serialize_arrays({"scores": checkpoint.probabilities})
                for part, blob in parts.items():
                    if blob is not None and f"{key}/{part}" in referenced:
                        self._save_blob(f"{key}/{part}", blob)
        self._committed_trials = state.trials

    def load_checkpoint(self, key: CheckpointKey) -> Checkpoint:
        """Return the weights and any optimizer state, without the probabilities."""
        if (weights := self._load_blob(f"{key}/weights")) is None:
            raise sqlite3.DatabaseError(f"the weights of checkpoint '{key}' are missing")
        return Checkpoint(weights, self._load_blob(f"{key}/optimizer"))

    def load_probabilities(self, key: CheckpointKey) -> np.ndarray:
        """Return a checkpoint's validation probabilities, shape (row_count, class_count)."""
        if not (arrays := self._load_arrays(f"{key}/scores")):
            raise sqlite3.DatabaseError(f"the predictions of checkpoint '{key}' are missing")
        return arrays["scores"]

    def load_arrays(self, key: ArrayKey) -> dict[str, np.ndarray]:
        """Return the arrays stored under `key`, or an empty dict."""
        return self._load_arrays(key)

    def has_arrays(self, key: ArrayKey) -> bool:
        """Return whether arrays are stored under `key`."""
        return bool(
            self._connection.execute("SELECT 1 FROM blobs WHERE name = ?", (key,)).fetchone()
        )

    def save_arrays(self, key: ArrayKey, arrays: dict[str, np.ndarray]) -> None:
        """Replace the arrays stored under `key`."""
        self._save_blob(key, serialize_arrays(arrays))

    def _list_referenced_blobs(self, state: SearchState) -> set[str]:
        keys = [
            key
            for trial in state.trials
            for replica in trial.replicas.values()
            for key in replica.checkpoints.values()
        ]
        metadata = self._load_fact("metadata", dict) or {}
        keys += [refit.checkpoint for trial in state.trials for refit in trial.refits.values()]
        keys += [weights.checkpoint for weights in state.progress.initial_weights]
        members = (*metadata.get("saved_members", ()), *metadata.get("held_out_members", ()))
        keys += [member["checkpoint"] for member in members]
        slot_keys = [slot.checkpoint for slot in state.progress.slots if slot.checkpoint]
        return {f"{key}/{part}" for key in keys for part in ("weights", "scores")} | {
            f"{key}/{part}" for key in slot_keys for part in ("weights", "optimizer")
        }

    def _load_fact[T](self, name: str, record_type: type[T]) -> T | None:
        row = self._connection.execute("SELECT json FROM facts WHERE name = ?", (name,)).fetchone()
        return None if row is None else _parse_record(row[0], record_type)

    def _save_facts(self, **facts: Any) -> None:
        rows = [(name, json.dumps(value)) for name, value in facts.items()]
        with self.transaction():
            self._connection.executemany("REPLACE INTO facts VALUES (?, ?)", rows)

    def _load_blob(self, name: str) -> bytes | None:
        row = self._connection.execute("SELECT npz FROM blobs WHERE name = ?", (name,)).fetchone()
        return None if row is None else row[0]

    def _save_blob(self, name: str, blob: bytes) -> None:
        self._connection.execute("REPLACE INTO blobs VALUES (?, ?)", (name, blob))

    def _load_arrays(self, name: str) -> dict[str, np.ndarray]:
        blob = self._load_blob(name)
        try:
            return deserialize_arrays(blob) if blob else {}
        except (zipfile.BadZipFile, ValueError, EOFError) as error:
            raise sqlite3.DatabaseError(f"the arrays '{name}' are damaged ({error})") from error


def _parse_record[T](text: str, record_type: type[T]) -> T:
    try:
        return _get_adapter(record_type).validate_python(json.loads(text))
    except (json.JSONDecodeError, ValidationError) as error:
        raise sqlite3.DatabaseError(f"a {record_type.__name__} record is damaged") from error
