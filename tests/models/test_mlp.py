"""The MLP's search space and size, for tables of very different shapes."""

import numpy as np
import pytest

from fbeta_tuner.data.column_profile import ColumnProfile
from fbeta_tuner.data.profile import DatasetProfile
from fbeta_tuner.models.mlp import MlpFactory
from fbeta_tuner.records import DeviceInfo
from fbeta_tuner.spaces.builtin import check_overrides
from fbeta_tuner.spaces.parameters import Space

VALUES = tuple(np.linspace(0, 1, 129).tolist())
NUMBER = ColumnProfile(quantiles=VALUES, distinct_quantiles=VALUES, std=0.3)
CATEGORY = ColumnProfile(category_fractions=(0.0,) + (0.001,) * 1000)


def create_profile(row_count, columns):
    return DatasetProfile((len(columns),), (row_count // 2,) * 2, columns=tuple(columns))


def create_space(profile, seconds=60):
    return MlpFactory().get_search_space(profile, seconds, DeviceInfo())


@pytest.mark.parametrize("row_count", [4, 150, 5000, 5_000_000])
@pytest.mark.parametrize("columns", [[NUMBER], [CATEGORY], [NUMBER] * 2000])
def test_space_is_valid_and_its_domains_do_not_depend_on_the_budget(row_count, columns):
    profile = create_profile(row_count, columns)
    short, long = create_space(profile, None), create_space(profile, 36_000)
    check_overrides("mlp", short)
    for name, parameter in long.items():
        assert parameter.domain == short[name].domain and parameter.default in parameter.domain
    assert (long["units"].default > short["units"].default) == (row_count > 5000)


def test_initial_design_shares_the_compiled_function_of_the_default():
    factory, profile = MlpFactory(), create_profile(5000, [NUMBER] * 10)
    space = Space(create_space(profile))
    points = [space.fill_defaults(p) for p in [{}, *factory.get_initial_params(profile, space)]]
    assert len({factory.get_compile_key(params) for params in points}) == 1
    assert len({factory.get_training_length(params, profile) for params in points}) > 2


def test_size_of_a_wide_table_with_many_categories_stays_small():
    profile = create_profile(5000, [NUMBER] * 1000 + [CATEGORY] * 20)
    model = MlpFactory().build_model(Space(create_space(profile)).fill_defaults({}), profile).model
    assert model.count_params() < 300_000
