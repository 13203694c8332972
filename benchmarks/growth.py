"""How time, memory and disk grow: with the trials, with the data, and beside Keras's own loader."""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks.product import measure_command
from fbeta_tuner import open_run, tune
from fbeta_tuner.config.schema import DataConfig
from fbeta_tuner.data.dataset import load_dataset
from fbeta_tuner.utils.keras_import import import_keras


def measure_trials(data, directory):
    """500 short trials. Memory is the peak over the 80 trials up to each mark."""
    memory, seen, marks = [], set(), {}

    def record_usage(row):
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        if row["trial"] not in seen:
            seen.add(row["trial"])
            memory.append(sum(process.memory_full_info().pss for process in processes))
            if len(seen) in (50, 250, 500):
                disk = sum(file.stat().st_size for file in directory.iterdir() if file.is_file())
                marks[len(seen)] = (
                    f"{max(memory[-80:]) / 1e9:.2f} GB of memory, {disk / 1e6:.1f} MB of disk"
                )

    fixed = {"filters": 16, "depth": 3, "stride": 2, "dense_units": 128, "pooling": "flatten"}
    config = {"search": {"trials": 500, "epochs": 2}, "space": fixed}
    search = tune(
        config, data=data, output=directory, on_trial=record_usage, verbose=False
    ).summary["search"]
    print(
        marks, f"coordinator: {search['usage']['coordinating']:.1f} s of {search['seconds']:.0f} s"
    )


def measure_images(data, directory):
    """One epoch on the data, and on ten times as much: copies, each with a pixel changed."""
    arrays = dict(np.load(data))
    for times in (1, 10):
        grown = {key: np.concatenate([array] * times) for key, array in arrays.items()}
        for key in ("x_train", "x_test"):
            grown[key][:, 0, 0] = np.repeat(range(times), len(arrays[key]))
        np.savez(directory / "data.npz", **grown)
        command = [sys.executable, "-m", "fbeta_tuner", "tune", "--data", directory / "data.npz"]
        seconds, memory = measure_command(
            [
                *command,
                "--output",
                directory / str(times),
                "--set",
                "search.trials=1",
                "--set",
                "search.epochs=1",
            ]
        )
        print(f"{len(grown['y_train']):,} images: {seconds:.0f} s, {max(memory) / 1e9:.1f} GB")


def measure_throughput(data, directory):
    """Images a second, on a directory with train and test."""
    os.environ["FBETA_TUNER_CACHE"] = str(directory / "cache")
    run = open_run(
        tune(
            {"search": {"trials": 1, "epochs": 1}},
            data=data,
            output=directory / "run",
            verbose=False,
        )
    )
    keras, model, source = import_keras(), run.predictor.model, data / "train"
    count, size = len(list(source.glob("*/*"))), model.input_shape[1:3]

    def load_with_keras():
        return keras.utils.image_dataset_from_directory(
            source, image_size=size, shuffle=False, verbose=False
        )

    for name, action in {
        "load, ours": lambda: load_dataset(DataConfig(source=str(source), size=size)),
        "load, ours, cached": lambda: load_dataset(DataConfig(source=str(source), size=size)),
        "load, image_dataset_from_directory": lambda: list(load_with_keras()),
        "predict, ours": lambda: run.predict(source),
        "predict, that loader and model.predict": lambda: model.predict(
            load_with_keras(), verbose=0
        ),
    }.items():
        started = time.perf_counter()
        action()
        print(f"{name}: {count / (time.perf_counter() - started):,.0f} images a second")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subject", choices=["trials", "images", "throughput"])
    parser.add_argument("data", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        globals()[f"measure_{args.subject}"](args.data, Path(scratch))
