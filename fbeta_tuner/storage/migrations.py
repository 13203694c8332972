"""Migrations of state.db from each released format to the next.

They work on plain JSON, so that a later change to the record classes does not change them.
"""

import json
import re
import sqlite3
from typing import Any

from fbeta_tuner.storage.metadata import FORMAT_VERSION

type Json = dict[str, Any]


def migrate_database(connection: sqlite3.Connection, version: int) -> None:
    """Migrate from format `version` to the current format, in the caller's transaction.

    Raises:
        sqlite3.DatabaseError: If a stored record is damaged.
    """
    try:
        for current in range(version, FORMAT_VERSION):
            _MIGRATIONS[current](connection)
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise sqlite3.DatabaseError(f"a format {version} record is damaged ({error!r})") from error


def _migrate_format_1(connection: sqlite3.Connection) -> None:
    """Group the facts into records, and rename the trials' fields. Blob names are unchanged."""
    facts = {name: json.loads(text) for name, text in connection.execute("SELECT * FROM facts")}
    blob_names = {name for (name,) in connection.execute("SELECT name FROM blobs")}
    connection.execute("DELETE FROM facts")
    if "data" not in facts:
        return  # it was interrupted before it started, and holds nothing
    for number, text in connection.execute("SELECT * FROM trials").fetchall():
        trial = _convert_trial(json.loads(text), blob_names)
        connection.execute("REPLACE INTO trials VALUES (?, ?)", (number, json.dumps(trial)))
    converted = {
        "format": 2,
        "metadata": _convert_metadata(facts),
        "progress": _convert_progress(facts),
        "declared": facts.get("declared", {}),
    }
    rows = [(name, json.dumps(value)) for name, value in converted.items()]
    connection.executemany("INSERT INTO facts VALUES (?, ?)", rows)


def _convert_metadata(facts: Json) -> Json:
    data = dict(facts["data"])
    data |= {"class_counts": data.pop("counts"), "format_version": 1}
    return {
        "run_id": facts["id"],
        "signature": facts["identity"],
        "config": facts["config"],
        "base_space": facts["config"]["space"],
        "data": data,
        "stop_reason": (facts.get("finished") or {}).get("ended_by"),
        "test_evaluation_count": facts.get("test_evaluations", 0),
        "decided_from": facts.get("decided_from"),
        "has_failed": bool(facts.get("gave_up")),
    }


def _convert_progress(facts: Json) -> Json:
    seats, usage, first = facts.get("seats") or [], facts.get("usage", {}), facts.get("first")
    slots = [
        {
            "trial_number": seat["trial"],
            "replica_index": int(seat["copy"]),
            "fold": seat["fold"],
            "deadline": seat["until"] if seat["progress"] else None,
            "progress": seat["progress"],
            "checkpoint": f"seat/{seat['index']}" if 0 < seat["progress"] < 1 else None,
        }
        for seat in seats
    ]
    # With folds, format 1 created each fold's slot only when a worker was free for it.
    if seats and "validation" not in facts["data"]["counts"]:
        fold_count = facts["config"]["data"]["folds"] or min(5, *facts["data"]["counts"]["train"])
        unstarted = slots[0] | {"deadline": None, "progress": 0.0, "checkpoint": None}
        slots += [unstarted | {"fold": fold} for fold in range(len(slots), fold_count)]
    return {
        "elapsed_seconds": facts.get("spent", 0.0),
        "search_start_time": facts.get("opened"),
        "reference_rung": first
        and _convert_timings(
            {"examples": first[0], "training": first[1], "total": first[1], "per_prediction": 0}
        ),
        "stop_reason": facts.get("ended_by") if seats else None,
        "final_deadline": (facts["config"]["search"]["seconds"] or float("inf")) if seats else None,
        "slots": slots,
        "usage": {
            "step_seconds": usage.get("stepping", 0.0),
            "job_seconds": usage.get("working", 0.0),
            "coordinator_seconds": usage.get("coordinating", 0.0),
        },
    }


def _convert_trial(trial: Json, blob_names: set[str]) -> Json:
    replicas = {}
    for index, entry in trial["entries"].items():
        prefix = f"trial/{trial['number']}/{index}/"
        names = (name for name in blob_names if name.startswith(prefix))
        keys = sorted(name.removesuffix("/weights") for name in names if name.endswith("/weights"))
        checkpoints = {int(key.removeprefix(prefix)): key for key in keys}
        if checkpoints:  # a run made by `decide` has none
            replicas[index] = {
                "score": entry["score"],
                "checkpoints": checkpoints,
                "is_final": entry["final"],
            }
    return {key: trial[key] for key in ("number", "params", "status", "score", "seconds")} | {
        "pending_rung": trial["pending"],
        "standard_error": trial["noise"],
        "fold_count": trial["folds"],
        "rung_scores": trial["rungs"],
        "replicas": replicas,
        "failure_reason": trial["reason"],
        "parameter_count": trial["parameters"],
        "timings": _convert_timings(trial["speed"]) if trial["speed"] else None,
        "history": [_convert_job(job) for job in trial["history"]],
    }


def _convert_timings(speed: Json) -> Json:
    return {
        "example_count": speed["examples"],
        "training_seconds": speed["training"],
        "total_seconds": speed["total"],
        "prediction_seconds": speed["per_prediction"],
        "step_seconds": speed.get("stepping", 0.0),
    }


def _convert_job(job: Json) -> Json:
    """A stage reads "final" or "rung 1", followed by ", fold 2" under cross-validation."""
    numbers = {name: int(value) for name, value in re.findall(r"(rung|fold) (\d+)", job["stage"])}
    return {
        "end_time": job["at"],
        "example_count": job["examples"],
        "score": job["score"],
        "rung": numbers.get("rung"),
        "replica_index": int(job["copy"]),
        "fold": numbers.get("fold", 0),
        "losses": job["losses"],
    }


_MIGRATIONS = {1: _migrate_format_1}
