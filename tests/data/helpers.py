from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from fbeta_tuner.config.schema import DataConfig
from fbeta_tuner.data.dataset import load_dataset
from fbeta_tuner.data.loading import DatasetLoader


def load_source(source, **settings):
    return load_dataset(DataConfig(source=str(source), **settings))


def load_arrays(data, **settings):
    return load_dataset(DataConfig(**settings), data)


def save_image(path, values, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(values).save(path, **options)
    return Path(path)


def save_tree(*directories, root="d", count=2):
    """Write `count` distinct images into each directory, and return the root."""
    rng = np.random.default_rng(0)
    for directory in directories:
        for index in range(count):
            save_image(f"{root}/{directory}/{index}.png", rng.integers(0, 256, (4, 4), np.uint8))
    return Path(root)


def join_notes(data):
    return "\n".join(data.notes)


def load_split(data, seed=0, pinned=None, **settings):
    return DatasetLoader(DataConfig(**settings), data).load(seed, pinned=pinned)


def make_table(row_count, seed=0):
    """Return a DataFrame with the features amount and city, and the binary target y."""
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "amount": rng.random(row_count),
            "city": rng.choice(["Bern", "Oslo", "Riga", "Rome"], row_count),
            "y": (rng.random(row_count) < 0.3).astype(int),
        }
    )
