"""The examples and the manual's code."""

import re
import runpy
import shlex
import shutil

import numpy as np
import pytest

from fbeta_tuner.cli.main import build_parser
from fbeta_tuner.config.loader import load_config, parse_override
from fbeta_tuner.config.schema import Config
from tests.helpers import (
    ROOT,
    build_search_args,
    load_shuffled_digits,
    read_summary,
    run_cli,
    save_class_directories,
    write_file,
)

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def list_code_blocks(language):
    return [
        pytest.param(code, id=f"{page.stem}-{i}")
        for page in PAGES
        for i, code in enumerate(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S))
    ]


@pytest.mark.parametrize("code", list_code_blocks("python"))
def test_python_blocks_run(code, request, tmp_path):
    if "results/sample" in code:
        shutil.copytree(request.getfixturevalue("completed_run"), "results/sample")
    save_class_directories(tmp_path / "photos", ["cat", "dog"], each=20)
    exec(code, {"__name__": "__main__"})


@pytest.mark.parametrize("code", list_code_blocks("yaml"))
def test_yaml_blocks_are_valid(code, tmp_path):
    assert load_config(write_file(tmp_path / "tune.yaml", code)) != Config()


@pytest.mark.parametrize("code", list_code_blocks("console"))
def test_commands_are_valid(code):
    for command in re.findall(r"^\$ fbeta-tuner (.*)", code, re.M):
        args = build_parser().parse_args(shlex.split(command, comments=True))
        load_config(None, [parse_override(text) for text in getattr(args, "set", [])])


def test_every_setting_is_documented_and_every_link_resolves():
    reference = (ROOT / "docs/config.md").read_text()
    for section in ("data", "objective", "search"):
        assert all(f"`{section}.{key}`" in reference for key, _ in getattr(Config(), section))
    for page in PAGES:
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name}: {link}"


@pytest.mark.parametrize("name", ["stock_keras_tuner", "stock_optuna"])
@pytest.mark.slow
def test_stock_tuners_maximise_the_metric(name, capsys):
    runpy.run_path(str(ROOT / f"examples/{name}.py"))
    assert float(capsys.readouterr().out.rpartition("best val_fbeta:")[2]) > 0.6


@pytest.mark.slow
def test_custom_model_example_learns():
    assert (
        runpy.run_path(str(ROOT / "examples/custom_model.py"), run_name="__main__")["run"].summary[
            "test"
        ]["fbeta"]
        > 0.9
    )


@pytest.mark.parametrize(
    "config", sorted((ROOT / "examples").glob("*.yaml")), ids=lambda path: path.stem
)
@pytest.mark.slow
def test_example_configs_learn(config, digits_npz):
    source = load_config(config).data.source
    search = build_search_args(trials=1, epochs=2 if source == "mnist-5k" else 8, workers=1)
    replaced_data = ["--data", digits_npz] if source == "mnist" else []  # needs a download
    run_cli("tune", config, *replaced_data, "--output", "run", *search)
    summary = read_summary("run")
    is_digits = str(source).startswith("mnist")
    assert summary["test"]["fbeta"] > (0.9 if is_digits else summary["baseline"]["test_fbeta"])


@pytest.mark.parametrize(
    ("name", "budget", "min_gain"),
    [
        ("mnist", {"max_epochs": 1}, 0.3),
        ("rare_class", {"max_trials": 1, "epochs": 3}, 0.2),
        ("multilabel", {"max_trials": 1, "epochs": 5}, 0.02),
        ("optuna", {"max_trials": 2, "epochs": 3}, 0.2),
    ],
)
def test_drop_in_examples_beat_the_baseline(name, budget, min_gain, monkeypatch):
    x, y = load_shuffled_digits()
    x = np.pad(x.repeat(3, axis=1).repeat(3, axis=2), ((0, 0), (2, 2), (2, 2)))
    digits = (x[:1400], y[:1400]), (x[1400:], y[1400:])
    monkeypatch.setattr("keras.datasets.mnist.load_data", lambda: digits)
    run = runpy.run_path(str(ROOT / f"examples/drop_in_{name}.py"))["run_search"](**budget)
    assert run.summary["verified"]
    assert run.summary["test"]["fbeta"] > run.summary["baseline"]["test_fbeta"] + min_gain
