import json
import subprocess
import sys

import jsonschema
import numpy as np
import pytest
import yaml

from fbeta_tuner import InputError
from fbeta_tuner.cli.config_template import SCHEMA_FILE, SCHEMA_MARKER, format_json_schema
from fbeta_tuner.config.loader import load_config, parse_override
from fbeta_tuner.spaces.parameters import Choice, Range
from fbeta_tuner.utils.errors import require_extra
from tests.helpers import ROOT, run_cli, write_file

REFERENCE_CONFIG = "data:\n  source: mnist\nobjective:\n  beta: 2\nspace:\n  learning_rate: 1e-4\n"


@pytest.fixture
def load_text(tmp_path):
    return lambda text, *overrides: load_config(
        write_file(tmp_path / "tune.yaml", text), list(map(parse_override, overrides))
    )


@pytest.mark.parametrize(
    "raw",
    [
        REFERENCE_CONFIG.replace("\n", "\r\n").encode(),
        REFERENCE_CONFIG.encode("utf-8-sig"),
        REFERENCE_CONFIG.encode("utf-16"),
        REFERENCE_CONFIG.replace("mnist", "MNIST").replace("1e-4", "'1e-4'").encode(),
        f"---\n{REFERENCE_CONFIG}search:\n".encode(),
    ],
)
def test_encoding_and_quoting_do_not_change_the_config(raw, tmp_path, load_text):
    (tmp_path / "saved.yaml").write_bytes(raw)
    assert load_config(tmp_path / "saved.yaml") == load_text(REFERENCE_CONFIG)
    assert load_text(REFERENCE_CONFIG).space["learning_rate"].domain == Choice((1e-4,))


def test_plain_scalars_take_the_type_of_their_setting(load_text):
    config = load_text("objective: {labels: [no, 010, 1.50]}\nsearch: {seed: 010, ensemble: no}")
    assert config.objective.labels == ("no", "010", "1.50")
    assert (config.search.seed, config.search.ensemble) == (10, False)


@pytest.mark.parametrize("text", ["0.25", '"0.25"', "' .25 '", "25%", '"25 %"', "2.5e-1"])
def test_quoted_numbers_and_percentages_are_fractions(text, load_text):
    data = load_text(f"data:\n  test: {text}\n  channels: '3'\n  input_max: '255'").data
    assert (data.test, data.channels, data.input_max) == (0.25, 3, 255)


def test_python_values_are_coerced_like_yaml():
    data = load_config({"data": {"test": "0.25", "validation": np.float32(0.5)}}).data
    assert (data.test, data.validation) == (0.25, 0.5)


def test_none_is_text_in_column_settings(load_text):
    data = load_text("data: {groups: none, path_column: 7}", "data.split_column=none").data
    assert (data.groups, data.split_column, data.path_column) == ("none", "none", "7")


def test_parameter_specs_parse_to_domains(load_text):
    space = load_text("""
        model: m.py:build
        space:
          rate: {min: 0, max: 1}
          layers: {min: 1, max: 4}
          real: {min: 1, max: 4, type: float}
          bias: no
          mixed: [1, "1", null, [2, 3]]
    """).space
    assert [p.domain for p in space.values()] == [
        Range(0, 1),
        Range(1, 4, integer=True),
        Range(1, 4),
        Choice((False,)),
        Choice((1, "1", None, [2, 3])),
    ]


def test_paths_are_relative_to_their_source(tmp_path):
    (tmp_path / "configs").mkdir()
    file = write_file(
        tmp_path / "configs/a.yaml", "data: {source: d.npz, validation: 0.2}\nmodel: m.py:f"
    )
    config = load_config(
        file, [parse_override("output=run"), parse_override("objective.beta=.inf")]
    )
    assert (config.data.source, config.data.validation) == (str(tmp_path / "configs/d.npz"), 0.2)
    assert (config.model, config.output) == (f"{tmp_path}/configs/m.py:f", str(tmp_path / "run"))
    assert config.objective.beta == float("inf")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "objective: {avrage: macro}",
            "objective.avrage is not a setting. Did you mean 'average'?",
        ),
        ("serch: {}", "serch is not a setting. Did you mean 'search'?"),
        ("search:\n  seed: 1\n  seed: 2", "line 3: search.seed is given twice"),
        ("objective: {beta: -1}", "objective.beta: should be greater than or equal to 0"),
        ("objective:\n  beta: 0,5", "objective.beta: should be a valid number"),
        ("objective: {pos_label: a}", "pos_label needs average: binary"),
        ("search: {workers: many}", "search.workers: should be auto or a positive integer"),
        ("search: {algorithm: bayesian}", "search.algorithm: optuna has no 'bayesian'"),
        ("data: {validation: 20}", "data.validation: expected a fraction between 0 and 1"),
        (
            "space: {learning_rate: {min: 0.1, max: 0.001}}",
            "space.learning_rate: min (0.1) is above max (0.001)",
        ),
        ("space: {learning_rate: {min: 0, max: 1, log: true}}", "needs min above 0"),
        ("space: {filters: {min: 8, max: 33, step: 8}}", "must be positive and divide"),
        ("space: {filter: 8}", "Did you mean 'filters'?"),
        ("space: {filters: 1.5}", "space.filters: "),
        ("space: {momentum: {value: 0.9, when: {optimizer: sdg}}}", "Did you mean 'sgd'?"),
        ("space:\n  dropout: 0,5", "with a decimal point"),
        (
            "model: m.py:f\nspace: {a: {value: 1, when: {b: 1}}, b: {value: 1, when: {a: 1}}}",
            "a -> b",
        ),
        ("search:\n\tseed: 1", "Use spaces, not tabs"),
        ("model: !!python/object/apply:print [1]", "not supported"),
        ("data:\n  source:\xa0mnist\n  folds: 3", "no-break spaces"),
        ("data:\n  source:\xa0mnist", "line 2: It contains no-break spaces"),
        ("```yaml\ndata: mnist\n```", "Markdown"),
        ("a: &a [*a]", "expands past"),
        pytest.param("[" * 5000, "nested more than", id="deep"),
        pytest.param("#" * 1_100_000, "over the limit", id="large"),
        pytest.param(
            "a0: &a0 1\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(12)),
            "expands past",
            id="aliases",
        ),
    ],
)
def test_error_messages_name_the_file_the_key_and_the_fix(text, message, load_text):
    with pytest.raises(InputError, match=r"tune\.yaml: ") as raised:
        load_text(text)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    "args", [["--help"], ["tune", "--data", "mnist", "--set", "search.trails=3"]]
)
def test_help_and_config_errors_import_no_numerical_library(args):
    command = [sys.executable, "-X", "importtime", "-m", "fbeta_tuner", *args]
    process = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "fbeta_tuner.cli.main" in imported
    assert not imported & {"keras", "numpy", "optuna"}
    assert (
        process.returncode == 0
        if len(args) == 1
        else "--set: search.trails is not" in process.stderr
    )


def test_init_writes_a_config_whose_commented_space_is_valid(tmp_path, digits_npz):
    run_cli("init", "--data", digits_npz)
    head, space = (tmp_path / "tune.yaml").read_text().split("space:\n")
    write_file(tmp_path / "tune.yaml", f"{head}space:\n{space.replace('# ', '')}")
    plan = run_cli("tune", "tune.yaml", "--dry-run").stdout
    assert "397 test" in plan and "60 s" in plan
    assert {"learning_rate", "filters"} <= load_config("tune.yaml").space.keys()
    assert not (tmp_path / "results").exists()
    assert "exists" in run_cli("init", "--data", digits_npz, status=2).stderr


def test_init_does_not_replace_another_file_with_its_schema(tmp_path, digits_npz):
    path = write_file(tmp_path / SCHEMA_FILE, '{"title": "Other"}')
    assert SCHEMA_FILE in run_cli("init", "--data", digits_npz, status=2).stderr
    assert path.read_text() == '{"title": "Other"}'
    assert SCHEMA_MARKER in format_json_schema().encode()


def test_missing_extra_names_the_install_commands():
    require_extra("export", "ONNX export", "json")
    with pytest.raises(InputError, match=r'make install EXTRAS=export.*pip install "\.\[export]"'):
        require_extra("export", "ONNX export", "json", "missing_module")


def test_json_schema_accepts_the_examples_and_rejects_a_typo():
    contents = json.loads(format_json_schema())
    for example in (ROOT / "examples").glob("*.yaml"):
        jsonschema.validate(
            yaml.safe_load(example.read_text().replace("1e-3", "0.001").replace("2e-2", "0.02")),
            contents,
        )
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"objective": {"avrage": "macro"}}, contents)


@pytest.mark.parametrize(
    ("data", "guess"),
    [({}, "cnn"), ({"target": "y"}, "mlp"), ({"target": ["a", "b"], "path_column": "p"}, "cnn")],
)
def test_default_model_follows_the_data(data, guess):
    config = load_config({"data": data})
    assert config.model == guess
    assert [config.resolve_model(is_table).model for is_table in (False, True)] == ["cnn", "mlp"]


def test_space_of_the_default_model_is_checked_against_the_data(load_text):
    config = load_text("space: {units: ['64', 128]}")
    assert config.resolve_model(is_table=True).space["units"].domain == Choice((64, 128))
    with pytest.raises(InputError, match=r"space\.units is not a parameter of cnn"):
        config.resolve_model(is_table=False)


@pytest.mark.parametrize(("model", "is_table"), [("cnn", True), ("a/b", True), ("mlp", False)])
def test_model_for_another_kind_of_data_is_refused(model, is_table):
    with pytest.raises(InputError, match=f"model: {model} takes .*, but the data is"):
        load_config({"model": model}).resolve_model(is_table)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("{time: day, folds: 3}", "either folds .* or time"),
        ("{target: y, label_column: y}", "either target .* or label_column"),
        ("{target: [a, b], label_separator: ';'}", "label_separator applies to one label column"),
        ("{target: [a, a]}", "names a column twice"),
        ("{target: []}", "^[^\n]*data.target: [^\n]*$"),
    ],
)
def test_contradictory_data_settings_are_refused(data, message, load_text):
    with pytest.raises(InputError, match=message):
        load_text(f"data: {data}")


def test_floor_is_a_fraction_or_percentage_and_has_one_message(load_text):
    objective = load_text("objective: {min_recall: 90%, min_precision: {1: 0.5}}").objective
    assert (objective.min_recall, objective.min_precision) == (0.9, {"1": 0.5})
    for value in ("90", "{cat: 90}"):
        with pytest.raises(InputError, match=r"^[^\n]*min_recall: should be less than 1[^\n]*$"):
            load_text(f"objective: {{min_recall: {value}}}")


@pytest.mark.parametrize("separator", "|,;> ")
def test_symbol_is_taken_literally_on_the_command_line(separator, load_text):
    assert load_text("", f"data.label_separator={separator}").data.separator == separator


@pytest.mark.parametrize(
    ("text", "message"),
    [("data:\n  label_separator: |\n", "in quotes"), ('output: "\\U99999999"', "single quotes")],
)
def test_text_that_needs_other_quotes_is_explained(text, message, load_text):
    with pytest.raises(InputError, match=message):
        load_text(text)
