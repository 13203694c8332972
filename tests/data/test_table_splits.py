import numpy as np
import pandas as pd
import pytest

from fbeta_tuner import InputError
from fbeta_tuner.config.schema import DataConfig
from fbeta_tuner.data.loading import DatasetLoader, StoredSplit
from fbeta_tuner.data.source import TEST, TRAIN, UNUSED, VALIDATION
from fbeta_tuner.data.splits import Split, assign_folds
from tests.data.helpers import join_notes, load_split, make_table


def test_duplicates_share_a_fold_whatever_their_labels():
    table = make_table(200)
    data, split = load_split(pd.concat([table, table.assign(y=1 - table.y)]), target="y")
    assert split.fold_count == 5 and not len(split.get_rows(UNUSED))
    for folds in (split.folds, assign_folds(data, 3, seed=0)):
        assert (folds[:200] == folds[200:]).all() and len(set(folds)) >= 3


def test_common_combinations_of_values_are_not_duplicates():
    table = make_table(800).drop(columns="amount")
    data, split = load_split(table, target="y")
    assert len(np.unique(data.inputs[split.get_rows(TEST)], axis=0)) == 4
    assert "split as independent rows" in join_notes(split)


def test_equal_features_do_not_chain_groups_into_one_unit():
    rng = np.random.default_rng(1)
    table = make_table(1000).assign(
        amount=rng.integers(18, 90, 1000), patient_id=np.arange(1000) // 4
    )
    _, split = load_split(table, target="y")
    assert len(split.get_rows(TEST)) == pytest.approx(200, abs=20)
    assert pd.Series(split.folds).groupby(table.patient_id).nunique().max() == 1
    assert "not treated as duplicates" in join_notes(split)


@pytest.mark.parametrize("is_label_copied", [False, True])
def test_only_copies_of_supplied_test_rows_are_left_out(is_label_copied):
    rng = np.random.default_rng(2)
    ages = rng.integers(400, size=1000)
    labels = rng.integers(2, size=1000)[ages if is_label_copied else slice(None)]
    table = pd.DataFrame({"age": ages, "y": labels, "split": ["train"] * 800 + ["test"] * 200})
    _, split = load_split(table, target="y")
    assert ("Left out of training" in join_notes(split)) == is_label_copied


def test_a_duplicate_in_another_group_links_the_two_groups():
    table = make_table(400).assign(patient_id=np.arange(400) // 4)
    copies = table[::40].assign(patient_id=np.arange(10) + 1000)
    _, split = load_split(pd.concat([table, copies]), target="y")
    assert (split.folds[:400:40] == split.folds[400:]).all()


def test_large_table_has_a_holdout_split():
    _, split = load_split(make_table(13_000), target="y")
    assert split.fold_count == 1 and not split.is_validation_supplied


def test_vocabulary_is_fitted_on_training_rows():
    table = make_table(200).assign(split=["train"] * 100 + ["val"] * 50 + ["test"] * 50)
    table.loc[100:, "city"] = ["Nice"] * 50 + ["Lyon"] * 50
    loader = DatasetLoader(DataConfig(target="y"), table)
    data, split = loader.load(0)
    assert sorted(data.input_format.columns[1].categories) == ["Bern", "Oslo", "Riga", "Rome"]
    stored = StoredSplit(data.fingerprint, Split(split.subsets, split.folds))
    assert split.is_validation_supplied and loader.load(1, stored=stored)[1].is_validation_supplied


def test_time_split_is_oldest_first_and_keeps_ties_together():
    table = make_table(600)
    table["day"] = np.random.default_rng(1).integers(0, 30, 600)
    _, split = load_split(table, target="y", time="day")
    days = [table.day[split.subsets == subset] for subset in (TRAIN, VALIDATION, TEST)]
    assert days[0].max() < days[1].min() and days[1].max() < days[2].min()
    assert [len(subset) / 600 for subset in days] == pytest.approx([0.64, 0.16, 0.2], abs=0.03)


def test_time_split_leaves_out_the_older_rows_of_a_group():
    table = make_table(600).assign(day=np.arange(600), group=(np.arange(600) + 3) // 10)
    _, split = load_split(table, target="y", time="day")
    assert split.get_rows(UNUSED).tolist() == [*range(377, 384), *range(477, 480)]
    assert (np.diff(split.subsets[split.subsets != UNUSED]) >= 0).all()


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"group": np.arange(600) % 10}, r"most groups span the split.*data\.groups"),
        ({"day": np.arange(600) // 300}, "too few distinct times"),
        ({"y": np.arange(600) // 550}, r"oldest rows.*none of"),
    ],
)
def test_unusable_time_split_is_refused(columns, message):
    with pytest.raises(InputError, match=message):
        load_split(
            make_table(600).assign(**{"day": np.arange(600)} | columns), target="y", time="day"
        )
