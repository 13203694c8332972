"""Load a `Config` from a YAML file or a mapping, with command-line overrides."""

import copy
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fbeta_tuner.config.field_types import is_numeric_text
from fbeta_tuner.config.schema import (
    BUILTIN_DATASETS,
    IMAGE_MODEL,
    TABLE_MODEL,
    Config,
)
from fbeta_tuner.spaces import builtin
from fbeta_tuner.utils import yaml_parser
from fbeta_tuner.utils.errors import InputError


def load_config(
    source: str | os.PathLike[str] | Mapping[str, Any] | None,
    overrides: Sequence[tuple[str, Any]] = (),
) -> Config:
    """Read and validate a config.

    Args:
        source: The path of a YAML file, a mapping with the same structure, or None for defaults.
        overrides: Pairs of a dotted key and its value, applied in order.

    Returns:
        The config, with absolute paths. Paths in a file are relative to that file; all others
        are relative to the working directory.

    Raises:
        InputError: The file is unreadable or a setting is invalid. Each problem has one line.
    """
    if source is None or isinstance(source, Mapping):
        source_name, values, base_directory = "settings", copy.deepcopy(dict(source or {})), Path()
    else:
        source_name, base_directory = os.fspath(source), Path(source).parent
        values = _read_file(source_name)
    if not isinstance(values, dict):
        raise InputError(
            f"{source_name}: expected settings such as 'data: ...'. For data, use --data."
        )
    _resolve_paths(values, base_directory)
    for key, value in overrides:
        _assign_override(values, key, value)
    _resolve_paths(values, Path())
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        problems = {
            _format_problem(problem, source_name, overrides): None
            for problem in _select_problems(error.errors())
        }
        raise InputError("\n".join(problems)) from None


def parse_override(text: str) -> tuple[str, Any]:
    """Parse the `key=value` argument of `--set`. The value is YAML, or one symbol such as |.

    Raises:
        InputError: `text` has no key or no equals sign, or its value is not valid YAML.
    """
    key, equals, value = text.partition("=")
    if not equals or not key:
        raise InputError(f"--set {text}: expected key=value, such as --set search.seconds=60")
    if len(value) == 1 and not value.isalnum() and value != "~":  # YAML's null
        return key.strip(), value
    return key.strip(), yaml_parser.parse_yaml(value, f"--set {key}")


def _read_file(path: str) -> Any:
    try:
        with open(path, "rb") as file:
            text = file.read(yaml_parser.MAX_BYTES + 1)
    except OSError as error:
        hint = " For data, use --data." if os.path.isdir(path) else ""
        raise InputError(f"{path}: cannot read the config: {error.strerror}.{hint}") from None
    if Path(path).suffix.lower() in (".npz", ".csv", ".tsv", ".parquet", ".zip"):
        raise InputError(f"{path}: this is a data file, not a config. Use --data {path}")
    return yaml_parser.parse_yaml(text, path) or {}


def _assign_override(values: dict[str, Any], key: str, value: Any) -> None:
    *parents, leaf = key.split(".")
    for parent in parents:
        if not isinstance(values.get(parent), dict):
            values[parent] = {}
        values = values[parent]
    values[leaf] = value


def _resolve_paths(values: dict[str, Any], base_directory: Path) -> None:
    """Make the paths in `values` absolute, in place."""

    def resolve_path(path: Any) -> str:
        return os.path.abspath(base_directory / os.path.expanduser(path))

    if isinstance(values.get("data"), str | os.PathLike):
        values["data"] = {"source": values["data"]}
    if isinstance(data := values.get("data"), dict):
        for key in ("source", "validation", "test"):
            path = data.get(key)
            if str(path).lower() in BUILTIN_DATASETS and (
                path in BUILTIN_DATASETS or not (base_directory / str(path)).exists()
            ):
                data[key] = str(path).lower()
                continue
            is_fraction = key != "source" and is_numeric_text(path)
            if isinstance(path, str | os.PathLike) and not is_fraction:
                data[key] = resolve_path(path)
    if isinstance(values.get("output"), str | os.PathLike):
        values["output"] = resolve_path(values["output"])
    search = values.get("search")
    if isinstance(search, dict) and isinstance(search.get("warm_start"), str | os.PathLike):
        search["warm_start"] = resolve_path(search["warm_start"])
    model = values.get("model")
    is_reserved_name = not isinstance(model, str) or model in (
        IMAGE_MODEL,
        TABLE_MODEL,
        builtin.FROM_PYTHON,
    )
    if not is_reserved_name and (
        builtin.is_custom_model(str(model)) or os.path.isdir(resolve_path(model))
    ):
        values["model"] = resolve_path(model)


def _select_problems(problems: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Return the first problem of each setting.

    For a union, that is the problem of the alternative whose type the value has, if there is one.
    """
    selected: dict[tuple[object, ...], Mapping[str, Any]] = {}
    for problem in problems:
        if problem["type"] == "default_factory_not_called":  # follows from another problem
            continue
        first = selected.setdefault(problem["loc"][:2], problem)
        if first["type"].endswith("_type") and not problem["type"].endswith("_type"):
            selected[problem["loc"][:2]] = problem
    return list(selected.values())


def _format_problem(
    problem: Mapping[str, Any], source_name: str, overrides: Sequence[tuple[str, Any]]
) -> str:
    key = ".".join(str(part) for part in problem["loc"][:2])
    if problem["type"] == "value_error":
        message = str(problem["ctx"]["error"])
    elif key == "data.label_separator":  # unquoted, | starts an empty block in YAML
        message = 'should be text in quotes, such as "|"'
    elif key == "search.workers":
        message = f"should be auto or a positive integer, not {problem['input']!r:.60}"
    else:
        message = f"{problem['msg'].removeprefix('Input ')}, not {problem['input']!r:.60}"
    text = (
        f"{key}{message}".lstrip(".") if message.startswith(".") or not key else f"{key}: {message}"
    )
    from_command_line = any(text.startswith(name) for name, _ in overrides)
    return f"{'--set' if from_command_line else source_name}: {text}"
