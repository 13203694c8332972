"""`fbeta-tuner init`: a commented config for the user's data, and the schema for their editor."""

import json
import os
import re
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from fbeta_tuner.api.context import RunContext
from fbeta_tuner.config.schema import BUILTIN_DATASETS, Config
from fbeta_tuner.data.tables.format import TableFormat
from fbeta_tuner.spaces import serialization
from fbeta_tuner.tasks.objective import serialize_objective
from fbeta_tuner.utils.errors import InputError
from fbeta_tuner.utils.files import write_text

SCHEMA_FILE = "fbeta-tuner.schema.json"
SCHEMA_MARKER = b'"title": "Config"'  # in the schema of every release
COMMENT_COLUMN, LINE_WIDTH = 22, 80
MAX_LISTED_COLUMNS = 30  # of each type
_PLAIN_TEXT = re.compile(r"[A-Za-z][\w./-]*", re.ASCII)
TEMPLATE = """\
# yaml-language-server: $schema={schema_file}
# Run it with: fbeta-tuner tune {config_file}

{data_description}
data:
{data}

objective:
{objective}

{model}

search:
{search}

# The model's space for this data. Uncomment a line to change it: 32 fixes a
# value, [16, 32] is a choice, and {{min: 0, max: 0.5}} is a range.
space:
{space}
"""

type Suggestions = dict[str, tuple[Any, str]]  # a value and a comment, by key


def check_template_path(path: Path) -> None:
    """Raise InputError if `path` exists, or the schema's path holds a file of another kind."""
    if path.exists():
        raise InputError(f"{path} exists. Name another file with --output.")
    schema_path = path.parent / SCHEMA_FILE
    if schema_path.exists() and SCHEMA_MARKER not in schema_path.read_bytes():
        raise InputError(
            f"{schema_path} exists and is not the schema that init writes. Move it, or name a "
            "file in another directory with --output."
        )


def write_config_template(run_context: RunContext, given: Config, path: Path) -> None:
    """Write a commented config for the data of `run_context`, and its JSON schema beside it.

    Args:
        run_context: The loaded data, with the model and the space for it.
        given: The user's settings, all of which are written.
        path: The config file.

    Raises:
        InputError: As `check_template_path`.
    """
    check_template_path(path)
    config, data, counts = run_context.config, run_context.data, run_context.profile.class_counts
    settings = given.model_dump(mode="json", exclude_unset=True, exclude={"space"})
    if settings["data"]["source"] not in BUILTIN_DATASETS:
        settings["data"]["source"] = os.path.relpath(settings["data"]["source"], path.parent)
    search = {"engine": config.search.engine, "seconds": config.search.seconds, "seed": 0}
    rarest_class = data.classes[counts.index(min(counts))]
    model_comment = "or my_models.py:build"
    if not data.is_table:
        model_comment = f"or a backbone such as facebook/dinov2-small, {model_comment}"
    top_level = {"model": config.model} | ({"output": config.output} if config.output else {})
    space = {name: serialization.serialize_parameter(p) for name, p in run_context.space.items()}
    text = TEMPLATE.format(
        schema_file=SCHEMA_FILE,
        config_file=json.dumps(path.name)[1:-1],
        data_description=_describe_data(run_context, rarest_class),
        data=_format_section(settings["data"], _suggest_data_settings(run_context)),
        objective=_format_section(
            serialize_objective(config.objective), _suggest_objective(run_context, rarest_class)
        ),
        model=_format_section(top_level, {"model": (None, model_comment)}, indent=""),
        search=_format_section(search | settings.get("search", {}), _SEARCH_SUGGESTIONS),
        space=_format_section(
            {name: space[name] for name in given.space}, {k: (v, "") for k, v in space.items()}
        ),
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path.parent / SCHEMA_FILE, format_json_schema())
    write_text(path, text)


def format_json_schema() -> str:
    """Return the JSON schema of a config file, for editors."""
    schema = Config.model_json_schema()
    schema["properties"]["space"]["type"] = ["object", "null"]
    return json.dumps(schema, indent=2) + "\n"


_SEARCH_SUGGESTIONS: Suggestions = {
    "engine": (None, "optuna or keras-tuner"),
    "seconds": (60, "the wall-clock budget of the whole command"),
    "trials": (40, ""),
    "max_latency_ms": (5, "for one input on one thread"),
}


def _describe_data(run_context: RunContext, rarest_class: object) -> str:
    """Return comment lines. Names are in JSON, so that none can end its line."""
    data, noun = run_context.data, run_context.data.noun
    min_count = min(run_context.profile.class_counts)
    kind = "labels, any number for each" if data.is_multilabel else "classes"
    lines = [
        f"{len(data.labels):,} {noun}s with {len(data.classes)} {kind}. The rarest, "
        f"{json.dumps(rarest_class)}, has {min_count:,} training {noun}s."
    ]
    if isinstance(data.input_format, TableFormat):
        for column_type, names in data.input_format.describe_columns().items():
            other_count = len(names) - MAX_LISTED_COLUMNS
            lines.append(
                f"{column_type}: {json.dumps(names[:MAX_LISTED_COLUMNS])[1:-1]}"
                + (f" and {other_count} more" if other_count > 0 else "")
            )
    return "\n".join(
        textwrap.fill(line, LINE_WIDTH, initial_indent="# ", subsequent_indent="#   ")
        for line in lines
    )


def _suggest_data_settings(run_context: RunContext) -> Suggestions:
    suggestions: Suggestions = {
        "validation": (0.2, "a fraction, or the path of a validation set"),
        "folds": (5, "cross-validate instead"),
    }
    if not isinstance(table := run_context.data.input_format, TableFormat):
        size = list(run_context.profile.shape[:2])
        return {"size": (size, "the height and width to which images are resized")} | suggestions
    suggestions["exclude"] = ([table.columns[0].name], "columns that are not features")
    if date_names := table.describe_columns().get("date"):
        suggestions["time"] = (date_names[0], "train on the oldest rows, and test on the newest")
    return suggestions


def _suggest_objective(run_context: RunContext, rarest_class: object) -> Suggestions:
    data = run_context.data
    other_average = "samples" if data.is_multilabel else "binary with pos_label"
    suggestions: Suggestions = {
        "beta": (None, "2 favors recall, and 0.5 precision"),
        "average": (None, f"macro, weighted, micro, or {other_average}"),
    }
    if len(data.classes) == 2 and not data.is_multilabel:
        suggestions["pos_label"] = (rarest_class, "")
    else:
        suggestions["labels"] = ([rarest_class], "average over these classes only")
    return suggestions | {"min_recall": ({rarest_class: 0.9}, "met with 90% confidence")}


def _format_section(values: Mapping[str, Any], suggestions: Suggestions, indent: str = "  ") -> str:
    """Return YAML lines for `values`, followed by the other suggestions as comments."""
    active = {key: value for key, value in values.items() if value is not None}
    lines = []
    for key in active | suggestions:
        suggested_value, comment = suggestions.get(key, (None, ""))
        prefix = indent if key in active else f"{indent}# "
        line = f"{prefix}{key}: {_format_value(active.get(key, suggested_value))}"
        lines.append(f"{line:{COMMENT_COLUMN - 1}} # {comment}" if comment else line)
    return "\n".join(lines)


def _format_value(value: Any) -> str:
    """Return one line of YAML. Text is quoted unless it is a plain word or path."""
    match value:
        case Mapping():
            pairs = (f"{_format_value(key)}: {_format_value(item)}" for key, item in value.items())
            return f"{{{', '.join(pairs)}}}"
        case list() | tuple():
            return f"[{', '.join(map(_format_value, value))}]"
        case str() if _PLAIN_TEXT.fullmatch(value) and yaml.safe_load(value) == value:
            return value
        case str():
            return yaml.safe_dump(value, default_style='"', allow_unicode=True, width=10**9).strip()
        case float() if value.is_integer() and abs(value) >= 1:
            return str(int(value))
    return json.dumps(value)
