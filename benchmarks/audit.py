"""How many flipped labels `audit` ranks first, beside cleanlab on the same predictions.

    python -m benchmarks.audit --data DIRECTORY [--sets mnist adult] [--seconds 60]

DIRECTORY has mnist.npz, fashion_long_tail.npz and adult.csv. It needs `pip install cleanlab`.
"""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from cleanlab.rank import get_label_quality_scores

from fbeta_tuner import tune
from fbeta_tuner.api.label_audit.command import AuditRequest, run_audit
from fbeta_tuner.data.source import hide_progress

FLIPPED_FRACTION = 0.03
MNIST_ROW_COUNT = 5000
SET_NAMES = ("mnist", "fashion_long_tail", "adult")
CLEANLAB_METHODS = ("self_confidence", "normalized_margin")


def load_rows(directory: Path, name: str) -> tuple[Any, np.ndarray]:
    """Return the inputs and the class indices of a data set's training rows."""
    if name == "adult":
        frame = pd.read_csv(directory / "adult.csv").query("split == 'train'").drop(columns="split")
        return frame.iloc[:, :-1], pd.factorize(frame.iloc[:, -1])[0]
    with np.load(directory / f"{name}.npz") as arrays:
        rows = slice(MNIST_ROW_COUNT if name == "mnist" else None)
        return arrays["x_train"][rows], arrays["y_train"][rows].astype(int)


def flip_labels(labels: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Give random rows another class, uniformly. Return the new labels and those rows."""
    rng, class_count = np.random.default_rng(seed), labels.max() + 1
    rows = rng.choice(len(labels), round(FLIPPED_FRACTION * len(labels)), replace=False)
    flipped = labels.copy()
    flipped[rows] = (labels[rows] + rng.integers(1, class_count, len(rows))) % class_count
    return flipped, rows


def measure_audit(directory: Path, name: str, seconds: float, seed: int) -> dict[str, Any]:
    """Return the fraction of flipped rows among as many first rows of each ranking."""
    x, labels = load_rows(directory, name)
    labels, flipped_rows = flip_labels(labels, seed)
    with TemporaryDirectory() as scratch:
        # With one trial, the best candidate is the default one, however long it trains.
        config = {"search": {"trials": 1, "epochs": 2, "seed": seed, "refit": False}}
        run = tune(config, data=(x, labels), output=Path(scratch, "run"), verbose=False)
        start_time = time.monotonic()
        request = AuditRequest(run, data=(x, labels), seconds=seconds)
        result = run_audit(request, start_time, hide_progress)
        elapsed_seconds = time.monotonic() - start_time
    data, probabilities = result.data, result.predictions.probabilities
    rankings = {"audit": np.array([issue.row for issue in result.issues])} | {
        f"cleanlab {method}": get_label_quality_scores(
            data.labels, probabilities, method=method
        ).argsort()
        for method in CLEANLAB_METHODS
    }
    count = len(flipped_rows)
    return {"data": name, "rows": len(labels), "flipped": count, "seconds": elapsed_seconds} | {
        method: np.isin(data.source_indices[rows[:count]], flipped_rows).sum() / count
        for method, rows in rankings.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--sets", nargs="+", choices=SET_NAMES, default=SET_NAMES)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rows = [measure_audit(args.data, name, args.seconds, args.seed) for name in args.sets]
    print(pd.DataFrame(rows).to_string(index=False, float_format="{:.3f}".format))


if __name__ == "__main__":
    main()
