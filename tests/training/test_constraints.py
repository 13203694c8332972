"""The limits on weights, latency and operations."""

from dataclasses import replace
from pathlib import Path

import keras
import pytest
from keras import layers

from fbeta_tuner import InputError
from fbeta_tuner.config.schema import Config
from fbeta_tuner.models.base import ConstraintViolationError
from fbeta_tuner.models.registry import create_model_factory
from fbeta_tuner.records import DeviceInfo, TrainingLimits
from fbeta_tuner.spaces.parameters import Space
from fbeta_tuner.training import backends
from fbeta_tuner.training.constraints import check_smallest_candidate
from fbeta_tuner.training.messages import TrainingRequest
from fbeta_tuner.training.trainer import train
from tests.training.helpers import create_context, run_job


def build_upsampling_model(params, shape, class_count):
    hidden = [layers.UpSampling2D(params["factor"]), layers.Conv2D(16, 3, padding="same")]
    head = [layers.GlobalMaxPooling2D(), layers.Dense(class_count)]
    return keras.Sequential([keras.Input(shape), *hidden, *head])


@pytest.fixture(scope="module")
def context(tmp_path_factory):
    return create_context(build_upsampling_model, directory=tmp_path_factory.mktemp("images"))


@pytest.fixture(scope="module")
def result(context):
    return run_job(context, 64, factor=1, flip="none", shift=0.1)


def test_mirrored_view_doubles_the_latency(context, result):
    mirrored = run_job(context, 64, factor=1, flip="horizontal")
    assert mirrored.latency_ms == 2 * result.latency_ms > 0


def test_operation_limit_shortens_a_job_but_not_below_min_steps(context, result):
    operation_count = 6 * (64 * 9 * 16 + 16 * 10)
    assert result.timings.operations_per_example == operation_count
    for min_steps, expected in ((1, 128), (3, 192)):
        limits = TrainingLimits(6400, min_steps=min_steps, max_operations=128 * operation_count)
        timings = train(context, TrainingRequest(result.params, 0, limits)).timings
        assert timings.example_count == expected


def test_slow_candidate_is_rejected_before_its_step_is_compiled(context, result, monkeypatch):
    monkeypatch.setattr(backends.get_backend(), "compile_steps", pytest.fail)
    context = replace(context, max_latency_ms=5 * result.latency_ms)
    with pytest.raises(ConstraintViolationError, match=r"search\.max_latency_ms") as error:
        run_job(context, factor=128)  # as many weights as the fast one
    assert error.value.excess_ratio > 1


def test_limits_apply_to_the_sum_of_the_members_and_the_shared_layers(context):
    context = replace(context, max_parameters=100, max_latency_ms=5, input_latency_ms=1)
    assert context.is_within_limits({}, [50, 50], [2, 2])
    assert not context.is_within_limits({}, [50, 51], [2, None])
    assert not context.is_within_limits({}, [50, 50], [2, 2.5])


def test_smallest_candidate_of_a_declared_space_is_named():
    def build(hp):
        units = hp.Int("units", 2, 64, default=32)
        hidden = [layers.Dense(units) for _ in range(hp.Choice("depth", [2, 1]))]
        return keras.Sequential([keras.Input((64,)), *hidden, layers.Dense(10)])

    context = create_context(build)
    check_smallest_candidate(context.model, context.profile, Space({}), 160)
    with pytest.raises(InputError, match=r"smallest \(depth=1, units=2\) has 160 weights"):
        check_smallest_candidate(context.model, context.profile, Space({}), 159)


def test_smallest_cnn_is_named():
    context = create_context()
    defaults = context.model.get_search_space(context.profile, None, DeviceInfo())
    with pytest.raises(InputError, match=r"below every candidate.*filters=16"):
        check_smallest_candidate(context.model, context.profile, Space(defaults), 10)


@pytest.mark.parametrize(
    ("model", "file", "message"),
    [
        ("results/jan", "results/jan/state.db", "search.warm_start: results.jan"),
        ("models/old.keras", "models/old.keras", "return it from a function"),
        ("models/preset", "models/preset/notes.txt", "has no config.json"),
    ],
)
def test_local_path_that_is_no_preset_names_the_cause(model, file, message):
    Path(file).parent.mkdir(parents=True)
    Path(file).touch()
    with pytest.raises(InputError, match=message):
        create_model_factory(Config(model=model))
