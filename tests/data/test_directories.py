import shutil
from pathlib import Path

import numpy as np
import pytest

from fbeta_tuner import InputError
from tests.data.helpers import join_notes, load_source, save_image, save_tree


def list_class_paths(*parents):
    return [f"{parent}/{name}" for parent in parents for name in "ab"]


@pytest.mark.parametrize(
    ("directories", "subset_counts"),
    [
        (list_class_paths("Train", "valid", "seg_test"), [4, 4, 4]),
        (list_class_paths("TrainSet", "TestSet"), [4, 0, 4]),
        (list_class_paths("trainingset", "dev", "TESTDATA"), [4, 4, 4]),
        (list_class_paths("trainval", "test"), [4, 0, 4]),
        (list_class_paths("train_val", "holdout"), [4, 0, 4]),
        (list_class_paths("train1", "train2", "test"), [8, 0, 4]),
        (list_class_paths("train_images", "train_masks"), [4]),
        (list_class_paths("train", "train_masks", "test", "test_masks"), [4, 0, 4]),
        (list_class_paths("images", "masks"), [4]),
        (list_class_paths("train/images", "train/masks", "test/images"), [4, 0, 4]),
        (["a/images", "a/masks", "b/images", "b/masks"], [4]),
        (["a", "a/masks", "b"], [4]),
        (["a", "a_masks", "b", "b_masks"], [4]),
        (["a/train", "a/test", "b/train", "b/test"], [4, 0, 4]),
        (list_class_paths("archive/data"), [4]),
        (list_class_paths("archive/seg_train/seg_train", "archive/seg_test/seg_test"), [4, 0, 4]),
        ([*list_class_paths("train"), "test/a/patient1"], [4, 0, 2]),
        (["a/patient1", "a/patient2", "b/patient3", "b/patient4"], [8]),
    ],
)
def test_layout_gives_classes_and_subsets(directories, subset_counts):
    data = load_source(save_tree(*directories))
    assert data.classes == ("a", "b") and np.bincount(data.subsets).tolist() == subset_counts
    assert not any("mask" in str(path) for path in data.paths)
    assert ("masks of other images" in join_notes(data)) == any("mask" in d for d in directories)


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        (list_class_paths("train", "eval"), "is eval a split or a class"),
        (list_class_paths("batch1", "batch2"), r"same subdirectories, \['a', 'b'\]"),
        ([*list_class_paths("train"), "unlabeled"], "is unlabeled a split or a class"),
        ([*list_class_paths("lab"), "field/A"], "same subdirectories"),
        (list_class_paths("val", "test"), "look like splits"),
        (list_class_paths("train/x", "train/y", "test"), "same subdirectories"),
        (list_class_paths("train", "val", "trainval"), "all look like the train split"),
        (list_class_paths("train", "train_augmented"), "all look like the train split"),
        (["train", "test"], "look like splits"),
        (["train_images", "test_images", "extra"], "look like splits"),
        (["train_images", "train_masks"], r"1 class.*train_images"),
        (["."], "found no class directories"),
    ],
)
def test_ambiguous_layout_is_refused(directories, message):
    with pytest.raises(InputError, match=message):
        load_source(save_tree(*directories))


@pytest.mark.parametrize(
    "classes",
    [("bus", "train"), ("mask", "no_mask"), ("face", "face_mask"), ("flask", "test_tube", "train")],
)
def test_class_may_be_named_like_a_split_or_mask(classes):
    assert load_source(save_tree(*classes)).classes == classes


def test_binary_images_named_like_those_of_a_class_are_masks():
    root = save_tree("a", "b")
    for name in ("a_mask/0", "a_mask/1", "b_gt/0"):
        save_image(root / f"{name}.png", np.eye(8, dtype=np.uint8) * 255)
    data = load_source(root)
    assert data.classes == ("a", "b") and "Skipped 3 images" in join_notes(data)


def test_skipped_files_are_counted_without_names_in_the_text():
    root = save_tree(*list_class_paths("train"), "test")
    for name in (".DS_Store", "Thumbs.db", "._0.png", "smith1.dcm", "smith2.DCM", "J.Smith"):
        (root / "train/a" / name).write_bytes(b"junk")
    shutil.copy(root / "train/a/0.png", root / "train/a/0_mask.png")
    (root / "train/c").mkdir()
    data = load_source(root)
    text = join_notes(data)
    assert len(data.labels) == 4 and "smith" not in text.lower() and ".png" not in text
    assert "3 files in no supported image format: 2 .dcm, 1 other" in text
    assert f"2 in {root / 'test'}" in text and f"{root / 'train/c'}: it has no images" in text
    details = {Path(detail).name for note in data.notes for detail in note.details}
    assert {"smith1.dcm", "0_mask.png"} <= details


def test_notes_cover_a_separate_test_directory():
    test_root = save_tree("a", "b", root="held_out")
    (test_root / "a/scan.tga").touch()
    data = load_source(save_tree(*list_class_paths("train", "test")), test=str(test_root))
    assert "1 .tga" in join_notes(data) and "replaces 4 test images" in join_notes(data)


def test_zip_file_equals_its_directory():
    root = save_tree(*list_class_paths("download/train", "download/test"))
    archive = shutil.make_archive("data", "zip", root)
    data = load_source(archive)
    assert data.fingerprint == load_source(root).fingerprint
    data.paths[0].write_bytes(b"truncated")
    assert load_source(archive).fingerprint == data.fingerprint
    Path(archive).write_bytes(b"junk")
    with pytest.raises(InputError, match="not a readable zip"):
        load_source(archive)


def test_symbolic_link_cycle_is_not_followed():
    root = save_tree("a", "b")
    (root / "a/loop").symlink_to(root.absolute())
    assert len(load_source(root).labels) == 4


def test_class_of_unsupported_files_is_named_below_wrappers():
    root = save_tree(*list_class_paths("archive/train"))
    (root / "archive/train/c").mkdir()
    for index in range(30):
        (root / f"archive/train/c/{index}.dcm").touch()
    data = load_source(root)
    assert "30 .dcm" in data.notes[0] and data.notes[0].details[-1] == "and 10 more"
    assert data.notes[1] == f"Skipped {root / 'archive/train/c'}: it has no images."


def test_class_named_train_may_have_subdirectories():
    data = load_source(save_tree("bike", "bus", "car", "train/diesel", "train/steam"))
    assert data.classes == ("bike", "bus", "car", "train")


@pytest.mark.parametrize(
    ("image", "mask"), [("x", "x_mask_1"), ("7_img", "7_label"), ("image_7", "mask_7")]
)
def test_mask_files_are_skipped(image, mask):
    root = save_tree("a", "b")
    for stem in (image, mask):
        shutil.copy(root / "a/0.png", root / f"a/{stem}.png")
    assert {path.stem for path in load_source(root).paths} == {"0", "1", image}
