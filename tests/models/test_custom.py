"""CustomModelFactory on real Keras models, without the trainer."""

import copy
import functools
import json
import pickle

import keras
import keras_tuner
import numpy as np
import pytest
from keras import applications, layers, ops

from fbeta_tuner import InputError
from fbeta_tuner.data.profile import DatasetProfile
from fbeta_tuner.models.custom import CustomModelFactory
from fbeta_tuner.models.model_file import ModelFile
from fbeta_tuner.spaces.parameters import Choice
from fbeta_tuner.utils import keras_internals
from fbeta_tuner.utils.error_classification import ErrorKind, classify_error
from tests.helpers import write_file

SHAPE = (8, 8, 3)
IMAGES = np.random.default_rng(0).random((12, *SHAPE), "float32")
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def create_profile(shape=SHAPE, class_count=3):
    return DatasetProfile(shape, (20,) * class_count, 120, 70, True)


def build_model(code, input_max=1, shape=SHAPE, class_count=3, **params):
    factory = code if isinstance(code, CustomModelFactory) else CustomModelFactory(code, input_max)
    return factory.build_model(params, create_profile(shape, class_count))


def get_input_max(built_model):
    white = np.full((1, *built_model.layout), 255, "float32")
    return round(float(ops.max(built_model.adapt_inputs(white))), 4)


def create_function(preprocess=lambda x: x, head=lambda x: layers.Dense(3)(x)):
    def build(params, shape, class_count):
        inputs = keras.Input(shape)
        features = layers.Conv2D(4, 3)(preprocess(inputs))
        return keras.Model(inputs, head(layers.Flatten()(features)))

    return build


# Input range


def apply_adapted_normalization(x, input_max, std=0.25):
    layer = layers.Normalization()
    layer.adapt(np.random.default_rng(0).normal(0.5, std, (32, *SHAPE)) * input_max)
    return layer(x)


def apply_frozen_base(x, input_max):
    """Apply a base whose batch statistics were learned on pixels from 0 to `input_max`."""
    base = keras.Sequential([layers.Conv2D(8, 3), layers.BatchNormalization(momentum=0.0)])
    base(IMAGES * input_max, training=True)
    base.trainable = False
    return base(x)


class ScaleInCall(layers.Layer):
    def call(self, x):
        return x / 127.5 - 1


PREPROCESSING = {
    "mobilenet_v2": (applications.mobilenet_v2.preprocess_input, 255),
    "caffe means": (applications.resnet50.preprocess_input, 255),
    "torch statistics": (applications.densenet.preprocess_input, 255),
    "Rescaling": (lambda x: layers.Rescaling(1 / 255)(x), 255),
    "division by 256": (lambda x: x / 256, 255),
    "Lambda": (lambda x: layers.Lambda(lambda x: x / 255)(x), 255),
    "custom layer": (lambda x: ScaleInCall()(x), 255),
    "after resizing": (lambda x: layers.Resizing(20, 20)(layers.RandomFlip()(x)) / 255, 255),
    "adapted to 255": (lambda x: apply_adapted_normalization(x, 255), 255),
    "adapted to low contrast": (lambda x: apply_adapted_normalization(x, 255, 0.03), 255),
    "RandomBrightness": (lambda x: layers.RandomBrightness(0.3)(x), 255),
    "frozen base for 255": (lambda x: apply_frozen_base(x, 255), 255),
    "frozen base for 1": (lambda x: apply_frozen_base(x, 1), 1),
    "adapted to 1": (lambda x: apply_adapted_normalization(x, 1), 1),
    "to -1..1": (lambda x: x * 2 - 1, 1),
    "up, then preprocess_input": (lambda x: applications.resnet50.preprocess_input(x * 255), 1),
    "clipped to 1": (lambda x: layers.RandomContrast(0.2, value_range=(0, 1))(x), 1),
}


@pytest.mark.parametrize("name", PREPROCESSING)
def test_only_the_expected_input_range_is_accepted(name):
    preprocess, expected_max = PREPROCESSING[name]
    assert get_input_max(build_model(create_function(preprocess), expected_max)) == expected_max
    with pytest.raises(InputError, match=rf"Set data\.input_max: {expected_max}\."):
        build_model(create_function(preprocess), 256 - expected_max)


@pytest.mark.parametrize("input_max", [1, 255])
@pytest.mark.parametrize(
    "preprocess",
    [
        lambda x: x,
        lambda x: layers.BatchNormalization()(x),
        lambda x: layers.Normalization()(x),
        lambda x: layers.Dropout(0.8)(layers.GaussianNoise(0.1)(x)),
        lambda x: layers.RandomZoom(0.3)(layers.RandomRotation(0.5)(layers.RandomFlip()(x))),
        lambda x: layers.UpSampling2D(8)(layers.AveragePooling2D(8)(x)),
        lambda x: (x - ops.mean(x, (1, 2, 3), True)) / ops.std(x, (1, 2, 3), True),
        lambda x: layers.Conv2D(8, 1, kernel_initializer="zeros")(x),
    ],
)
def test_model_without_range_dependent_preprocessing_accepts_both_ranges(preprocess, input_max):
    assert get_input_max(build_model(create_function(preprocess), input_max)) == input_max


def test_preprocessing_behind_a_grayscale_adapter_is_detected():
    def preprocess(x):
        return applications.mobilenet_v2.preprocess_input(layers.Conv2D(3, 1)(x))

    with pytest.raises(InputError, match="input_max: 255"):
        build_model(create_function(preprocess), shape=(8, 8, 1))
    adapter_only = create_function(lambda x: layers.Conv2D(3, 1, kernel_initializer="zeros")(x))
    assert build_model(adapter_only, shape=(8, 8, 1)).layout == (8, 8, 1)


def test_application_with_built_in_preprocessing_is_detected():
    @functools.cache
    def get_stem():
        base = applications.MobileNetV3Small(
            (32, 32, 3), minimalistic=True, include_top=False, weights=None
        )
        return keras.Model(base.input, base.layers[4].output)

    build = create_function(lambda x: get_stem()(x))
    with pytest.raises(InputError, match="input_max: 255"):
        build_model(build, shape=(32, 32, 3))
    assert get_input_max(build_model(build, 255, shape=(32, 32, 3))) == 255


# Shared state


def create_base():
    regularizer = keras.regularizers.L2(0.1)
    return keras.Sequential(
        [
            keras.Input(SHAPE),
            layers.Conv2D(4, 3, kernel_regularizer=regularizer),
            layers.BatchNormalization(),
            layers.Dropout(0.2),
            layers.Flatten(),
        ]
    )


def share_base():
    base = create_base()
    return lambda *args: keras.Sequential([keras.Input(SHAPE), base, layers.Dense(3)])


def share_graph():
    base = create_base()
    return lambda *args: keras.Model(base.inputs[0], layers.Dense(3)(base.outputs[0] * 2))


def share_unbuilt_layers():
    shared_layers = [layers.Flatten(), layers.Dense(5), layers.Dense(3)]
    return lambda *args: keras.Sequential(shared_layers)


def share_cached_base():
    get_base = functools.cache(create_base)
    return lambda *args: keras.Sequential([get_base(), layers.Dense(3)])


def share_compiled_model():
    model = keras.Sequential([create_base(), layers.Dense(3)])
    model.compile(keras.optimizers.Adam(0.1), lambda y, p: LOSS(y, p), metrics=["accuracy"])
    return lambda *args: model


def share_optimizer():
    class Schedule(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.1 / (1 + ops.cast(step, "float32"))

    optimizer = keras.optimizers.Adam(Schedule())

    def build(*args):
        model = create_function()(*args)
        model.compile(optimizer, LOSS)
        return model

    return build


def share_base_in_subclass():
    base = create_base()

    class Classifier(keras.Model):
        def __init__(self):
            super().__init__()
            self.blocks = {"base": [base]}
            self.dense = layers.Dense(3)
            self.extract_features = lambda x: self.blocks["base"][0](x)

        def call(self, x):
            return self.dense(self.extract_features(x))

    return lambda *args: Classifier()


def train_from_seed(factory):
    """Return the weights before and after one step, and the model."""
    keras.utils.set_random_seed(1)
    model = build_model(factory).model
    initial_weights = model.get_weights()
    if not model.compiled:
        model.compile(keras.optimizers.Adam(0.1), LOSS)
    model.jit_compile, model.run_eagerly = False, True
    model.train_on_batch(IMAGES, np.arange(len(IMAGES)) % 3)
    return initial_weights, model.get_weights(), model


@pytest.mark.parametrize(
    "create_build_function",
    [
        create_function,
        share_base,
        share_graph,
        share_unbuilt_layers,
        share_cached_base,
        share_compiled_model,
        share_optimizer,
        share_base_in_subclass,
    ],
)
def test_every_job_starts_from_the_same_state(create_build_function):
    factory = CustomModelFactory(create_build_function())
    initial_weights, trained_weights, first_model = train_from_seed(factory)
    assert not np.array_equal(initial_weights[0], trained_weights[0])
    keras.backend.clear_session(free_memory=False)
    np.testing.assert_equal(train_from_seed(factory)[:2], (initial_weights, trained_weights))

    # The inference copy is a further build, whose weights and dtypes are then overwritten.
    inference_model = build_model(factory).model
    inference_model.set_weights([np.zeros_like(weight) for weight in initial_weights])
    for layer in keras_internals.flatten_layers(inference_model):
        layer.dtype_policy = "mixed_float16"
    np.testing.assert_equal(first_model.get_weights(), trained_weights)
    assert {x.compute_dtype for x in keras_internals.flatten_layers(first_model)} == {"float32"}


def test_copy_of_a_shared_base_keeps_its_function_regularizer_and_frozen_layers():
    base = create_base()
    base.layers[1].trainable = False
    model = keras.Sequential([base, layers.Dense(3)])
    model_copy = build_model(lambda *args: model).model
    np.testing.assert_array_equal(model_copy(IMAGES), model(IMAGES))
    assert [w.trainable for w in model_copy.weights] == [w.trainable for w in model.weights]
    assert float(sum(model_copy.losses)) == float(sum(model.losses)) > 0
    model_copy.save("copy.keras")
    np.testing.assert_array_equal(keras.saving.load_model("copy.keras")(IMAGES), model(IMAGES))


def test_freezing_a_shared_base_does_not_affect_later_candidates():
    base = create_base()

    def build(params, *args):
        if params["freeze"]:
            base.trainable = False
        return keras.Sequential([base, layers.Dense(3)])

    models = [build_model(build, freeze=freeze).model for freeze in (True, False, True)]
    assert [len(model.trainable_weights) for model in models] == [2, 6, 2]
    assert [model.layers[0].trainable for model in models] == [False, True, False]


def test_module_level_weights_do_not_depend_on_the_first_jobs_seed(tmp_path):
    source = """
        import keras
        base = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Dense(2)])

        def build(params, shape, classes):
            return keras.Sequential([base, keras.layers.Flatten(), keras.layers.Dense(classes)])
    """
    weights = []
    for seed in (1, 2):
        keras.utils.set_random_seed(seed)
        path = write_file(tmp_path / f"shared_{seed}.py", source)
        factory = CustomModelFactory(ModelFile.read(f"{path}:build"))
        weights.append(build_model(factory).model.get_weights())
    np.testing.assert_array_equal(weights[0][0], weights[1][0])
    assert not np.array_equal(weights[0][2], weights[1][2])
    assert pickle.loads(pickle.dumps(factory)) == factory


# Reuse of compiled functions

PARAMS = {"units": 4, "learning_rate": 0.1}


@pytest.mark.parametrize(
    ("read_params", "expected"),
    [
        (lambda params: None, {}),
        (lambda params: params["units"], {"units": 4}),
        (lambda params: (params.get("units"), params.get("depth")), {"units": 4}),
        (lambda params: "learning_rate" in params, {"learning_rate": 0.1}),
        (lambda params: dict(**params), None),
        (lambda params: {**params}, None),
        (lambda params: {"units": 2} | params, None),
        (lambda params: json.dumps(params), None),
        (lambda params: copy.deepcopy(params), None),
        (lambda params: f"{params}", None),
        (lambda params, retained=[]: retained.append(params), None),
    ],
)
def test_static_params_hold_all_that_the_function_may_have_read(read_params, expected):
    def build(params, *args):
        read_params(params)
        return keras.Sequential([layers.Flatten(), layers.Dense(3)])

    assert build_model(build, **PARAMS).static_params == expected


def test_static_params_of_a_keras_tuner_function():
    def build(hp):
        dense = layers.Dense(hp.Int("units", 2, 8), hp.get("activation"))
        return keras.Sequential([layers.Flatten(), dense, layers.Dense(3)])

    factory = CustomModelFactory(build, 1, frozenset({"activation", "learning_rate"}))
    built_model = build_model(factory, activation="relu", **PARAMS)
    assert built_model.static_params == {"activation": "relu", "units": 4}
    assert built_model.params == {"activation": "relu"} | PARAMS


# Output format and errors


class GateDefinedLast(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense, self.gate = layers.Dense(3), layers.Dense(3, "sigmoid")

    def call(self, x):
        x = ops.mean(x, (1, 2))
        return self.dense(x * self.gate(x))


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (create_function(), "logits"),
        (create_function(head=lambda x: layers.Dense(3, "softmax")(x)), "probabilities"),
        (create_function(head=lambda x: ops.softmax(layers.Dense(3)(x))), "probabilities"),
        (create_function(head=lambda x: ops.log(layers.Dense(3, "softmax")(x))), "logits"),
        (lambda *args: GateDefinedLast(), "logits"),
    ],
)
def test_output_kind_is_detected(build, expected):
    assert build_model(build).outputs == expected


class OverridesFit(keras_tuner.HyperModel):
    def fit(self, hp, model, *args, **kwargs):
        return model.fit(*args, **kwargs)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (create_function(lambda x: layers.Dence(3)(x)), r"(?s)test_custom\.py.*Dence"),
        (create_function(lambda x: layers.Dense(3, "rleu")(x)), r"(?s)test_custom\.py.*rleu"),
        (lambda params, *args: params["unit"], "KeyError: 'unit'"),
        (create_function(head=lambda x: layers.Dense(5)(x)), r"End it with Dense\(3\)"),
        (create_function(head=lambda x: [x, x]), "several outputs"),
        (lambda *args: create_function()({}, (28, 28, 1), 3), r"data\.size"),
        (lambda *args: None, "must return a keras.Model"),
        (lambda params, shape: None, r"must take .* not \(params, shape\)"),
        (OverridesFit, r"OverridesFit\.fit is overridden"),
    ],
)
def test_programming_errors_stop_the_run(build, message):
    with pytest.raises(InputError, match=message):
        build_model(build)


@pytest.mark.parametrize("has_input_layer", [True, False])
def test_candidate_that_does_not_fit_the_image_fails_alone(has_input_layer):
    def build(hp):
        inputs = [keras.Input(SHAPE)] if has_input_layer else []
        convolution = layers.Conv2D(2, hp.Choice("kernel", [9, 3]))
        return keras.Sequential([*inputs, convolution, layers.Flatten(), layers.Dense(3)])

    factory = CustomModelFactory(build)
    with pytest.raises(ValueError) as raised:
        build_model(factory)
    assert classify_error(raised.value) is ErrorKind.CANDIDATE
    assert raised.value.declared_parameters[1]["kernel"].domain == Choice((9, 3))
    assert build_model(factory, kernel=3).params == {"kernel": 3}


class DeclaresAhead(keras_tuner.HyperModel):
    def declare_hyperparameters(self, hp):
        hp.Choice("units", [4, 6])

    def build(self, hp):
        return keras.Sequential([layers.Flatten(), layers.Dense(hp.get("units")), layers.Dense(3)])


@pytest.mark.parametrize("code", [DeclaresAhead, DeclaresAhead(tunable=False)])
def test_declare_hyperparameters_defines_the_space(code):
    assert build_model(code).declared["units"].domain == Choice((4, 6))
    assert build_model(code, units=6).model.layers[1].units == 6
