"""The tables of docs/metrics.md: FBeta against Keras and scikit-learn, and its time per step."""

import time

import keras
import numpy as np
from sklearn.metrics import fbeta_score

from fbeta_tuner import FBeta
from fbeta_tuner.data.profile import DatasetProfile
from fbeta_tuner.models.cnn import CnnFactory
from fbeta_tuner.records import DeviceInfo
from fbeta_tuner.spaces.parameters import Space

Y_TRUE, Y_PRED, ONE_HOT_3 = np.array([0, 0, 0, 1, 1, 2]), [0, 0, 1, 1, 2, 2], np.eye(3)
ONE_HOT_2 = np.eye(2)
# A name, the batches of (labels, scores, weights), beta, and scikit-learn's (labels, predictions).
CASES = [
    ("One-hot labels", [(ONE_HOT_3[Y_TRUE], ONE_HOT_3[Y_PRED], None)], 2.0, (Y_TRUE, Y_PRED)),
    ("`beta=2`, an integer", [(ONE_HOT_3[Y_TRUE], ONE_HOT_3[Y_PRED], None)], 2, (Y_TRUE, Y_PRED)),
    ("Integer labels", [(Y_TRUE, ONE_HOT_3[Y_PRED], None)], 2.0, (Y_TRUE, Y_PRED)),
    ("Labels shaped (N, 1)", [(Y_TRUE[:, None], ONE_HOT_3[Y_PRED], None)], 2.0, (Y_TRUE, Y_PRED)),
    ("A class that never occurs", [(ONE_HOT_3[:2], ONE_HOT_3[:2], None)], 2.0, ([0, 1], [0, 1])),
    ("Tied scores", [(ONE_HOT_3[Y_TRUE], np.ones((6, 3)) / 3, None)], 2.0, (Y_TRUE, [0] * 6)),
    ("A top logit of 0", [(ONE_HOT_3[Y_TRUE], ONE_HOT_3[Y_PRED] - 1, None)], 2.0, (Y_TRUE, Y_PRED)),
    (
        "One sigmoid output",
        [([[0], [0], [0], [1]], [[0.1], [0.2], [0.3], [0.9]], None)],
        2.0,
        ([0, 0, 0, 1],) * 2,
    ),
    (
        "Weights of 1e-8",
        [(ONE_HOT_3[Y_TRUE], ONE_HOT_3[Y_PRED], [1e-8] * 6)],
        2.0,
        (Y_TRUE, Y_PRED),
    ),
    (
        "2^24 true positives, then 2,000 one by one",
        [
            (ONE_HOT_2[[0, 1]], ONE_HOT_2[[0, 0]], [2**24, 2**24]),
            *[(ONE_HOT_2[:1], ONE_HOT_2[:1], [1])] * 2000,
        ],
        2.0,
        ([0, 1] + [0] * 2000, [0] * 2002),
    ),
]


def format_accumulated_score(create_metric, batches):
    try:
        metric = create_metric()
        for labels, scores, weights in batches:
            metric.update_state(
                np.array(labels), np.float32(scores), weights and np.float32(weights)
            )
        return f"{float(metric.result()):.6f}"
    except ValueError:
        return "error"


def generate_comparison_rows():
    yield "| Input (macro F2) | Keras | `FBeta` | scikit-learn |\n|---|---|---|---|"
    for name, batches, beta, (labels, y_pred) in CASES:
        weights = batches[0][2] and np.concatenate([batch[2] for batch in batches])
        keras_score = format_accumulated_score(
            lambda beta=beta: keras.metrics.FBetaScore("macro", beta), batches
        )
        fbeta_tuner_score = format_accumulated_score(lambda beta=beta: FBeta(beta), batches)
        expected = fbeta_score(labels, y_pred, beta=beta, average="macro", sample_weight=weights)
        yield f"| {name} | {keras_score} | {fbeta_tuner_score} | {expected:.6f} |"


def measure_step_times():
    """Return the milliseconds per step of the built-in CNN, without the metric and with it."""
    profile, step_count = DatasetProfile((28, 28, 1), (5000,) * 10, 33, 78, False), 50
    x, y = (
        np.random.rand(128 * step_count, 28, 28, 1).astype("float32"),
        np.arange(128 * step_count) % 10,
    )
    models, times = [], []
    for metrics in ([], [FBeta(2)]):
        params = Space(CnnFactory().get_search_space(profile, None, DeviceInfo())).fill_defaults({})
        models.append(CnnFactory().build_model(params, profile).model)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        models[-1].compile("adamw", loss, metrics=metrics, steps_per_execution=step_count)
    for model in models * 25:
        start_time = time.perf_counter()
        model.fit(x, y, 128, verbose=0)
        times.append(1000 * (time.perf_counter() - start_time) / step_count)
    return np.median(np.reshape(times, (-1, 2))[1:], axis=0)


if __name__ == "__main__":
    print(*generate_comparison_rows(), sep="\n")
    print("A step without and with FBeta: {:.2f} ms, {:.2f} ms".format(*measure_step_times()))
