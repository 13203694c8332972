"""The arguments of the command line, and `init`."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fbeta_tuner.cli.parser import build_parser
from fbeta_tuner.config.loader import load_config
from fbeta_tuner.results.export.formats import FORMATS
from tests.helpers import run_cli


def list_commands():
    (subparsers,) = (
        a for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction)
    )
    return subparsers.choices


def test_every_argument_has_help_that_fits_80_columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    for name, command in list_commands().items():
        assert all(action.help for action in command._actions), name
        assert max(map(len, run_cli(name, "--help").stdout.splitlines())) <= 80, name
    assert f"{{{','.join(FORMATS)}}}" in run_cli("export", "--help").stdout


@pytest.mark.parametrize("values", [["90%"], ["0.9", "0.8"], ["a=0.9", "0.8"], ["a=0.9", "a=0.8"]])
def test_malformed_floor_is_refused(values):
    flags = [word for value in values for word in ("--min-recall", value)]
    assert "--min-recall" in run_cli("decide", "run", *flags, "--output", "new", status=2).stderr


@pytest.mark.parametrize("targets", [["no"], ["no", "b: #"]])
def test_init_keeps_the_given_settings_and_suggests_valid_ones_for_a_table(targets):
    rng = np.random.default_rng(0)
    columns = {"size\nmodel: cnn": rng.random(90), "kind": rng.choice(["x", "y"], 90)}
    columns |= {"when": pd.date_range("2024-01-01", periods=90)}
    pd.DataFrame(columns | {name: rng.integers(2, size=90) for name in targets}).to_csv(
        "table.csv", index=False
    )
    flags = [word for name in targets for word in ("--target", name)]
    run_cli("init", "--data", "table.csv", *flags, "--set", "objective.beta=2")
    config, text = load_config("tune.yaml"), Path("tune.yaml").read_text()
    assert list(config.data.target_columns) == targets
    assert (config.model, config.objective.beta) == ("mlp", 2)
    assert '# categorical: "kind"' in text and max(map(len, text.splitlines())) <= 80
    for key in ("exclude", "time", "min_recall", "learning_rate"):
        assert f"# {key}:" in text
        text = text.replace(f"# {key}:", f"{key}:")
    Path("tune.yaml").write_text(text)
    assert load_config("tune.yaml").data.time == "when"
