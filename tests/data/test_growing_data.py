"""Splits and row recognition when a data set gains rows, or a run meets new data."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fbeta_tuner import InputError
from fbeta_tuner.data.hashing import hash_images, mix_hashes, salt_hashes
from fbeta_tuner.data.row_hashes import NEW, RowHashes, create_row_hashes
from fbeta_tuner.data.source import TEST, TRAIN, UNUSED
from fbeta_tuner.results.source_data import load_labelled_data
from fbeta_tuner.storage.metadata import DataRecord
from tests.data.helpers import join_notes, load_split, make_table, save_image, save_tree
from tests.helpers import make_random_images

RNG = np.random.default_rng(0)
X, Y = make_random_images(2500, (4, 4)), RNG.choice(4, 2500, p=[0.5, 0.3, 0.15, 0.05])
KINDS = {
    "classes": {"x": X, "y": Y},
    "standardized": {"x": RNG.normal(size=X.shape), "y": Y},
    "groups": {"x": X, "y": Y, "groups": RNG.integers(0, 600, 2500)},
    "multilabel": {"x": X, "y": RNG.random((2500, 4)) < [0.5, 0.3, 0.1, 0.03]},
}


def take_rows(arrays, rows):
    return {key: array[rows] for key, array in arrays.items()}


def create_record(data, **settings):
    pixels = data.input_format.serialize()
    return DataRecord(settings, "", data.classes, pixels, {}, is_multilabel=data.is_multilabel)


def test_stored_hashes_never_change():
    hashes = hash_images(np.arange(4, dtype=np.uint8).reshape(1, 2, 2))
    assert hashes.tobytes().hex() == "054edec1d0211f62"  # the SHA-256 of 00 01 02 03
    assert salt_hashes(hashes, b"salt").tobytes().hex() == "68768eced0529ea2"
    assert mix_hashes(np.zeros(1, np.uint64), 0).tolist() == [0xE220A8397B1DCDAF]  # SplitMix64(0)


@pytest.mark.parametrize("kind", KINDS)
def test_few_rows_change_subset_when_data_grows_and_is_reordered(kind):
    _, old = load_split(take_rows(KINDS[kind], slice(2000)))
    _, new = load_split(take_rows(KINDS[kind], slice(None, None, -1)))
    is_test = new.subsets[::-1][:2000] == TEST
    assert np.mean(old.subsets[is_test] != TEST) < 0.12  # 0.8 for an independent split


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("settings", [{}, {"folds": 3}])
def test_pinned_rows_keep_their_subsets_and_folds(kind, settings):
    data, old = load_split(take_rows(KINDS[kind], slice(2000)), **settings)
    hashes = RowHashes.from_arrays(create_row_hashes(data, old).to_arrays())
    _, new = load_split(KINDS[kind], seed=1, pinned=hashes)
    assert (new.subsets[:2000] == old.subsets).all() and (new.folds[:2000] == old.folds).all()
    assert np.mean(new.subsets == TEST) == pytest.approx(0.2, abs=0.015)
    assert "2,000 images keep their subsets" in join_notes(new)


def test_pinned_training_row_is_left_out_if_a_new_group_links_it_to_a_test_row():
    arrays = take_rows(KINDS["classes"], slice(400))
    data, old = load_split(arrays)
    rows = [old.get_rows(TRAIN)[0], old.get_rows(TEST)[0]]
    groups = np.arange(400)
    groups[rows] = -1
    _, new = load_split(arrays | {"groups": groups}, pinned=create_row_hashes(data, old))
    assert np.flatnonzero(new.subsets != old.subsets).tolist() == rows[:1]
    assert new.subsets[rows].tolist() == [UNUSED, TEST]


def test_file_split_does_not_depend_on_the_image_size():
    root = str(save_tree("a", "b", count=20))
    splits = [load_split(None, source=root, size=size)[1] for size in (3, 4)]
    assert (splits[0].subsets == splits[1].subsets).all()


def test_images_are_recognized_in_another_source_and_dtype():
    data, split = load_split((X[:200] / 255, np.array(["b", "a"])[Y[:200] % 2]))
    hashes, record = create_row_hashes(data, split), create_record(data)
    for row in range(190, 210):
        save_image(f"new/b/{row}.png", X[row])
    for source in ("new", (X[190:210] / np.float32(255), np.ones(20, int))):
        new = load_labelled_data(record, source)
        assert new.labels.tolist() == [1] * 20 and (new.inputs[..., 0] == X[190:210]).all()
        matches = hashes.match_rows(new)
        assert matches.subsets.tolist() == [*split.subsets[190:], *[NEW] * 10]
        assert matches.is_seen.sum() == (split.subsets[190:] != TEST).sum()
    with pytest.raises(InputError, match="the run has no class 'c'"):
        load_labelled_data(record, (X[:2] / 255, ["a", "c"]))
    with pytest.raises(InputError, match=r"(?s)20 image.*and 15 more.*model takes 0 to 1"):
        load_labelled_data(record, (X[:20], ["a"] * 20))


def test_new_multi_label_data_gets_the_columns_of_the_run():
    data, _ = load_split(take_rows(KINDS["multilabel"], slice(300)) | {"class_names": list("dcba")})
    record = create_record(data, groups="patient")
    save_tree("images", root=".")
    Path("m.csv").write_text("path,label\nimages/0.png,a|d\nimages/1.png,a\n")
    assert load_labelled_data(record, "m.csv").labels.tolist() == [[1, 0, 0, 1], [0, 0, 0, 1]]
    assert load_labelled_data(record, (X[:4], np.eye(4))).labels.tolist() == np.eye(4).tolist()


def test_table_rows_are_seen_only_if_they_can_be_told_from_look_alikes():
    def match_rows(table, new_table):
        data, split = load_split(table, target="y")
        new = load_labelled_data(create_record(data, target="y"), new_table)
        hashes = create_row_hashes(data, split)
        assert not np.isin(hashes.input_hashes, create_row_hashes(data, split).input_hashes).any()
        return split.subsets != TEST, hashes.match_rows(new)

    table = make_table(600)
    is_trained, matches = match_rows(table[:400], table[table.columns[::-1]])
    assert matches.is_seen.tolist() == [*is_trained, *[False] * 200]
    table["amount"] = (table.amount * 60).round()
    _, matches = match_rows(table[:400], table[400:])
    assert matches.is_ambiguous.sum() > 100 and not matches.is_seen.any()
    table = pd.concat([table, pd.Series([f"c{i}" for i in range(600)], name="customer_id")], axis=1)
    is_trained, matches = match_rows(table[:400], table)
    assert matches.is_seen.tolist() == [*is_trained, *[False] * 200]
