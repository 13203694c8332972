"""Run by test_backends.py under another back end. It prints measurements as JSON."""

import json
from collections import Counter

import keras
import numpy as np
from keras import layers

from fbeta_tuner.records import TrainingLimits
from fbeta_tuner.training import backends
from fbeta_tuner.training.inference import build_inference_model, predict
from fbeta_tuner.training.messages import TrainingRequest
from fbeta_tuner.training.model_cache import get_model_cache
from fbeta_tuner.training.trainer import train
from tests.helpers import wait_until
from tests.training.helpers import compute_accuracy, create_context, get_default_params, run_job

SMALL_CNN = {"filters": 8, "dense_units": 0, "learning_rate": 0.03, "dropout": 0.1}


def build_compiled(params, shape, class_count):
    model = keras.Sequential(
        [keras.Input(shape), layers.Flatten(), layers.Dropout(0.1), layers.Dense(class_count)]
    )
    optimizer = keras.optimizers.Adam(0.03, use_ema=True, ema_momentum=0.5)
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def measure_learning():
    context = create_context()
    first, _, again = (run_job(context, 4000, seed, **SMALL_CNN) for seed in (0, 1, 0))
    model = build_inference_model(context, first.params, first.weights)
    saved, _ = predict(model, context.inputs[context.folds == 0])
    measurements = {
        "accuracy": compute_accuracy(context, first),
        "order_difference": float(np.abs(first.probabilities - again.probabilities).max()),
        "saved_difference": float(np.abs(first.probabilities - saved).max()),
    }
    context = create_context(build_compiled)
    return measurements | {"custom_accuracy": compute_accuracy(context, run_job(context, 4000))}


def measure_device_path():
    """Count XLA's compilations and the transfers, with implicit transfers forbidden."""
    import jax

    backend, counts = backends.get_backend(), Counter()
    backend.has_device_loop = True

    def count_compilation(event, seconds, **details):
        counts["compilations"] += event.endswith("backend_compile_duration")
        counts["step_compilations"] += event.endswith("backend_compile_duration") and (
            "run_loop" in details["fun_name"]
        )

    def count_calls(name):
        function = getattr(backend, name)
        setattr(backend, name, lambda tree: (counts.update([name]), function(tree))[1])

    jax.monitoring.register_event_duration_secs_listener(count_compilation)
    count_calls("copy_to_device")
    count_calls("copy_to_host")
    context = create_context()
    params = get_default_params(context) | SMALL_CNN | {"depth": 1}
    wider = params | {"filters": 9}
    train(context, TrainingRequest(params, 0, TrainingLimits(64), precompile=(wider,)))
    wait_until(lambda: len(get_model_cache(context).get_compile_keys()) == 2)
    jobs = [dict(counts)]
    for trial in range(9):
        counts.clear()
        tensors = {"dropout": trial / 20, "shift": trial / 50, "flip": ("none", "both")[trial % 2]}
        limits = TrainingLimits(64 * (1 + 10 * trial))
        with jax.transfer_guard("disallow"):
            train(
                context, TrainingRequest((wider if trial % 3 else params) | tensors, trial, limits)
            )
        jobs.append(dict(counts))
    backend.has_device_loop = False
    return {"jobs": jobs}


if __name__ == "__main__":
    backends.configure(1)
    measurements = {"device_count": backends.describe_device().device_count}
    if keras.backend.backend() == "jax":
        measurements |= measure_device_path()
    print(json.dumps(measurements | measure_learning()))
