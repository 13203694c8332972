"""Measure the GPU targets through the whole `fbeta-tuner tune` command.

    python -m benchmarks.gpu DATA_DIRECTORY [--rows mnist-30 rate] [--seeds 0 1 2] [--peer peer.py]

DATA_DIRECTORY contains mnist.npz, cifar10.npz and cifar10_long_tail.npz. Each run starts with an
empty cache, so compilation is part of its time. One JSON line is printed for each run, and then
one for each row's median.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.peers import run_peer
from benchmarks.product import measure_command
from fbeta_tuner.results.run_directory import RunDirectory

# 243,000 weights, with augmentation.
RATE_SPACE = {
    "depth": 3,
    "filters": 32,
    "kernel_size": 5,
    "stride": 2,
    "residual_blocks": 0,
    "pooling": "flatten",
    "dense_units": 128,
    "batch_size": 512,
    "shift": 0.05,
    "rotation": 10,
    "erase": 0.3,
}


@dataclass(frozen=True)
class Row:
    """`targets` maps a field of `run_tune`'s result to its minimum."""

    file_name: str
    seconds: float
    targets: dict[str, float]
    space: dict[str, object] = field(default_factory=dict)


ROWS = {
    "mnist-30": Row("mnist.npz", 30, {"test_fbeta": 0.996}),
    "mnist-60": Row("mnist.npz", 60, {"test_fbeta": 0.997, "trials": 50}),
    "rate": Row("mnist.npz", 30, {"images_per_second": 600_000}, RATE_SPACE),
    "cifar10": Row("cifar10.npz", 120, {"test_fbeta": 0.945}),
    "cifar10-lt": Row("cifar10_long_tail.npz", 300, {"test_accuracy": 0.85}),
}


def run_tune(row: Row, data_directory: Path, seed: int, overrides: list[str]) -> dict:
    """Run one search for macro F2 on the GPU, and return its measurements."""
    settings = {"objective.beta": 2, "search.device": "gpu"}
    settings |= {"search.seconds": row.seconds, "search.seed": seed}
    settings |= {f"space.{name}": value for name, value in row.space.items()}
    with tempfile.TemporaryDirectory() as directory:
        run = Path(directory, "run")
        command = [sys.executable, "-m", "fbeta_tuner", "tune", "--output", run]
        command += ["--data", data_directory / row.file_name]
        for setting in [*(f"{key}={value}" for key, value in settings.items()), *overrides]:
            command += ["--set", setting]
        seconds, _ = measure_command(command, os.environ | {"FBETA_TUNER_CACHE": directory})
        summary = json.loads((run / "summary.json").read_text())
        with RunDirectory(run).open_for_reading() as storage:
            timings = storage.load_state().trials[summary["best"]["trial"]].timings
    test = summary["test"]
    correct_count = sum(scores["recall"] * scores["support"] for scores in test["classes"])
    return {
        "seconds": round(seconds, 1),
        "test_fbeta": round(test["sklearn_fbeta"], 5),
        "test_accuracy": round(correct_count / test["images"], 5),
        "val_fbeta": round(summary["val_fbeta"], 5),
        "trials": summary["search"]["trials"],
        "images_per_second": round(timings.example_count / timings.training_seconds),
        "parameters": summary["model"]["parameters"],
        "device": summary["device_name"],
        "backend": summary["backend"],
        "best": summary["best"],
        "usage": summary["search"]["usage"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--peer", type=Path, help="a peer script, run with the same budget")
    parser.add_argument("--peer-names", nargs="+", default=["no-search", "optuna-tpe"])
    args = parser.parse_args()
    for name in args.rows:
        row, results = ROWS[name], []
        for seed in args.seeds:
            results.append(run_tune(row, args.data_directory, seed, args.set))
            print(json.dumps({"row": name, "seed": seed} | results[-1]), flush=True)
            for peer in args.peer_names if args.peer and not row.space else ():
                data = args.data_directory / row.file_name
                trace = run_peer(args.peer, peer, data, row.seconds, seed)
                print(json.dumps({"row": name, "seed": seed, "peer": peer} | trace), flush=True)
        keys = ("seconds", *row.targets)
        medians = {key: statistics.median(result[key] for result in results) for key in keys}
        print(json.dumps({"row": name, "medians": medians, "targets": row.targets}), flush=True)


if __name__ == "__main__":
    main()
