"""Run the product and the peer one after the other, then print the tables and draw the plot.

Finished measurements are kept in the results file, so a run can be stopped and continued.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.peers import run_peer
from benchmarks.product import read_class_directories, run_product
from benchmarks.summary import format_tables, write_plot

THREE_SEEDS = (0, 1, 2)
ENGINES = ("optuna", "keras-tuner")
POOR_DEFAULT = {
    "space.learning_rate": {"min": 1e-5, "max": 3e-2, "log": True, "default": 3e-5},
    "space.optimizer": {"values": ["muon", "adamw"], "default": "adamw"},
}
RELEASE = "0.1.0"  # variants with this prefix run the checkout that --release names
COMPARISON = ("optuna", RELEASE, "default alone")
UNEVEN_COMPARISON = (*COMPARISON, "optuna-tpe --balanced")
# Each variant's settings.
VARIANTS = {
    "optuna": {},
    "jax": {},
    "keras-tuner": {"search.engine": "keras-tuner"},
    "peers' model": {"model": f"{Path(__file__).parent / 'peer_model.py'}:build"},
    "dinov2-small": {"model": "facebook/dinov2-small"},
    "random": {"search.algorithm": "random"},
    RELEASE: {},
    f"{RELEASE}, dinov2-small": {"model": "facebook/dinov2-small"},
    "default alone": {"search.trials": 1},
    "poor default": POOR_DEFAULT,
    "poor default, random": POOR_DEFAULT | {"search.algorithm": "random"},
    "poor default alone": POOR_DEFAULT | {"search.trials": 1},
}
ABLATIONS = [
    "optuna",
    "peers' model",
    "random",
    "default alone",
    "poor default",
    "poor default, random",
    "poor default alone",
]
# For each data set: (variant or peer, seconds, seeds).
PLAN = {
    "mnist": [
        *[(engine, 12, THREE_SEEDS) for engine in ENGINES],
        ("peers' model", 60, THREE_SEEDS),
        *[(name, 240, THREE_SEEDS) for name in ("optuna", RELEASE, "no-search")],
    ],
    "fashion": [*[(engine, 24, THREE_SEEDS) for engine in ENGINES], ("optuna-tpe", 240, (0,))],
    "fashion_long_tail": [(name, 120, THREE_SEEDS) for name in UNEVEN_COMPARISON],
    "trashnet": [
        *[(name, 240, THREE_SEEDS) for name in UNEVEN_COMPARISON],
        *[(name, 300, THREE_SEEDS) for name in ("dinov2-small", f"{RELEASE}, dinov2-small")],
    ],
    "cifar10": [(name, 240, THREE_SEEDS) for name in (*COMPARISON, "no-search")],
    "cifar10_long_tail": [(name, 240, THREE_SEEDS) for name in UNEVEN_COMPARISON],
}
DEFAULT_PLAN = [("optuna", 24, (0,)), ("optuna", 240, (0,)), ("no-search", 240, (0,))]
QUICK_PLAN = [("optuna", 20, (0,)), ("no-search", 20, (0,))]
ABLATION_PLAN = [(variant, 40, THREE_SEEDS) for variant in ABLATIONS]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data",
        nargs="*",
        type=Path,
        help=".npz files with a test set, or directories with train and test",
    )
    parser.add_argument(
        "--peer", type=Path, help="the peer script; without it, only the product runs"
    )
    parser.add_argument("--release", type=Path, help="a checkout of commit 65dfc7b")
    parser.add_argument("--results", type=Path, default="results/benchmark.json")
    parser.add_argument("--quick", action="store_true", help="20 s for each side, one seed")
    parser.add_argument("--ablations", action="store_true", help="compare with simpler searches")
    parser.add_argument(
        "--only", default="", help="a regular expression for data/name/seconds/seed"
    )
    args = parser.parse_args()
    if args.quick:
        args.results = args.results.with_stem(f"{args.results.stem}-quick")
    args.results.parent.mkdir(parents=True, exist_ok=True)
    results = json.loads(args.results.read_text()) if args.results.exists() else {}
    for data in args.data:
        plan = ABLATION_PLAN if args.ablations else PLAN.get(data.stem, DEFAULT_PLAN)
        for name, seconds, seeds in QUICK_PLAN if args.quick else plan:
            for seed in seeds:
                key = f"{data.stem}/{name}/{seconds}/{seed}"
                if (
                    key not in results
                    and re.search(args.only, key)
                    and (name in VARIANTS or args.peer)
                    and (args.release or not name.startswith(RELEASE))
                ):
                    results[key] = run_measurement(
                        data, name, seconds, seed, args.peer, args.release
                    )
                    lines = (
                        f"{json.dumps(k)}: {json.dumps(v)}" for k, v in sorted(results.items())
                    )
                    args.results.write_text("{\n" + ",\n".join(lines) + "\n}\n")
                    print(
                        key,
                        {k: v for k, v in results[key].items() if k != "trace"},
                        file=sys.stderr,
                    )
    print(format_tables(results))
    write_plot(results, args.results.with_suffix(".png"))


def run_measurement(data, name, seconds, seed, peer, release):
    subprocess.run(
        [sys.executable, "-c", "import keras_tuner, optuna, sklearn.metrics"], capture_output=True
    )  # warm disk cache
    if name in VARIANTS:
        checkout = release if name.startswith(RELEASE) else Path(__file__).parents[1]
        backend = "jax" if name == "jax" else "tensorflow"
        return run_product(data, seconds, seed, VARIANTS[name], backend, checkout)
    with tempfile.TemporaryDirectory() as directory:
        return run_peer(
            peer, name, _convert_to_npz(data, Path(directory) / "data.npz"), seconds, seed
        )


def _convert_to_npz(data, path):
    """The peer reads only .npz, so it gets photos at 64x64, with the decoding free of charge."""
    if data.is_dir():
        (x, y), (x_test, y_test) = (
            read_class_directories(data, subset, (64, 64)) for subset in ("train", "test")
        )
        y, y_test = (np.searchsorted(np.unique(y), labels) for labels in (y, y_test))
        np.savez(path, x_train=x, y_train=y, x_test=x_test, y_test=y_test)
    return path if data.is_dir() else data


if __name__ == "__main__":
    main()
