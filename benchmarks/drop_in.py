"""One keras-tuner script on three tables: stock with Keras's FBetaScore, and with ft.RandomSearch.

    python -m benchmarks.drop_in DATA_DIRECTORY

DATA_DIRECTORY holds adult.csv, hypothyroid.csv and yeast.csv, each with a `split` column. Both
variants train the same candidates from the same seeds, with balanced class weights for two classes.
Each search is a process of its own, and its times include imports and predicting the test set.
Prints one JSON line for each search, one with the medians of each table, and one with the totals.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TARGET_PATTERNS = {"adult": "target", "hypothyroid": "target", "yeast": r"Class\d+"}
VARIANTS = ("stock", "drop-in")
BETA, TRIAL_COUNT, EPOCH_COUNT, BATCH_SIZE = 2.0, 6, 8, 128


def load_table(path):
    """Return standardized features, 0/1 label columns, and the mask of test rows."""
    import pandas as pd

    table = pd.read_csv(path)
    is_test = (table.pop("split") == "test").to_numpy()
    targets = table.filter(regex=f"^(?:{TARGET_PATTERNS[path.stem]})$")
    features = pd.get_dummies(table.drop(columns=targets.columns), dummy_na=True, dtype="float32")
    features = (features - features[~is_test].mean()) / features[~is_test].std().replace(0, 1)
    if targets.shape[1] == 1:
        targets = targets == targets.iloc[:, 0].value_counts().idxmin()
    return features.fillna(0).to_numpy("float32"), targets.to_numpy("float32"), is_test


def run_search(path, variant, seed):
    """The script under test. Returns its test score and the time of `search` alone."""
    import keras
    import numpy as np
    from sklearn.metrics import fbeta_score
    from sklearn.model_selection import train_test_split

    features, labels, is_test = load_table(path)
    is_multilabel = labels.shape[1] > 1
    x, x_val, y, y_val = train_test_split(
        features[~is_test],
        labels[~is_test],
        test_size=0.2,
        stratify=labels[~is_test, 0],
        random_state=seed,
    )
    counts = np.bincount(y[:, 0].astype(int))
    class_weight = None if is_multilabel else dict(enumerate(counts.mean() / counts))

    if variant == "stock":
        import keras_tuner as kt

        objective = kt.Objective("val_fbeta", "max")
    else:
        import fbeta_tuner as kt

        objective = kt.FBeta(BETA, multilabel=is_multilabel)

    def build_model(hp):
        keras.utils.set_random_seed(seed)
        model = keras.Sequential([keras.Input(x.shape[1:])])
        for _ in range(hp.Int("layers", 1, 3)):
            model.add(keras.layers.Dense(hp.Choice("units", [64, 128, 256]), activation="relu"))
            model.add(keras.layers.Dropout(hp.Float("dropout", 0.0, 0.5)))
        model.add(keras.layers.Dense(y.shape[1], activation="sigmoid"))
        model.compile(
            keras.optimizers.Adam(hp.Float("learning_rate", 1e-4, 1e-2, sampling="log")),
            "binary_crossentropy",
            metrics=[keras.metrics.FBetaScore("macro", BETA, 0.5, name="fbeta")],
        )
        return model

    with tempfile.TemporaryDirectory() as directory:
        # keras-tuner adds 1 to its seed for each value, and takes 0 as no seed.
        tuner = kt.RandomSearch(
            build_model, objective, TRIAL_COUNT, seed=1000 * seed + 1, directory=directory
        )
        start_time = time.monotonic()
        tuner.search(
            x,
            y,
            validation_data=(x_val, y_val),
            epochs=EPOCH_COUNT,
            batch_size=BATCH_SIZE,
            class_weight=class_weight,
            verbose=0,
        )
        search_seconds = time.monotonic() - start_time
        y_pred = tuner.get_best_models()[0].predict(features[is_test], 1024, verbose=0) > 0.5

    def compute_score(y_pred):
        average = "macro" if is_multilabel else "binary"
        return fbeta_score(labels[is_test], y_pred, beta=BETA, average=average, zero_division=0)

    return {
        "test_fbeta": compute_score(y_pred),
        "baseline_fbeta": compute_score(np.ones_like(y_pred)),  # flagging everything is best here
        "search_seconds": search_seconds,
    }


def measure_process(path, variant, seed):
    """Run one search in a new process, and add its wall time and CPU time to its result."""

    def get_cpu_seconds():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    command = [sys.executable, "-m", "benchmarks.drop_in", path, "--variant", variant]
    start_time, start_cpu_seconds = time.monotonic(), get_cpu_seconds()
    process = subprocess.run(
        [*command, "--seeds", str(seed)],
        stdout=subprocess.PIPE,
        check=True,
        env=os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3", "PYTHONWARNINGS": "ignore"},
    )
    return json.loads(process.stdout.splitlines()[-1]) | {
        "wall_seconds": time.monotonic() - start_time,
        "cpu_seconds": get_cpu_seconds() - start_cpu_seconds,
    }


def print_record(**fields):
    rounded = {k: round(v, 4) if isinstance(v, float) else v for k, v in fields.items()}
    print(json.dumps(rounded), flush=True)


def compare_variants(path, seeds):
    """Print each search on one table, and return the comparison of their medians."""
    results = {variant: [] for variant in VARIANTS}
    for seed in seeds:
        for variant in VARIANTS[:: -1 if seed % 2 else 1]:  # neither always runs first
            results[variant].append(measure_process(path, variant, seed))
            print_record(data=path.stem, variant=variant, seed=seed, **results[variant][-1])
    stock, drop_in = (
        {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        for runs in results.values()
    )
    return {
        "stock_fbeta": stock["test_fbeta"],
        "drop_in_fbeta": drop_in["test_fbeta"],
        "baseline_fbeta": stock["baseline_fbeta"],
        "gain": drop_in["test_fbeta"] - stock["test_fbeta"],
    } | {
        f"{name}_ratio": drop_in[f"{name}_seconds"] / stock[f"{name}_seconds"]
        for name in ("wall", "search", "cpu")
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path, help="the data directory, or with --variant one table")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--variant", choices=VARIANTS, help="run one search in this process")
    args = parser.parse_args()
    if args.variant:
        print_record(**run_search(args.data, args.variant, args.seeds[0]))
        return
    comparisons = []
    for name in TARGET_PATTERNS:
        comparisons.append(compare_variants(args.data / f"{name}.csv", args.seeds))
        print_record(data=name, seeds=args.seeds, **comparisons[-1])
    print_record(
        mean_gain=statistics.fmean(comparison["gain"] for comparison in comparisons),
        min_gain=min(comparison["gain"] for comparison in comparisons),
        max_wall_ratio=max(comparison["wall_ratio"] for comparison in comparisons),
        is_above_baselines=all(c["drop_in_fbeta"] > c["baseline_fbeta"] for c in comparisons),
    )


if __name__ == "__main__":
    main()
