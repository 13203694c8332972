"""Run fbeta-tuner as a whole process, and score what it saved without its help."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from PIL import Image
from sklearn.metrics import fbeta_score

from fbeta_tuner.results.run_directory import RunDirectory
from fbeta_tuner.utils.keras_import import import_keras


def run_product(
    data: Path, seconds: float, seed: int, settings: dict, backend: str, checkout: Path
) -> dict:
    """The cache starts empty, so decoding and embedding are part of the time."""
    with tempfile.TemporaryDirectory() as directory:
        run = Path(directory) / "run"
        command = [
            sys.executable,
            "-P",
            "-m",
            "fbeta_tuner",
            "tune",
            "--data",
            data,
            "--output",
            run,
        ]
        settings = {"objective.beta": 2, "search.seconds": seconds, "search.seed": seed} | settings
        for key, value in settings.items():
            command += ["--set", f"{key}={json.dumps(value)}"]
        variables = {"FBETA_TUNER_CACHE": directory, "KERAS_BACKEND": backend}
        variables["PYTHONPATH"] = str(checkout.resolve())
        wall, memory = measure_command(command, os.environ | variables)
        summary = json.loads((run / "summary.json").read_text())
        with RunDirectory(run).open_for_reading() as storage:
            trials = storage.load_state().trials
        results = sorted((job.end_time, job.score) for trial in trials for job in trial.history)
        search, (test, argmax) = summary["search"], _compute_test_scores(run, summary, data)
    return {
        "wall": round(wall, 1),
        "gb": round(max(memory) / 1e9, 2),
        "test": round(test, 5),
        "argmax": round(argmax, 5),
        "val": round(summary["rule"]["val_fbeta"], 5),
        "rule": summary["rule"]["kind"],
        "calibration_error": summary["test"].get("calibration_error"),
        "trials": search["trials"],
        "stepping": round(search["usage"]["stepping"] / search["workers"] / wall, 3),
        "trace": [
            [at, round(score, 5)]
            for i, (at, score) in enumerate(results)
            if all(score > s for _, s in results[:i])
        ],
    }


def measure_command(command: list, environment: dict | None = None) -> tuple[float, list[int]]:
    """The command's seconds, and the proportional set size of all its processes twice a second."""
    started, memory = time.monotonic(), []
    process = psutil.Popen(command, env=environment, stdout=subprocess.DEVNULL)
    while True:
        try:
            status = process.wait(0.5)
            break
        except psutil.TimeoutExpired:
            with suppress(psutil.Error):
                memory.append(
                    sum(p.memory_full_info().pss for p in (process, *process.children(True)))
                )
    if status:
        raise subprocess.CalledProcessError(status, command)
    return time.monotonic() - started, memory


def read_class_directories(
    root: Path, subset: str, size: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    files = sorted((root / subset).glob("*/*"))
    images = [
        Image.open(f).convert("RGB").resize(size[::-1], Image.Resampling.BILINEAR) for f in files
    ]
    return np.stack(images), np.array([file.parent.name for file in files])


def _compute_test_scores(run: Path, summary: dict, data: Path) -> tuple[float, float]:
    """With the decision rule, and with its offsets taken out again."""
    model = import_keras().saving.load_model(run / "best.keras")
    if data.is_dir():
        x, y = read_class_directories(data, "test", model.input_shape[1:3])
    else:
        x, y = (np.load(data)[key] for key in ("x_test", "y_test"))
    scores = model.predict(x.reshape(-1, *model.input_shape[1:]), 64, verbose=0)
    classes, plain = np.array(summary["classes"]), scores / np.exp(summary["rule"]["offsets"])
    return tuple(
        fbeta_score(y, classes[s.argmax(1)], beta=2, average="macro") for s in (scores, plain)
    )
