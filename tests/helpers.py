"""Real digits, small models, and the command line as a process."""

import csv
import functools
import io
import json
import subprocess
import sys
import textwrap
import time
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from fbeta_tuner.cli.main import main

ROOT = Path(__file__).parents[1]
COMMAND = [sys.executable, "-m", "fbeta_tuner"]
QUICK = {"trials": 2, "epochs": 6, "workers": 1}

DENSE = """
import keras

def build(params, shape, classes):
    return keras.Sequential([
        keras.Input(shape), keras.layers.Flatten(),
        keras.layers.Dense(params.get("units", 16), "relu"), keras.layers.Dense(classes),
    ])
"""


@functools.cache
def load_shuffled_digits():
    """scikit-learn's 1,797 handwritten digits of 8x8 pixels, shuffled."""
    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))
    return (x.reshape(-1, 8, 8) * 15).astype(np.uint8)[order], y[order]


def make_noisy_defects():
    """A rare class among noisy digits, so that there are mistakes to trade."""
    x, y = load_shuffled_digits()
    x = np.clip(x + np.random.default_rng(0).normal(0, 90, x.shape), 0, 255) / 255
    return x, np.where(y >= 8, "<b>defect", "=good")


def save_digits(path, **changes):
    x, y = load_shuffled_digits()
    arrays = {"x_train": x[:1400], "y_train": y[:1400], "x_test": x[1400:], "y_test": y[1400:]}
    np.savez(path, **arrays | changes)
    return path


def make_random_images(count, shape=(4, 4), seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, *shape), np.uint8)


def save_class_directories(root, names, each=12):
    """Digit i in the directory names[i], as 16x16 files."""
    x, y = load_shuffled_digits()
    for label, name in enumerate(names):
        (root / name).mkdir(parents=True)
        for i, image in enumerate(x[y == label][:each]):
            Image.fromarray(image).resize((16, 16)).save(root / name / f"{i}.png")
    return root


def write_file(path, text):
    path.write_text(textwrap.dedent(text))
    return path


def run_cli(*args, status=0):
    """Run a command in this process, which reuses the imports of the workers' fork server."""
    with redirect_stdout(io.StringIO()) as stdout, redirect_stderr(io.StringIO()) as stderr:
        try:
            actual = main(list(map(str, args)))
        except SystemExit as error:
            actual = error.code
    assert actual == status, stdout.getvalue() + stderr.getvalue()
    return subprocess.CompletedProcess(args, actual, stdout.getvalue(), stderr.getvalue())


def run_cli_process(*args, status=0, **options):
    process = subprocess.run([*COMMAND, *map(str, args)], capture_output=True, text=True, **options)
    assert process.returncode == status, process.stdout + process.stderr
    return process


def run_export_example(export, input_path):
    """Run an export's usage example on one file, and return the example's variables."""
    assert len(export.example.splitlines()) <= 10 and "fbeta" not in export.example
    variables = {}
    with mock.patch("sys.argv", ["", str(Path(input_path).absolute())]), chdir(export.path.parent):
        exec(export.example, variables)
    return variables


def build_search_args(**search):
    return [word for key, value in search.items() for word in ("--set", f"search.{key}={value}")]


def read_summary(run):
    return json.loads((Path(run) / "summary.json").read_text())


def read_csv_rows(path):
    if not Path(path).exists():
        return []
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result
