import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fbeta_tuner.data.profile import DatasetProfile
from fbeta_tuner.models.cnn import CnnFactory
from fbeta_tuner.records import DeviceInfo
from fbeta_tuner.spaces import builtin, serialization
from fbeta_tuner.spaces.parameters import Space

SPECS = {
    "momentum": {"min": 0.8, "max": 0.95, "when": {"optimizer": "sgd"}},
    "optimizer": ["adamw", "sgd"],
    "rate": {"min": 1e-4, "max": 0.1, "log": True, "default": 0.01},
    "width": {"min": 8, "max": 200, "step": 8},
    "depth": {"min": 1, "max": 3, "log": True},
    "sizes": {"value": [1, 2]},
}
SPACE = Space({name: serialization.parse_parameter(spec) for name, spec in SPECS.items()})


@pytest.mark.parametrize("name", SPECS)
def test_serialization_round_trips(name):
    assert (
        serialization.parse_parameter(serialization.serialize_parameter(SPACE[name])) == SPACE[name]
    )


@given(st.integers())
def test_samples_and_neighbors_stay_in_the_space(seed):
    rng = random.Random(seed)
    start = SPACE.sample(rng)
    for params in (start, SPACE.sample_neighbor(start, rng)):
        assert all(value in SPACE[name].domain for name, value in params.items())
        assert ("momentum" in params) == (params["optimizer"] == "sgd")


def test_override_keeps_the_nearest_default_and_the_conditions():
    default_space = CnnFactory().get_search_space(
        DatasetProfile((28, 28, 1), (500, 10), 30, 70, False), None, DeviceInfo()
    )
    overrides = {
        "learning_rate": {"min": 1e-4, "max": 1e-3},
        "erase": {"min": 0, "max": 1, "step": 1},
        "balance_power": [0.5, 1],
    }
    space = builtin.merge_spaces(
        "cnn",
        default_space,
        {name: serialization.parse_parameter(spec) for name, spec in overrides.items()},
    )
    assert space.fill_defaults({})["learning_rate"] == 1e-3
    assert "balance_power" not in space.fill_defaults({"balance": "none"})


@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 90, 3), (28, 28, 1), (96, 96, 4)])
def test_cnn_space_fits_any_image_shape(shape):
    profile = DatasetProfile(shape, (9, 9, 9), 100, 50, True)
    space = Space(CnnFactory().get_search_space(profile, 60, DeviceInfo()))
    for params in (
        space.fill_defaults({}),
        space.sample(random.Random(0)),
        space.fill_defaults({"depth": 99}),
    ):
        assert CnnFactory().build_model(params, profile).model.output_shape == (None, 3)


def test_initial_design_spans_the_ranges():
    points = SPACE.get_initial_design(["depth", "sizes", "width"])
    assert sorted(point["width"] for point in points) == pytest.approx([44, 104, 164], abs=4)
    assert {point["depth"] for point in points} == {1, 2}
    assert SPACE.get_initial_design(["sizes"]) == []
