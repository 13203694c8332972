"""The settings that make two commands the same search."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fbeta_tuner.config.schema import Config
from fbeta_tuner.data.splits import Split
from fbeta_tuner.spaces.parameters import Parameter
from fbeta_tuner.spaces.serialization import serialize_parameter

# The keys are stored, and their hash is in the default output path, so they cannot be renamed.
type Signature = dict[str, Any]
REFIT_KEY, WARM_START_KEY = "search.refit", "search.warm_start"


def build_settings_signature(
    config: Config, model_signature: str, space: Mapping[str, Parameter]
) -> Signature:
    """Return the settings by config key. Paths, budgets and the algorithm are free to change."""
    data = {key: getattr(config.data, key) for key in ("validation", "test", "folds")}
    search_keys = ("engine", "seed", "max_parameters", "max_latency_ms")
    search = {key: getattr(config.search, key) for key in search_keys}
    signature = {
        **{f"objective.{key}": value for key, value in config.objective},
        "model": model_signature,
        **{f"space.{k}": serialize_parameter(replace(p, default=None)) for k, p in space.items()},
        **{f"search.{key}": value for key, value in search.items()},
        **{f"data.{key}": value for key, value in data.items() if not isinstance(value, str)},
        "data.time": config.data.time,
    }
    return json.loads(json.dumps({k: v for k, v in signature.items() if v is not None}))


def build_data_signature(fingerprint: str, shape: tuple[int, ...], split: Split) -> Signature:
    """Return the entries that identify the data, its working size and its split."""
    split_hash = hashlib.sha256(split.subsets.tobytes() + split.folds.tobytes()).hexdigest()
    return {
        "data": f"fingerprint {fingerprint}",
        "data.size": list(shape),
        "the split": split_hash[:8],
    }


def hash_run_signature(signature: Signature) -> str:
    """Return the 8 hexadecimal digits that end the default output path."""
    return hashlib.sha256(json.dumps(signature, sort_keys=True).encode()).hexdigest()[:8]


def have_equal_settings(first: Signature, second: Signature) -> bool:
    """Compare the keys that depend on no release's space, split or way of reading data."""
    return all(
        first.get(key) == second.get(key)
        for key in first | second
        if key not in ("data", "the split") and not key.startswith("space.")
    )


def list_differences(stored: Signature, current: Signature) -> list[str]:
    """Return a line for each key whose value differs."""
    return [
        f"{key}: was {stored.get(key, 'not set')}, now {current.get(key, 'not set')}"
        for key in stored | current
        if stored.get(key) != current.get(key)
    ]
