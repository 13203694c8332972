"""A warm start on 25% more data in a third of the time, beside a search from scratch.

python -m benchmarks.warm_start DATA.npz [--seconds 75]
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.product import measure_command

EARLIER_FRACTION = 0.8


def run_tune(data, output, seconds, *settings):
    command = [sys.executable, "-m", "fbeta_tuner", "tune", "--data", data, "--output", output]
    for setting in ("objective.beta=2", f"search.seconds={seconds}", *settings):
        command += ["--set", setting]
    wall, _ = measure_command(command)
    score = json.loads((output / "summary.json").read_text())["test"]["sklearn_fbeta"]
    print(json.dumps({"run": output.name, "seconds": round(wall, 1), "test": round(score, 4)}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="an .npz file with a test set")
    parser.add_argument("--seconds", type=float, default=75)
    args = parser.parse_args()
    arrays = dict(np.load(args.data))
    row_count = len(arrays["y_train"])
    rows = np.random.default_rng(0).permutation(row_count)[: round(EARLIER_FRACTION * row_count)]
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        earlier_rows = {key: arrays[key][rows] for key in ("x_train", "y_train")}
        np.savez(directory / "earlier.npz", **arrays | earlier_rows)
        run_tune(directory / "earlier.npz", directory / "earlier", args.seconds)
        run_tune(args.data, directory / "cold", args.seconds)
        setting = f"search.warm_start={directory / 'earlier'}"
        run_tune(args.data, directory / "warm", args.seconds / 3, setting)


if __name__ == "__main__":
    main()
