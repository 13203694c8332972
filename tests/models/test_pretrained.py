"""Tiny KerasHub presets in local directories, so that nothing is downloaded."""

import subprocess
import sys

import keras
import keras_hub
import numpy as np
import pytest

from fbeta_tuner import InputError, tune
from fbeta_tuner.data.profile import DatasetProfile
from fbeta_tuner.models.pretrained import PretrainedFactory
from fbeta_tuner.utils import keras_hub_internals
from tests.helpers import QUICK, load_shuffled_digits

PROFILE = DatasetProfile((8, 8, 1), (20, 20), 70, 90, False, feature_count=64)
PARAMS = {"finetune": True, "dense_units": 8, "dropout": 0.0, "learning_rate": 0.1}
PARAMS |= {"intermediate_features": True}


@pytest.fixture(scope="module")
def resnet_preset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("resnet")
    keras_hub.models.ResNetBackbone([64], [3], [64], [1], [1], "basic_block").save_to_preset(
        directory
    )
    return directory


def test_preset_files_are_read_without_the_weights(resnet_preset):
    preset = str(resnet_preset)
    assert keras_hub_internals.get_backbone_class(preset) is keras_hub.models.ResNetBackbone
    assert (
        keras_hub_internals.read_preset_json(preset, "config.json")["class_name"]
        == "ResNetBackbone"
    )
    assert keras_hub_internals.read_preset_json(preset, "preprocessor_config.json") is None


def test_finetuning_scales_only_the_backbones_learning_rate(resnet_preset):
    built_model = PretrainedFactory(str(resnet_preset), (8, 8)).build_model(PARAMS, PROFILE)
    backbone_ids = [id(w) for w in built_model.model.get_layer("backbone").trainable_weights]
    scales = {id(variable): scale for variable, scale in built_model.learning_rate_scales}
    assert backbone_ids and scales == dict.fromkeys(backbone_ids, 0.01)
    assert len(built_model.model.trainable_weights) == len(backbone_ids) + 4


def test_finetuning_keeps_the_backbones_batch_statistics(resnet_preset):
    model = PretrainedFactory(str(resnet_preset), (8, 8)).build_model(PARAMS, PROFILE).model
    backbone = model.get_layer("backbone")
    images = np.random.default_rng(0).uniform(0, 255, (4, 8, 8, 1))
    expected = backbone(images, training=False)
    np.testing.assert_array_equal(backbone(images, training=True), expected)


def test_heads_share_a_compile_key_unless_the_architecture_differs():
    factory, params = PretrainedFactory("unused"), PARAMS | {"finetune": False}
    key = factory.get_compile_key(params)
    assert key == factory.get_compile_key(params | {"dropout": 0.5, "learning_rate": 0.01})
    assert key != factory.get_compile_key(params | {"dense_units": 0})
    assert len(factory.build_model(params, PROFILE).dropout_layers) == 2


def test_finetuned_dinov2_is_unchanged_by_saving(tmp_path):
    keras_hub.models.DINOV2Backbone(
        4, 3, 8, 2, 16, image_shape=(8, 8, 3), position_embedding_shape=(12, 12)
    ).save_to_preset(tmp_path / "dinov2")
    model = PretrainedFactory(str(tmp_path / "dinov2"), (8, 8)).build_model(PARAMS, PROFILE).model
    assert len(keras_hub_internals.get_resampled_variables(model)) == 1
    rng = np.random.default_rng(0)
    for variable in model.trainable_weights:
        variable.assign_add(rng.normal(0, 0.5, variable.shape))
    model.save("model.keras")
    images = rng.uniform(0, 255, (4, 8, 8, 1))
    np.testing.assert_allclose(
        keras.saving.load_model("model.keras")(images), model(images), atol=1e-5
    )


def test_intermediate_features_follow_the_final_ones(tmp_path):
    widths = [64, 16, 24, 32]
    backbone = keras_hub.models.ResNetBackbone([64], [3], widths, [1] * 4, [1] * 4, "basic_block")
    backbone.save_to_preset(tmp_path / "resnet")
    factory = PretrainedFactory(str(tmp_path / "resnet"), (8, 8))
    features = factory.build_backbone(PROFILE)(np.ones((2, 8, 8, 1)))
    assert features.shape == (2, 32 + 24)
    # Runs that were made with the final features alone have no such parameter.
    params = {"finetune": False, "dense_units": 0, "dropout": 0.0}
    head = factory.build_model(params, PROFILE).model
    assert head.layers[-1].kernel.shape == (32, 2)


@pytest.mark.parametrize(
    ("create_backbone", "feature_count"),
    [
        (lambda models: models.ViTBackbone((16, 16, 3), 8, 1, 1, 4, 4), 8),
        (
            lambda models: models.EfficientNetBackbone(
                stackwise_kernel_sizes=[3],
                stackwise_num_repeats=[1],
                stackwise_input_filters=[8],
                stackwise_output_filters=[8],
                stackwise_expansion_ratios=[1],
                stackwise_squeeze_and_excite_ratios=[0.0],
                stackwise_strides=[1],
                stackwise_block_types=["fused"],
                stackwise_width_coefficients=[1.0],
                stackwise_depth_coefficients=[1.0],
                num_features=16,
            ),
            16,
        ),
    ],
    ids=["fixed size", "input_shape"],
)
def test_backbone_families_accept_another_size(create_backbone, feature_count, tmp_path):
    create_backbone(keras_hub.models).save_to_preset(tmp_path / "preset")
    backbone = PretrainedFactory(str(tmp_path / "preset"), (12, 12)).build_backbone(PROFILE)
    assert backbone.get_layer("final_features").output.shape == (None, feature_count)
    assert np.isfinite(backbone(np.ones((2, 8, 8, 1)))).all()


@pytest.mark.slow
def test_search_trains_frozen_and_finetuned_heads(resnet_preset, tmp_path, monkeypatch):
    monkeypatch.setenv("FBETA_TUNER_CACHE", str(tmp_path / "cache"))
    x, y = (array[:600] for array in load_shuffled_digits())
    config = {
        "data": {"size": 16},
        "search": QUICK | {"epochs": 10},
        "space": {"finetune": [False, True], "dense_units": 64, "dropout": 0},
    }
    config["search"]["trials"] = 3
    run = tune(config, data=(x, y), model=resnet_preset)
    assert set(run.trials.finetune) == {False, True} and not run.trials.reason.any()
    assert run.summary["verified"] and run.summary["test"]["fbeta"] > 0.4
    assert len(list((tmp_path / "cache").glob("*/features-*"))) == 1
    script = f"""import sys; sys.modules["fbeta_tuner"] = None
import keras; print(keras.saving.load_model("{run.directory.model}").input_shape)"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "(None, 8, 8, 1)\n"


def test_directory_without_a_preset_is_refused(tmp_path):
    with pytest.raises(InputError, match="KerasHub could load"):
        PretrainedFactory(str(tmp_path)).build_backbone(PROFILE)
