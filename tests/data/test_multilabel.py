from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fbeta_tuner import InputError
from fbeta_tuner.data.multilabel import check_single_labels
from fbeta_tuner.data.source import TEST, TRAIN, VALIDATION
from tests.data.helpers import join_notes, load_arrays, load_source, load_split, save_tree
from tests.helpers import make_random_images

EXPECTED = [[1, 1, 0], [0, 1, 0], [0, 0, 0], [1, 0, 1]]


def load_manifest(header, cells, **settings):
    save_tree("images", root=".", count=len(cells))
    rows = "".join(f"images/{index}.png,{cell}\n" for index, cell in enumerate(cells))
    Path("m.csv").write_text(f"{header}\n{rows}")
    return load_source("m.csv", **settings)


@pytest.mark.parametrize(
    ("separator", "cells"),
    [
        ("|", ["cat|dog", "dog", "", "fox | cat|cat|"]),
        (" ", ["cat  dog", "dog", "", "fox cat"]),
        (",", ["\"['cat', 'dog']\"", "['dog']", "[]", '"fox,cat"']),
    ],
)
def test_label_cells_become_multi_hot_rows(separator, cells):
    data = load_manifest("path,tags", cells, label_separator=separator)
    assert data.classes == ("cat", "dog", "fox") and data.labels.tolist() == EXPECTED
    assert data.labels.dtype == np.uint8 and data.get_label_name(3) == "cat|fox"
    assert "negative for all: 1 of 4" in join_notes(data)


def test_target_columns_of_a_manifest_are_labels():
    cells = ["0,1.0,TRUE", "0,0,yes", "no,0,0E+00", "1,1,false"]
    data = load_manifest("filename,Fox,cat,dog", cells, target=["cat", "dog", "fox"])
    assert data.paths and data.classes == ("cat", "dog", "fox")
    assert data.labels.tolist() == EXPECTED
    with pytest.raises(InputError, match=r"line 3: the target column 'dog' must hold 0 or 1.*'2'"):
        load_manifest("filename,cat,dog", ["1,0", "0,2"], target=["cat", "dog"])
    with pytest.raises(InputError, match=r"set data\.target"):
        load_manifest("filename,cat,dog", ["1,0", "0,1"])


@pytest.mark.parametrize(
    ("cells", "settings", "separator"),
    [
        (["cat|dog", "dog", "cat"], {}, "|"),
        (["cat;dog", "dog", "", "cat"], {}, ";"),
        (["a b", "a c", "b c", "a", "b", "c"], {}, " "),
        (["cat;dog", "dog", "cat"], {"label_separator": "|"}, ";"),
    ],
)
def test_undeclared_separator_is_named(cells, settings, separator):
    with pytest.raises(InputError, match=rf'data\.label_separator to "[{separator}]"'):
        load_manifest("path,label", cells, **settings)


def test_combinations_are_classes_on_request():
    data = load_manifest("path,label", ["cat|dog", "dog", "cat"], label_separator="none")
    assert data.classes == ("cat", "cat|dog", "dog") and not data.is_multilabel


@pytest.mark.parametrize(
    "labels",
    [
        ["apple", "pie", "apple pie"],
        [f"{color} {shape}" for color in ("red", "green", "blue") for shape in "ABCDEFGH"],
        ["tench, Tinca tinca", "goldfish, Carassius auratus", "T-shirt/top"],
    ],
)
def test_ordinary_class_names_are_not_multi_label(labels):
    assert check_single_labels(labels) is None


def test_arrays_are_multi_label_unless_every_subset_is_one_hot():
    images, one_hot = make_random_images(4), np.eye(3)[[0, 1, 2, 0]]
    assert load_arrays(((images, one_hot), (images, one_hot))).labels.tolist() == [0, 1, 2, 0] * 2
    data = load_arrays(((images, np.array(EXPECTED, bool)), (images, one_hot)))
    assert data.labels.tolist() == EXPECTED + one_hot.tolist() and data.classes == (0, 1, 2)
    np.savez("test.npz", x=images, y=one_hot)
    assert load_arrays((images, EXPECTED), test="test.npz").fingerprint == data.fingerprint


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"y": np.array(EXPECTED) * [1, 1, 0]}, r"no training row is labelled 2"),
        ({"y": EXPECTED, "class_names": ["a", "b"]}, "each of the 3 label columns"),
        ({"y": EXPECTED, "x_test": make_random_images(1), "y_test": [[1, 1]]}, "same columns"),
    ],
)
def test_invalid_multi_hot_arrays_are_refused(arrays, message):
    with pytest.raises(InputError, match=message):
        load_arrays({"x": make_random_images(4)} | arrays)


@pytest.mark.parametrize("group_size", [1, 3])
@given(st.integers(0, 99))
def test_rare_labels_reach_every_subset(group_size, seed):
    rng = np.random.default_rng(seed)
    labels = rng.random((300, 8)) < [0.5, 0.4, 0.3, 0.3, 0.2, 0, 0, 0]
    for label, count in ((5, 3), (6, 3), (7, 1)):
        labels[3 * rng.choice(100, count, replace=False), label] = True
    groups = np.arange(300) // group_size
    arrays = {"x": make_random_images(300), "y": labels, "groups": groups}
    data, split = load_split(arrays, seed)
    counts = np.array([data.count_classes(split.subsets == s) for s in (TRAIN, VALIDATION, TEST)])
    assert counts[:, :7].all() and counts[:, 7].tolist() == [1, 0, 0]
    assert counts[TEST, :5] / labels[:, :5].sum(axis=0) == pytest.approx([0.2] * 5, abs=0.03)
    assert (split.subsets == split.subsets[groups * group_size]).all()
    assert "The test set has no images of [7]" in join_notes(split)
