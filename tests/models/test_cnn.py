"""The built-in CNN's search space, for each device and budget."""

from dataclasses import replace

import keras
import numpy as np
import pytest

from fbeta_tuner.data.profile import DatasetProfile
from fbeta_tuner.models.cnn import CnnFactory
from fbeta_tuner.models.cnn_network import count_training_operations
from fbeta_tuner.models.whitening import create_whitening_kernel
from fbeta_tuner.records import DeviceInfo, DeviceKind
from fbeta_tuner.spaces.builtin import check_overrides
from fbeta_tuner.spaces.parameters import Space

DIGITS = DatasetProfile((28, 28, 1), (5000,) * 10, 33, 78, False)
PHOTOS = DatasetProfile((32, 32, 3), (4000,) * 10, 120, 64, True)
FEW_PHOTOS = DatasetProfile((64, 48, 3), (300, 30), 120, 64, True)
CPU, GPU = DeviceInfo(flops=4e10), DeviceInfo("jax", DeviceKind.GPU, flops=2e14)


def get_defaults(profile, seconds, device):
    return Space(CnnFactory().get_search_space(profile, seconds, device)).fill_defaults({})


@pytest.mark.parametrize("profile", [DIGITS, PHOTOS, FEW_PHOTOS])
@pytest.mark.parametrize("device", [CPU, GPU])
def test_throughput_changes_only_the_defaults_of_a_timed_search(profile, device):
    factory, operation_counts = CnnFactory(), []
    untimed = factory.get_search_space(profile, None, device)
    check_overrides("cnn", untimed)
    for factor in (1e-3, 0.1, 1, 10, 1e4):
        scaled = replace(device, flops=device.flops * factor)
        assert factory.get_search_space(profile, None, scaled) == untimed
        for name, parameter in factory.get_search_space(profile, 60, scaled).items():
            assert (
                parameter.domain == untimed[name].domain and parameter.default in parameter.domain
            )
        defaults = get_defaults(profile, 60, scaled)
        operation_counts.append(count_training_operations(defaults, profile.shape))
    assert operation_counts == sorted(operation_counts)
    assert operation_counts[-1] > 3 * operation_counts[0]


def test_short_cpu_budget_drops_a_stage():
    assert [get_defaults(DIGITS, seconds, CPU)["depth"] for seconds in (12, 60, None)] == [2, 3, 3]


@pytest.mark.parametrize("profile", [DIGITS, PHOTOS])
def test_gpu_default_is_large_and_its_first_trials_share_one_compilation(profile):
    factory, defaults = CnnFactory(), get_defaults(profile, 120, GPU)
    assert (defaults["stride"], defaults["residual_blocks"], defaults["batch_size"]) == (1, 1, 512)
    overrides = factory.get_initial_params(
        profile, Space(factory.get_search_space(profile, 120, GPU))
    )
    assert overrides and all(defaults | override != defaults for override in overrides)
    keys = {factory.get_compile_key(defaults | override) for override in overrides}
    assert keys == {factory.get_compile_key(defaults)}


def test_large_images_get_a_fine_stem_only_if_many_epochs_are_affordable():
    profile = DatasetProfile((64, 64, 3), (700, 700), 120, 64, True)
    stems = [get_defaults(profile, seconds, CPU) for seconds in (30, 240)]
    assert [(p["stem"], p["stride"]) for p in stems] == [("whitening", 4), ("learned", 2)]


def test_mixing_grows_with_the_affordable_epochs():
    assert get_defaults(PHOTOS, 120, CPU)["mix"] == 0
    assert get_defaults(FEW_PHOTOS, 120, CPU)["mix"] == 0.6


@pytest.mark.parametrize("channels", [1, 2, 3])
def test_complete_whitening_stem_loses_no_information(channels):
    kernel = create_whitening_kernel(3, channels, 100).reshape(9 * channels, -1)
    patches = np.random.default_rng(0).normal(size=(5, 9 * channels))
    np.testing.assert_allclose(np.maximum(patches @ kernel, 0) @ kernel.T, patches, atol=1e-5)


@pytest.mark.parametrize("device", [CPU, GPU])
def test_operation_count_equals_that_of_the_layers(device):
    params = get_defaults(FEW_PHOTOS, None, device) | {"filters": 2, "depth": 6}
    model = CnnFactory().build_model(params, FEW_PHOTOS).model
    convolutions = [layer for layer in model.layers if isinstance(layer, keras.layers.Conv2D)]
    products = sum(np.prod([*c.output.shape[1:3], *c.kernel.shape]) for c in convolutions)
    assert count_training_operations(params, FEW_PHOTOS.shape) == 6 * products
