"""Contract tests: each fails if Keras changes the private interface that it covers."""

import traceback

import keras
import numpy as np
import pytest
from keras import layers, ops

from fbeta_tuner.utils import keras_internals


@pytest.fixture(autouse=True)
def unfiltered_tracebacks():
    keras.config.disable_traceback_filtering()
    yield
    keras.config.enable_traceback_filtering()


def get_error_frames(function):
    with pytest.raises((ValueError, TypeError)) as raised:
        function()
    return [frame for frame, _ in traceback.walk_tb(raised.tb)]


def test_flatten_layers_returns_each_nested_layer_once():
    dense = layers.Dense(2)
    wrapper = layers.TimeDistributed(dense)
    inner = keras.Sequential([wrapper])
    outer = keras.Sequential([inner, dense])
    actual = keras_internals.flatten_layers(outer)
    assert sorted(map(id, actual)) == sorted(map(id, [outer, inner, wrapper, dense]))


def test_get_source_operation_returns_the_producing_layer():
    dense = layers.Dense(2)
    output = dense(keras.Input((3,)))
    assert keras_internals.get_source_operation(output) is dense
    assert keras_internals.get_source_operation(output * 2) is not dense


def test_copy_layer_state_reproduces_a_layer_without_its_call_history():
    layer = layers.BatchNormalization(epsilon=0.5)
    layer(keras.Input((3,)))
    copy = keras_internals.allocate_layer(layer)
    keras_internals.copy_layer_state(layer, copy, lambda value: value)
    assert list(map(id, copy.weights)) == list(map(id, layer.weights)) and len(copy.weights) == 4
    assert copy.get_config() == layer.get_config() and copy.built
    assert copy(keras.Input((3,))) is copy.output  # the output of its first call


def test_get_layer_attributes_holds_no_reference_to_the_layer_or_its_compilation():
    class Model(keras.Model):
        def call(self, x):
            return x

    model = Model()
    model.compile("adam", "mse", metrics=["mae"])
    model(keras.Input((2,)))
    for name, value in keras_internals.get_layer_attributes(model).items():
        leaves = keras.tree.flatten(value)
        assert not any(isinstance(x, keras.Layer | keras.Optimizer | keras.Metric) for x in leaves)
        assert not any(map(callable, leaves)), name


def test_copy_variable_keeps_its_settings():
    layer = layers.Dense(1, dtype="mixed_float16")
    with keras.name_scope("block"):
        variable = layer.add_weight((2,), "ones", autocast=False, regularizer="l2", name="gamma")
    copy = keras_internals.copy_variable(variable)
    variable.assign([3, 3])
    assert copy.numpy().tolist() == [1, 1] and not copy._autocast
    assert (copy.path, copy.regularizer) == (variable.path, variable.regularizer)


@pytest.mark.parametrize("learning_rate", [0.25, lambda: 0.25])
def test_copy_compilation_creates_an_unbuilt_optimizer(learning_rate):
    source, target = (keras.Sequential([keras.Input((2,)), layers.Dense(1)]) for _ in range(2))
    optimizer = keras.optimizers.SGD(learning_rate, weight_decay=1.0)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    source.compile(optimizer, "mse", loss_weights=3.0, metrics=["mae"], run_eagerly=True)
    keras_internals.copy_compilation(source, target)
    assert target.optimizer is not optimizer and not target.optimizer.built
    target.set_weights([np.ones((2, 1)), np.ones(1)])
    logs = target.train_on_batch(np.zeros((1, 2)), np.zeros((1, 1)), return_dict=True)
    assert logs == {"loss": 3.0} and target.run_eagerly
    kernel, bias = target.get_weights()
    assert (kernel[0, 0], bias[0]) == (1 - 0.25, 1 - 0.25 * 6)  # only the kernel decays


def test_reserved_layer_names_are_not_generated_again():
    keras.backend.clear_session(free_memory=False)
    keras_internals.reserve_layer_names(["dense_4", "flatten", "my_layer"])
    assert (layers.Dense(1).name, layers.Flatten().name) == ("dense_5", "flatten_1")


@pytest.mark.parametrize(
    "misspelling",
    [
        lambda: layers.Dense(2, activaton="relu"),
        lambda: layers.Dense(2, "rleu"),
        lambda: layers.Dense(2, kernel_initializer="he_nromal"),
        lambda: layers.Dense(2, kernel_regularizer="l3"),
        lambda: layers.Dense(2, kernel_constraint="maxnrom"),
        lambda: layers.Conv2D(2, 3, padding="smae"),
        lambda: layers.Conv2D(2, 3, data_format="last"),
        lambda: keras.optimizers.Adam(lr=0.1),
        lambda: keras.optimizers.get("adma"),
        lambda: keras.losses.get("crossentropy"),
        lambda: keras.metrics.get("acuracy"),
        lambda: keras.dtype_policies.get("flaot32"),
    ],
)
def test_misspelt_names_are_rejected_by_a_name_validator(misspelling):
    assert any(map(keras_internals.is_name_validator, get_error_frames(misspelling)))


def test_invalid_sizes_are_not_rejected_by_a_name_validator():
    for function in (lambda: layers.Conv2D(2, 5)(keras.Input((3, 3, 1))), lambda: layers.Dense(0)):
        assert not any(map(keras_internals.is_name_validator, get_error_frames(function)))


def test_is_backend_frame_separates_operations_from_layers():
    frames = get_error_frames(lambda: ops.convert_to_tensor(object()))
    keras_frames = [f for f in frames if f.f_globals["__name__"].startswith("keras.")]
    assert keras_internals.is_backend_frame(keras_frames[-1])
    assert not keras_internals.is_backend_frame(get_error_frames(lambda: layers.Dense(0))[-1])
