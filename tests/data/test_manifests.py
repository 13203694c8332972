import re
import unicodedata
from pathlib import Path

import numpy as np
import pytest

from fbeta_tuner import InputError
from tests.data.helpers import join_notes, load_source, save_tree

ROWS = [f"{name}/{index}.png,{name}" for name in ("café", "dog") for index in range(3)]


@pytest.fixture(autouse=True)
def save_images(in_tmp_path):
    save_tree("café", "dog", root=".", count=3)


def create_manifest(**columns):
    rows = zip(ROWS, *columns.values(), strict=True)
    return "".join(",".join(row) + "\n" for row in [["path,label", *columns], *rows])


def load_manifest(content, **settings):
    Path("m.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_source("m.csv", **settings)


def replace_labels(*labels):
    rows = (f"{row.split(',')[0]},{labels[i % len(labels)]}\n" for i, row in enumerate(ROWS))
    return "path,label\n" + "".join(rows)


CLEAN = create_manifest(group="abcabc")


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").rstrip(),
        CLEAN.replace(",", ";").replace("/", "\\").encode("cp1252"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        "My images,,\n\n" + CLEAN.replace(",", " , ") + ",,\n",
        CLEAN.replace("path,label", '"File Name",Class'),
        CLEAN.replace("path,label,group", "filepaths,labels,patient_id"),
        CLEAN.replace("path,label,group", "image_name,Class ID,GroupID"),
        CLEAN.replace("path,label", "image_id,diagnosis").replace(".png", ""),
        unicodedata.normalize("NFD", CLEAN).replace(".png", ".PNG").replace("dog/", "Dog/"),
        CLEAN.replace("dog,a", "dog\u00a0\u200b,A"),
        create_manifest(
            group="abcabc", notes=['5" long', '"red, round\nor oval, flat, big, ok"', *"wxyz"]
        ),
    ],
)
def test_saved_variants_equal_the_clean_manifest(content):
    data = load_manifest(content)
    assert data.fingerprint == load_manifest(CLEAN).fingerprint
    assert data.groups.tolist() == [0, 1, 2, 0, 1, 2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("café,b", ",b"), "line 3: the label is missing"),
        (CLEAN.replace("café,b", "café,big,b"), "line 3 has more cells"),
        (CLEAN.replace("café/1", "café/9"), "9.png: No such file"),
        (CLEAN.replace("café/1", "café/\0"), "null byte"),
        (CLEAN.replace("group", "split"), "'a' is not a split"),
        (CLEAN.replace("label", "kind"), r"needs a header.*data\.label_column"),
        (CLEAN.replace("group", "Label"), "two columns called"),
        (CLEAN.replace("label,group", "diagnosis,species"), r"set data\.label_column"),
        (create_manifest(notes=["", '"', "", "", '"', ""]), "line 3: a quote.*up to line 6"),
        (create_manifest(notes=["", '"big', '3"', "", "", ""]), "line 3: a quote"),
        (
            create_manifest(notes=["", '"a', "", '3"', "", ""]).replace(".png", ""),
            "line 3: a quote",
        ),
        (create_manifest(notes=["", "", "", "", '"open', ""]), "line 6: a quote"),
        (CLEAN.replace("café,b", '"café,b'), "line 3: a quote"),
        (create_manifest(lot="aabbcc"), r"\['lot'\].*data\.groups"),
        (create_manifest(machine_id="aabbcc"), r"\['machine_id'\].*data\.groups"),
        (create_manifest(group="ababab", patient="aabbcc"), r"\['group', 'patient'\]"),
        (create_manifest(patient_id=["a", "a", "?", *"bbc"]), "line 4: the patient_id is missing"),
        (create_manifest(is_test="001001"), r"\['is_test'\].*data\.split_column"),
        (create_manifest(set="112112"), r"\['set'\].*data\.split_column"),
        (create_manifest(set=["train", "test", "tset"] * 2), "line 4: 'tset' is not a split"),
        (replace_labels("cat", "Cat", "dog"), "differ only in case"),
        (replace_labels("M", "m", "F"), "'M' and 'm' differ only in case"),
        (replace_labels("01", "1", "2"), "'01' and '1' differ only in number format"),
        (replace_labels("a", "b", "#REF!"), "line 4: the label is missing"),
        (replace_labels("a", "b", "?"), "line 4: the label is missing"),
        (replace_labels("cat", "dog", "NA"), "line 4: the label is missing"),
    ],
)
def test_ambiguous_manifest_is_refused(content, message):
    with pytest.raises(InputError, match=message):
        load_manifest(content)


@pytest.mark.parametrize(
    ("labels", "class_count", "note"),
    [
        (("big cat", "big  cat", "big\u00a0cat", "dog"), 2, "Merged the labels"),
        (("no defect", "no_defect", "crack"), 3, "Similar labels.*'no defect' and 'no_defect'"),
        (tuple("aAbBcC"), 6, "Similar labels.*'A' and 'a'"),
        (("A", "a"), 2, "Similar labels.*'A' and 'a'"),
        (("EU", "NA", "SA"), 3, "'NA' is read as a class"),
    ],
)
def test_similar_labels_are_reported(labels, class_count, note):
    data = load_manifest(replace_labels(*labels))
    assert len(data.classes) == class_count
    assert re.search(note, join_notes(data))


@pytest.mark.parametrize(
    ("columns", "settings", "subset_counts"),
    [
        ({"set": ["train", "dev", "test"] * 2}, {}, [2, 2, 2]),
        ({"Usage": ["Training", "Training", "Test set"] * 2}, {}, [4, 0, 2]),
        ({"is_test": "001001"}, {"split_column": "is_test"}, [4, 0, 2]),
        ({"split": "abcabc"}, {"split_column": "none"}, [6]),
    ],
)
def test_split_column_assigns_subsets(columns, settings, subset_counts):
    data = load_manifest(create_manifest(**columns), **settings)
    assert np.bincount(data.subsets).tolist() == subset_counts


def test_group_setting_answers_the_question():
    content = create_manifest(lot="aabbcc")
    assert load_manifest(content, groups="lot").groups.tolist() == [0, 0, 1, 1, 2, 2]
    data = load_manifest(content, groups="none")
    assert data.groups is None and "not used: lot" in join_notes(data)


def test_row_ids_and_class_ids_are_not_groups():
    assert load_manifest(create_manifest(id="123456", class_id="000111")).groups is None


def test_attributes_of_a_group_are_not_groups():
    content = create_manifest(patient_age="112233", PatientSex="MFMFMF", license_id="121212")
    assert load_manifest(content).groups is None


def test_group_names_match_despite_case_whitespace_and_number_format():
    content = create_manifest(patient_id=["p1", "P1", "007", "7.0", "J  Doe", "j doe"])
    groups = load_manifest(content).groups
    assert (groups[::2] == groups[1::2]).all() and len(set(groups)) == 3


def test_columns_may_be_named_by_settings():
    content = CLEAN.replace("path,label", "Aufnahme,grade")
    data = load_manifest(content, path_column="aufnahme", label_column="grade")
    assert data.fingerprint == load_manifest(CLEAN).fingerprint


def test_ids_resolve_in_the_only_subdirectory_that_has_them():
    save_tree("train_images", root="download")
    Path("download/train.csv").write_text("id,label\n0,a\n1,b\n")
    assert load_source("download/train.csv").paths[1] == Path("download/train_images/1.png")
    save_tree("test_images", root="download")
    with pytest.raises(InputError, match="could be in any of"):
        load_source("download/train.csv")


@pytest.mark.parametrize("patients", ["aabbcc", "abcdef"])
def test_patients_are_matched_with_a_separate_test_manifest(patients):
    save_tree("new", root=".")
    Path("test.csv").write_text(
        "path,label,Patient ID\nnew/0.png,café,A\nnew/1.png,dog,z\n", "utf-8"
    )
    data = load_manifest(create_manifest(patient_id=patients), test="test.csv")
    assert data.groups[6] == data.groups[0] and data.groups[7] not in data.groups[:7]
