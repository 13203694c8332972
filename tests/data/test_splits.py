from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fbeta_tuner import InputError
from fbeta_tuner.config.schema import DataConfig
from fbeta_tuner.data.dataset import load_dataset
from fbeta_tuner.data.duplicates import find_duplicate_rows
from fbeta_tuner.data.source import TEST, TRAIN, UNUSED, VALIDATION
from fbeta_tuner.data.splits import create_split
from tests.data.helpers import load_source, save_tree
from tests.helpers import make_random_images

HELD_OUT = {"x_test": make_random_images(2, seed=9), "y_test": [0, 1]}


def split_arrays(arrays, seed=0, **settings):
    data = load_dataset(DataConfig(**settings), arrays)
    return data, create_split(data, DataConfig(**settings), seed)


def create_arrays(*counts):
    return {"x": make_random_images(sum(counts)), "y": np.repeat(range(len(counts)), counts)}


def test_split_is_stratified_and_seeded():
    data, first = split_arrays(create_arrays(80, 20) | HELD_OUT, validation=0.2)
    assert np.bincount(data.labels[first.get_rows(VALIDATION)]).tolist() == [16, 4]
    for seed, same in ((0, True), (1, False)):
        assert (
            split_arrays(create_arrays(80, 20) | HELD_OUT, seed, validation=0.2)[1].subsets
            == first.subsets
        ).all() == same


@given(st.lists(st.integers(3, 60), min_size=2, max_size=5), st.integers(0, 99))
def test_every_class_reaches_every_subset(counts, seed):
    data, split = split_arrays(create_arrays(*counts), seed, validation=0.2)
    for subset in (TRAIN, VALIDATION, TEST):
        assert set(data.labels[split.get_rows(subset)]) == set(range(len(counts)))


@pytest.mark.parametrize("folds", [None, 3])
@given(st.integers(0, 99))
def test_patients_stay_together(folds, seed):
    patients = np.repeat(range(10), 3)
    data, split = split_arrays(
        create_arrays(15, 15) | {"patient": patients}, seed, groups="patient", folds=folds
    )
    slots = split.subsets * 10 + split.folds
    assert all(len(set(slots[patients == p])) == 1 for p in range(10))
    assert len(set(slots)) >= 3
    assert all(set(data.labels[slots == slot]) == {0, 1} for slot in set(slots))


def test_groups_are_split_near_the_fractions():
    rng = np.random.default_rng(0)
    groups = rng.integers(0, 200, 2000)
    _, split = split_arrays(
        {"x": make_random_images(2000), "y": (groups % 10 == 0).astype(int), "groups": groups}
    )
    assert np.bincount(split.subsets) / 2000 == pytest.approx([0.64, 0.16, 0.2], abs=0.02)


@given(st.integers(0, 99))
def test_identical_images_stay_together(seed):
    _, split = split_arrays(
        {"x": np.tile(make_random_images(40), (2, 1, 1)), "y": np.arange(80) % 2}, seed
    )
    assert (split.subsets[:40] == split.subsets[40:]).all()


def test_duplicate_of_test_image_is_unused():
    arrays = create_arrays(20, 20)
    _, split = split_arrays(arrays | {"x_test": arrays["x"][[3, 30]], "y_test": [0, 1]})
    assert split.get_rows(UNUSED).tolist() == [3, 30]
    assert "2 images identical to test images" in split.notes[0]


def test_validation_path_is_used_as_given(tmp_path):
    np.savez("validation.npz", x=make_random_images(6, seed=5), y=[0, 1] * 3)
    data, split = split_arrays(create_arrays(20, 20), validation=str(tmp_path / "validation.npz"))
    assert (data.inputs[split.get_rows(VALIDATION)][..., 0] == make_random_images(6, seed=5)).all()


def test_validation_size_depends_on_rarest_class():
    assert len(split_arrays(create_arrays(6000, 6000) | HELD_OUT)[1].get_rows(VALIDATION)) == 1200
    assert len(split_arrays(create_arrays(6000, 100) | HELD_OUT)[1].get_rows(VALIDATION)) == 1220
    assert split_arrays(create_arrays(100, 6) | HELD_OUT)[1].fold_count == 5
    with pytest.raises(InputError, match=r"(?s)Add images, merge.*'1': 2 image"):
        split_arrays(create_arrays(100, 2))


@pytest.mark.parametrize("shape", [(1, 3), (3, 3), (4, 4)])
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_duplicates_match_exact_comparison(shape, dtype):
    images = (make_random_images(300, shape) > 230).astype(dtype)
    data = load_dataset(DataConfig(), (images, np.arange(300) % 2))
    _, first_rows, inverse = np.unique(images, axis=0, return_index=True, return_inverse=True)
    assert (find_duplicate_rows(data) == first_rows[inverse.ravel()]).all()


def test_conflicting_labels_are_left_out_and_named():
    root = save_tree("a", "b", count=20)
    (root / "b/copy.png").write_bytes((root / "a/3.png").read_bytes())
    data = load_source(root)
    split = create_split(data, DataConfig(), 0)
    assert [data.paths[row] for row in split.get_rows(UNUSED)] == [
        Path("d/a/3.png"),
        Path("d/b/copy.png"),
    ]
    assert split.notes[0] == "Left out 2 rows that give conflicting labels to 1 image."
    assert split.notes[0].details == ("a/3.png (a), b/copy.png (b)",)


def test_common_conflicts_are_refused_as_multi_label():
    arrays = create_arrays(30, 30)
    arrays["x"][30:45] = arrays["x"][:15]
    with pytest.raises(InputError, match=r"15 of 45 distinct images.*multi-label"):
        split_arrays(arrays)
