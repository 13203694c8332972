import json
import shutil

import keras
import numpy as np
import pytest
from sklearn.metrics import fbeta_score

from fbeta_tuner import InputError, RunError, decide, export, load_best, verify, write_report
from fbeta_tuner.cli.main import main
from fbeta_tuner.results.artifacts import find_model_damage
from fbeta_tuner.results.keras_scoring import _compute_compiled_fbetas, compute_keras_fbetas
from fbeta_tuner.results.saved_model import load_model
from tests.helpers import load_shuffled_digits, read_summary, save_digits


def test_moved_run_verifies_on_moved_data(run, digits_npz, capsys):
    assert main(["verify", str(run), "--data", str(shutil.copy(digits_npz, "copy.npz"))]) == 0
    output = capsys.readouterr().out
    assert "Verified" in output and "baseline.test_fbeta 0.1" in output


def test_other_data_is_refused(run):
    with pytest.raises(InputError, match="not what the run was made with"):
        verify(run, save_digits("other.npz", y_test=load_shuffled_digits()[1][:397]))


def test_altered_weights_fail_verification(run, capsys):
    model = keras.saving.load_model(run / "best.keras")
    model.set_weights([w[..., ::-1] if w.ndim == 2 else w for w in model.get_weights()])
    model.save(run / "best.keras")
    assert main(["verify", str(run)]) == 1
    message = capsys.readouterr().err
    assert "test.fbeta" in message and "val_fbeta" in message and "weights" in message
    assert "has changed since it was verified" in write_report(run).read_text()
    with pytest.raises(RunError, match="not the verified ones"):
        decide(run, 4, "new")


def test_altered_recorded_score_fails_verification(run):
    summary = read_summary(run)
    summary["test"]["fbeta"] -= 1e-5
    (run / "summary.json").write_text(json.dumps(summary))
    with pytest.raises(RunError, match=r"failed:\n  test\.fbeta: .* as recorded$"):
        verify(run)


def test_summary_with_missing_field_is_named_as_damaged(run):
    summary = read_summary(run)
    del summary["rule"]["offsets"]
    (run / "summary.json").write_text(json.dumps(summary))
    with pytest.raises(InputError, match=r"summary\.json is damaged: rule\.offsets"):
        verify(run)


@pytest.mark.parametrize(
    "command",
    [verify, load_best, write_report, lambda r: decide(r, 2, "new"), lambda r: export(r, "onnx")],
)
def test_every_command_names_truncated_model_as_damaged(run, command):
    (run / "best.keras").write_bytes((run / "best.keras").read_bytes()[:5000])
    with pytest.raises(RunError, match=r"best\.keras is damaged.*tune command again"):
        command(run)


def test_corrupt_byte_in_weights_is_detected(run):
    content = bytearray((run / "best.keras").read_bytes())
    content[-5000] ^= 1
    (run / "best.keras").write_bytes(content)
    assert "model.weights.h5 fails its checksum" in find_model_damage(run / "best.keras")


@pytest.mark.parametrize("average", ["macro", "weighted"])
@pytest.mark.parametrize("compute_fbetas", [compute_keras_fbetas, _compute_compiled_fbetas])
def test_batching_and_padding_do_not_change_the_score(compute_fbetas, average, monkeypatch):
    monkeypatch.setattr("fbeta_tuner.results.keras_scoring.METRIC_BATCH_VALUES", 4 * 30)
    rng = np.random.default_rng(0)
    subsets = [
        (rng.integers(0, 3, count), rng.dirichlet([1, 1, 1, 0.01], count)) for count in (7, 100)
    ]
    expected = [fbeta_score(y, s.argmax(1), beta=2, average=average) for y, s in subsets]
    assert compute_fbetas({"beta": 2, "average": average}, subsets) == pytest.approx(expected)


@pytest.mark.parametrize("average", ["macro", "samples"])
def test_padding_does_not_change_a_multilabel_score(average):
    rng = np.random.default_rng(0)
    subsets = [(np.uint8(rng.random((n, 3)) < 0.4), rng.random((n, 3))) for n in (7, 100)]
    options = {"beta": 2, "average": average, "zero_division": 0}
    expected = [fbeta_score(y, scores >= 0.5, **options) for y, scores in subsets]
    actual = _compute_compiled_fbetas(options | {"multilabel": True}, subsets)
    assert actual == pytest.approx(expected)


def test_unregistered_layer_is_named(tmp_path):
    class Doubler(keras.layers.Layer):
        def call(self, inputs):
            return 2 * inputs

    keras.Sequential([keras.Input((2,)), Doubler()]).save(tmp_path / "custom.keras")
    with pytest.raises(RunError, match=r"custom objects Doubler\. .*--code"):
        load_model(tmp_path / "custom.keras")
