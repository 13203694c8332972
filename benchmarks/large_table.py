"""The time and peak memory of `tune` and `predict` on a synthetic Parquet table of 100 columns."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.product import measure_command


def write_table(path, row_count):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((row_count, 100), "float32")
    table = pd.DataFrame(x).add_prefix("column_")
    table["target"] = x[:, 0] * x[:, 1] + x[:, 2] + rng.standard_normal(row_count) > 2.5
    table.to_parquet(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        table, run, output = (Path(name, part) for part in ("t.parquet", "run", "predictions.csv"))
        write_table(table, args.rows)
        settings = ["--target", "target", "--set", "search.seconds=60"]
        for arguments in (
            ["tune", "--data", table, "--output", run, *settings],
            ["predict", run, table, "--output", output],
        ):
            seconds, memory = measure_command([sys.executable, "-m", "fbeta_tuner", *arguments])
            result = {"seconds": round(seconds, 1), "gb": round(max(memory) / 1e9, 2)}
            print(json.dumps({"command": arguments[0]} | result), flush=True)


if __name__ == "__main__":
    main()
