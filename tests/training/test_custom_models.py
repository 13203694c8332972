"""Training users' models, in this process."""

from dataclasses import replace

import keras
import numpy as np
import pytest
from keras import layers, ops

from fbeta_tuner import FBeta, InputError
from fbeta_tuner.models.base import ConstraintViolationError, DivergenceError
from fbeta_tuner.records import TrainingLimits
from fbeta_tuner.training import backends
from fbeta_tuner.training.inference import build_inference_model
from fbeta_tuner.training.messages import TrainingRequest
from fbeta_tuner.training.trainer import train
from fbeta_tuner.utils.files import deserialize_arrays
from tests.helpers import load_shuffled_digits
from tests.training.helpers import compute_accuracy, create_context, run_job


def create_builder(*create_layers, loss=None, shape=(8, 8, 1), optimizer=None):
    def build(params, *_):
        tail = [create_layer() for create_layer in create_layers]
        model = keras.Sequential([keras.Input(shape), layers.Flatten(), *tail])
        if loss:
            create_optimizer = optimizer or (lambda: keras.optimizers.Adam(0.03))
            model.compile(create_optimizer(), loss, metrics=[FBeta()])
        return model

    return build


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.flatten, self.dense = layers.Flatten(), layers.Dense(10)

    def call(self, x):
        return ops.softmax(self.dense(self.flatten(x)))


def build_functional(params, shape, class_count):
    pixels = keras.Input(shape)
    x = layers.Lambda(lambda x: x * 2 - 1)(layers.Flatten()(pixels))
    return keras.Model(pixels, layers.Dense(class_count)(x))


def build_functional_with_loss(params, shape, class_count):
    model = build_functional(params, shape, class_count)
    model.compile(
        keras.optimizers.Adam(0.03), lambda y, p: keras.losses.categorical_crossentropy(y, p, True)
    )
    return model


def create_logits():
    return layers.Dense(10)


def create_softmax():
    return layers.Dense(10, "softmax")


def create_scheduled_optimizer():
    return keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.03, 200))


def get_kernel(result):
    return deserialize_arrays(result.weights)["0"]


@pytest.mark.parametrize(
    "build",
    [
        create_builder(create_softmax, shape=(8, 8)),
        create_builder(create_logits, layers.Softmax, shape=(64,)),
        create_builder(create_softmax, loss="sparse_categorical_crossentropy"),
        create_builder(create_softmax, loss=["categorical_crossentropy"]),
        create_builder(
            create_logits,
            loss=lambda y, p: keras.losses.sparse_categorical_crossentropy(y, p, True),
        ),
        lambda params, shape, class_count: Subclassed(),
        build_functional,
        build_functional_with_loss,
    ],
)
def test_custom_model_learns_and_is_saved_without_its_code(build):
    context = create_context(build)
    result = run_job(context)
    assert compute_accuracy(context, result) > 0.88
    assert result.probabilities.max() > 0.9  # softmax was not applied twice
    saved = build_inference_model(context, result.params, result.weights).to_json()
    assert not any(name in saved for name in ("FBeta", "Lambda", "Subclassed"))


@pytest.mark.parametrize(
    ("activation", "loss"), [("sigmoid", "binary_crossentropy"), ("sigmoid", None), (None, None)]
)
def test_single_output_serves_two_classes(activation, loss):
    build = create_builder(lambda: layers.Dense(1, activation), loss=loss)
    context = create_context(build, load_shuffled_digits()[1] % 2)
    assert compute_accuracy(context, run_job(context)) > 0.84


@pytest.mark.parametrize(
    ("create_optimizer", "is_trained"),
    [
        (lambda: keras.optimizers.SGD(0.0), False),
        (create_scheduled_optimizer, True),
        # At a momentum of 1, the moving average stays at the weights after the first step.
        (lambda: keras.optimizers.Adam(0.03, use_ema=True, ema_momentum=1.0), False),
        (lambda: keras.optimizers.Adam(0.03, use_ema=True, ema_momentum=0.5), True),
    ],
)
def test_compiled_model_keeps_its_optimizer(create_optimizer, is_trained):
    loss = "categorical_crossentropy"
    context = create_context(create_builder(create_softmax, loss=loss, optimizer=create_optimizer))
    accuracy = compute_accuracy(
        context, train(context, TrainingRequest({}, 0, TrainingLimits(8000)))
    )
    assert accuracy > 0.88 if is_trained else accuracy < 0.3


def test_unread_learning_rate_replaces_that_of_a_compiled_model():
    context = create_context(create_builder(create_softmax, loss="categorical_crossentropy"))
    frozen, trained = (run_job(context, learning_rate=rate) for rate in (0.0, 0.03))
    assert compute_accuracy(context, frozen) < 0.3 < 0.88 < compute_accuracy(context, trained)
    assert trained.timings.compile_seconds == 0


def test_regularizer_and_constraint_apply():
    def get_trained_kernel(**options):
        return get_kernel(
            run_job(create_context(create_builder(lambda: layers.Dense(10, **options))))
        )

    assert np.abs(get_trained_kernel(kernel_regularizer=keras.regularizers.L2(10))).max() < 0.05
    assert get_trained_kernel(kernel_constraint="non_neg").min() == 0


@keras.saving.register_keras_serializable("tests")
class HostOperation(layers.Layer):
    """Converts a tensor to NumPy, which no back end can trace."""

    def call(self, x, training=False):
        return x / float(ops.convert_to_numpy(ops.max(ops.stop_gradient(x)))) if training else x

    def compute_output_shape(self, shape):
        return shape


@keras.saving.register_keras_serializable("tests")
class TensorBranch(layers.Layer):
    def call(self, x):
        if ops.max(x) > 2:
            x = x / 255
        return x

    def compute_output_shape(self, shape):
        return shape


@pytest.mark.parametrize("layer", [HostOperation, TensorBranch])
def test_untraceable_model_falls_back(layer):
    context = create_context(create_builder(layer, create_logits))
    assert compute_accuracy(context, run_job(context, 3000)) > 0.8


def test_overridden_train_step_runs():
    calls = []

    class Counting(Subclassed):
        def train_step(self, *args):
            calls.append(args)
            return super().train_step(*args)

    def build(*_):
        model = Counting()
        model.compile(keras.optimizers.Adam(0.03), "categorical_crossentropy")
        return model

    context = create_context(build)
    assert compute_accuracy(context, run_job(context, 3000)) > 0.8
    assert calls


def test_bfloat16_falls_back_to_float32(monkeypatch):
    def build(*args):
        if keras.config.dtype_policy().compute_dtype != "float32":
            raise NotImplementedError("only float32")
        return create_builder(create_logits)(*args)

    monkeypatch.setattr(backends, "has_bfloat16", lambda: True)
    context = create_context(build)
    assert compute_accuracy(context, run_job(context)) > 0.88


def test_cached_custom_model_gives_the_result_of_a_new_one():
    build = create_builder(
        lambda: layers.Dropout(0.2), create_softmax, loss="categorical_crossentropy"
    )
    context = create_context(build)
    first, other, again = (run_job(context, 640, seed) for seed in (0, 1, 0))
    assert first.timings.compile_seconds > 0 == again.timings.compile_seconds
    np.testing.assert_array_equal(first.probabilities, again.probabilities)
    assert np.abs(get_kernel(first) - get_kernel(other)).max() > 0.2


def test_balancing_raises_minority_probability():
    labels = (load_shuffled_digits()[1] == 8).astype(int)
    context = create_context(create_builder(lambda: layers.Dense(2)), labels)
    baseline, *balanced = (
        run_job(context, 4000, balance=balance, balance_power=1).probabilities[:, 1].mean()
        for balance in ("none", "logit", "weights", "resample")
    )
    assert min(balanced) > 1.5 * baseline


def test_segment_continues_from_checkpoint():
    context, limits = create_context(create_builder(create_logits)), TrainingLimits(640)
    first = train(context, TrainingRequest({}, 0, limits, span=(0, 0.3)))
    request = TrainingRequest({}, 1, limits, 0, (0.3, 0.6), first.weights, first.optimizer)
    second = train(context, request)
    assert second.losses[0] < first.losses[0]
    step_counts = [deserialize_arrays(result.optimizer)["0"] for result in (first, second)]
    assert step_counts == [10, 20]


def test_divergence_and_size_fail_the_trial():
    hidden = [lambda: layers.Dense(64)] * 2
    context = create_context(create_builder(*hidden, create_logits))
    with pytest.raises(DivergenceError, match="diverged"):
        run_job(context, learning_rate=1e20)
    with pytest.raises(ConstraintViolationError, match="max_parameters"):
        run_job(replace(context, max_parameters=100))


class Unregistered(layers.Layer):
    def call(self, x):
        return x


@pytest.mark.parametrize(
    ("build", "params", "message"),
    [
        (create_builder(Unregistered, create_logits), {}, "register_keras_serializable"),
        (create_builder(create_logits, loss="mse"), {"balance": "logit"}, "keeps its loss"),
        (create_builder(create_logits, loss="mse"), {"smoothing": 0.1}, "not read 'smoothing'"),
        (
            create_builder(create_logits, loss="mse", optimizer=create_scheduled_optimizer),
            {},
            "not read 'learning_rate'",
        ),
        (create_builder(create_logits), {"optimizer": "adm"}, "Did you mean 'adam'"),
        (create_builder(lambda: layers.Dense(10, trainable=False)), {}, "no trainable weights"),
    ],
)
def test_unusable_model_is_refused(build, params, message):
    with pytest.raises(InputError, match=message):
        run_job(create_context(build), **params)
