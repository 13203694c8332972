import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fbeta_tuner import tune
from tests.helpers import QUICK, load_shuffled_digits, save_class_directories


@pytest.fixture
def run(completed_run):
    """A copy of `completed_run` that a test may modify."""
    return shutil.copytree(completed_run, Path("moved"))


@pytest.fixture(scope="session")
def private_run(tmp_path_factory):
    """A run on image files with recognizable names, some of them mislabelled or skipped."""
    root = tmp_path_factory.mktemp("private")
    source = save_class_directories(root / "scans", ["a", "b", "c"], 60)
    rng = np.random.default_rng(0)
    for index, path in enumerate(sorted(source.glob("*/*.png"))):
        label = rng.choice(["a", "b", "c"]) if index % 4 == 0 else path.parent.name
        path.rename(source / label / f"patient{index}.png")
    shutil.copy(next(source.glob("a/*.png")), source / "b" / "patient_conflict.png")
    (source / "a" / "patient_notes.docx").write_text("skipped")
    return tune({"search": QUICK | {"trials": 1, "epochs": 15}}, data=source, output=root / "run")


@pytest.fixture(scope="session")
def customers_csv(tmp_path_factory):
    """600 rows with a column of each type, missing values, and the rare target `churned`."""
    rng, row_count = np.random.default_rng(0), 600
    plans, spending = rng.choice(["basic", "plus", "<b>pro"], row_count), rng.normal(size=row_count)
    risks = 2 * (plans == "basic") - 2 * spending + rng.logistic(size=row_count)
    frame = pd.DataFrame(
        {
            "customer_id": [f"customer{index}" for index in range(row_count)],
            "spending": np.where(rng.random(row_count) < 0.05, np.nan, 50 + 10 * spending).round(2),
            "plan": plans,
            "has_contract": rng.random(row_count) < 0.5,
            "signup_date": np.datetime64("2024-01-01") + rng.integers(0, 400, row_count),
            "churned": np.where(risks > 2.5, "yes", "no"),
        }
    )
    path = tmp_path_factory.mktemp("table") / "customers.csv"
    frame.to_csv(path, index=False)
    return path


@pytest.fixture(scope="session")
def table_run(customers_csv):
    """A binary F2 run of the mlp on `customers_csv`, with 2 folds. Copy it before changing it."""
    config = {
        "data": {"source": str(customers_csv), "target": "churned", "folds": 2},
        "objective": {"beta": 2, "average": "binary", "pos_label": "yes"},
        "search": QUICK | {"trials": 1, "epochs": 20},
    }
    return tune(config, output=customers_csv.parent / "run")


@pytest.fixture(scope="session")
def multilabel_npz(tmp_path_factory):
    """900 digits as `x`, and as `y` whether each is even, above 5, and a seven."""
    images, digits = (array[:900] for array in load_shuffled_digits())
    labels = np.stack([digits % 2 == 0, digits > 5, digits == 7], axis=1).astype(np.uint8)
    path = tmp_path_factory.mktemp("multilabel") / "digits.npz"
    np.savez(path, x=images, y=labels, class_names=["even", "large", "seven"])
    return path


@pytest.fixture(scope="session")
def multilabel_run(multilabel_npz):
    """A macro F2 run on `multilabel_npz`. Its one network is a refit, so it has held_out.keras."""
    config = {
        "objective": {"beta": 2},
        "search": QUICK | {"trials": 1, "epochs": 10, "ensemble": False},
        "space": {"depth": 1, "filters": 8, "pooling": "flatten", "dense_units": 0, "shift": 0},
    }
    return tune(config, data=multilabel_npz, output=multilabel_npz.parent / "run")
