"""Run the product and its peers on tables and multi-label images, one process at a time.

Prints a JSON line for each measurement, and then one for each median over the seeds. The score is
test F2: binary for the rarer of two classes, and otherwise macro.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import fbeta_score

from benchmarks.product import measure_command
from fbeta_tuner import load_best, open_run

PRODUCT = "fbeta-tuner"
IMAGE_PEER = "sigmoid-cnn"
# For each file suffix: (the product or a peer, seconds).
PLANS = {
    ".csv": [(PRODUCT, 60), ("lightgbm-optuna", 60), ("kt-hyperband", 60), (PRODUCT, 15)],
    ".npz": [(PRODUCT, 120), (IMAGE_PEER, 120)],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data",
        nargs="+",
        type=Path,
        help="CSV files with a split column, or .npz files with multi-hot labels and a test set",
    )
    parser.add_argument("--peer", type=Path, help="the table peer script, which needs lightgbm")
    parser.add_argument(
        "--target", default=r"target|Class\d+", help="a regular expression for the target columns"
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--seconds", type=float, help="replaces every budget")
    parser.add_argument("--only", default="", help="a regular expression for data/name/seconds")
    args = parser.parse_args()
    medians = []
    for path in args.data:
        for name, seconds in dict.fromkeys((n, args.seconds or s) for n, s in PLANS[path.suffix]):
            is_available = name in (PRODUCT, IMAGE_PEER) or args.peer
            if not (is_available and re.search(args.only, f"{path.stem}/{name}/{seconds:g}")):
                continue
            key, scores = {"data": path.stem, "name": name, "budget": seconds}, []
            for seed in args.seeds:
                if name == PRODUCT:
                    result = run_product(path, args.target, seconds, seed)
                else:
                    result = run_peer(args.peer, name, path, args.target, seconds, seed)
                scores.append(result["test"])
                print(json.dumps(key | {"seed": seed} | result), flush=True)
            medians.append(key | {"median_test": round(statistics.median(scores), 4)})
    print("\n".join(map(json.dumps, medians)))


def run_peer(script, name, path, target_pattern, seconds, seed):
    if name == IMAGE_PEER:
        arguments = [Path(__file__).with_name("multilabel_peer.py"), path]
    else:
        arguments = [script, name, path, "--target", target_pattern]
    command = [sys.executable, *arguments, "--seconds", str(seconds), "--seed", str(seed)]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1])


def run_product(path, target_pattern, seconds, seed):
    """Tune as a whole process, then score the saved model on the test rows with scikit-learn."""
    x_test, y_test, settings = load_test_set(path, target_pattern)
    settings |= {"objective.beta": 2, "search.seconds": seconds, "search.seed": seed}
    with tempfile.TemporaryDirectory() as directory:
        run = Path(directory) / "run"
        command = [sys.executable, "-m", "fbeta_tuner", "tune", "--data", path, "--output", run]
        for key, value in settings.items():
            command += ["--set", f"{key}={json.dumps(value)}"]
        wall, memory = measure_command(command, os.environ | {"FBETA_TUNER_CACHE": directory})
        model, summary = load_best(run), open_run(run).summary
        scores = model.predict(x_test, 256, verbose=0)
    y_pred = scores >= 0.5 if y_test.ndim == 2 else np.array(model.class_names)[scores.argmax(1)]
    pos_label = settings.get("objective.pos_label")
    labels = None if pos_label is None else [pos_label]
    score = fbeta_score(y_test, y_pred, beta=2, labels=labels, average="macro", zero_division=0)
    return {
        "seconds": round(wall, 1),
        "gb": round(max(memory) / 1e9, 2),
        "test": round(score, 4),
        "val": round(summary["val_fbeta"], 4),
        "trials": summary["search"]["trials"],
        "calibration_error": round(summary["test"]["calibration_error"], 4),
    }


def load_test_set(path, target_pattern):
    """Return the test inputs and labels, and the settings that describe the task."""
    if path.suffix == ".npz":
        with np.load(path) as data:
            return data["x_test"].reshape(*data["x_test"].shape[:3], -1), data["y_test"], {}
    table = pd.read_csv(path)
    test = table[table["split"] == "test"]
    targets = [name for name in table if re.fullmatch(target_pattern, name)]
    if len(targets) > 1:
        return test, test[targets].to_numpy().astype(int), {"data.target": targets}
    settings, classes = {"data.target": targets[0]}, table[targets[0]].value_counts().index.tolist()
    if len(classes) == 2:
        settings |= {"objective.average": "binary", "objective.pos_label": classes[1]}
    return test, test[targets[0]].to_numpy(), settings


if __name__ == "__main__":
    main()
