import ast
import json
import os
import shutil
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from wsgiref.util import setup_testing_defaults

import keras
import numpy as np
import onnxruntime
import optuna_dashboard
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from optuna.storages.journal import JournalFileBackend, JournalStorage
from PIL import Image

from fbeta_tuner import InputError, RunError, export, load_best
from fbeta_tuner.data.image_files import resize_image, resize_values
from fbeta_tuner.data.pixels import PixelFormat
from fbeta_tuner.results import artifacts
from fbeta_tuner.results.export.formats import FORMATS, InputSpec
from fbeta_tuner.results.export.graph import ServingGraph
from fbeta_tuner.results.export.parity import ParityOutputs, check_parity
from fbeta_tuner.results.export.resizing import resize_pixels
from fbeta_tuner.results.report.optuna_study import write_journal
from fbeta_tuner.results.run_directory import RunDirectory
from fbeta_tuner.results.summary import require_summary
from fbeta_tuner.spaces.parameters import Space
from tests.helpers import (
    load_shuffled_digits,
    make_random_images,
    read_summary,
    run_cli,
    run_export_example,
    save_digits,
    write_file,
)

requires_tensorflow = pytest.mark.skipif(
    keras.backend.backend() != "tensorflow", reason="only a worker converts under other back ends"
)


@pytest.mark.parametrize("format", ["onnx", "litert", "saved_model"])
@pytest.mark.slow
def test_example_classifies_a_file_of_another_size_as_predict_does(
    format, private_run, monkeypatch
):
    monkeypatch.setenv("KERAS_BACKEND", "jax")  # which has no converters of its own
    directory = RunDirectory(shutil.copytree(private_run, Path("moved")))
    earlier = directory.path / FORMATS[format].default_name
    earlier.mkdir() if format == "saved_model" else earlier.touch()
    artifacts.record_export(directory, earlier)
    result = export(directory.path, format)
    assert (result.path, result.input_kind) == (earlier, "original file")
    assert result.input_count > 90 and result.difference < 1e-4
    photo = Path("photo.jpg").absolute()
    Image.fromarray(load_shuffled_digits()[0][0]).resize((300, 211)).convert("RGB").save(photo)
    variables = run_export_example(result, photo)
    expected = private_run.predict(photo)
    for prefix, name in (("score", "scores"), ("probability", "probabilities")):
        columns = expected[[f"{prefix}_{label}" for label in "abc"]]
        np.testing.assert_allclose(variables[name], columns, atol=1e-4)
    metadata = variables["metadata"]
    assert metadata["classes"] == ["a", "b", "c"] and metadata["objective"]["average"] == "macro"
    assert metadata["input"]["shape"] == [None, None, None, 1]
    assert "patient" not in json.dumps(metadata)
    pixels = np.float32(make_random_images(1, (16, 16, 1)))
    first_output = run_first_output(format, result.path, pixels)
    np.testing.assert_allclose(first_output, load_best(private_run)(pixels), atol=1e-4)


def run_first_output(format, path, pixels):
    """Run an export at the training size, without knowing the names of its outputs."""
    if format == "onnx":
        return onnxruntime.InferenceSession(path).run(None, {"pixels": pixels})[0]
    if format == "saved_model":
        loaded = tf.saved_model.load(str(path))
        return loaded.serve(pixels)
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], pixels)
    interpreter.invoke()
    scores = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
    by_signature = Interpreter(str(path)).get_signature_runner()(pixels=pixels)
    np.testing.assert_allclose(next(iter(by_signature.values())), scores, atol=1e-6)
    return scores


@pytest.mark.parametrize(
    "size", [(24, 32), (100, 77), (5, 9), (12, 50), (1, 1), (600, 801), (90, 20)]
)
def test_graph_resizes_as_training_does(size):
    pixels, image = PixelFormat(12, 16, 3, max_value=255), make_random_images(1, (*size, 3))
    expected = resize_image(Image.fromarray(image[0]), pixels)
    resized = keras.ops.convert_to_numpy(resize_pixels(np.float32(image), pixels))
    np.testing.assert_array_equal(resized[0], expected)


def test_graph_clips_deep_values_before_it_resizes_them():
    pixels = PixelFormat(4, 4, 1, scale=0.25, offset=200, clip_min=0, clip_max=255, max_value=220)
    values = np.random.default_rng(0).uniform(-800, 220, (11, 9, 1)).astype("float32")
    values[3, 3] = -9999
    resized = keras.ops.convert_to_numpy(resize_pixels(values[None], pixels))[0]
    expected = resize_values(pixels.normalize(values), pixels)
    np.testing.assert_allclose(pixels.normalize(resized), expected, atol=1e-3)


def test_example_encodes_a_table_as_predict_does(table_run, customers_csv):
    result, text = export(table_run, "litert", "m.tflite"), customers_csv.read_text()
    for spelling in ("unseen", "", "PLUS ", "?"):
        text = text.replace(",plus,", f",{spelling},", 3)
    text = text.replace(",True,", ",yes,", 3).replace(",,basic", ",n/a,basic")
    variables = run_export_example(result, write_file(Path("new.csv"), text))
    expected = table_run.predict("new.csv")
    np.testing.assert_allclose(variables["scores"][:, 1], expected["score_yes"], atol=1e-4)
    probabilities = variables["probabilities"][:, 1]
    np.testing.assert_allclose(probabilities, expected["probability_yes"], atol=1e-4)
    with pytest.raises(ValueError, match="51,5"):
        run_export_example(result, write_file(Path("new.csv"), text.replace("n/a", '"51,5"')))


def test_multilabel_example_prints_each_predicted_label(multilabel_run, capsys):
    result, images = export(multilabel_run, "onnx", "m.onnx"), load_shuffled_digits()[0][:20]
    np.save("images.npy", images)
    capsys.readouterr()
    run_export_example(result, "images.npy")
    actual = [list(ast.literal_eval(line)) for line in capsys.readouterr().out.splitlines()]
    session = onnxruntime.InferenceSession("m.onnx")
    assert [output.name for output in session.get_outputs()] == ["scores", "probabilities"]
    assert session.get_inputs()[0].shape == ["batch", 8, 8, 1]
    is_predicted = load_best(multilabel_run).predict_on_batch(images[..., None]) >= 0.5
    assert actual == [np.array(multilabel_run.classes)[row].tolist() for row in is_predicted]


def test_metadata_file_does_not_replace_a_file_of_the_user(binary_run):
    Path("m.tflite.json").write_text("notes")
    with pytest.raises(InputError, match=r"m\.tflite\.json exists"):
        export(binary_run, "litert", "m.tflite")
    assert os.listdir() == ["m.tflite.json"]


@pytest.mark.parametrize("name", ["scores", "probabilities", "file_scores"])
def test_parity_check_refuses_a_wrong_output(binary_run, name):
    summary, scores = require_summary(binary_run.directory), np.array([[0.9, 0.1]])
    outputs = ParityOutputs(scores, scores, summary.calibrator.apply(scores), scores)
    assert check_parity("onnx", summary, outputs) == (0, 0)
    with pytest.raises(RunError, match="It was not written"):
        check_parity("onnx", summary, replace(outputs, **{name: getattr(outputs, name) + 0.05}))


@pytest.mark.parametrize("was_exported", [False, True])
def test_foreign_or_edited_file_is_not_replaced(run, was_exported):
    path = run / "best.onnx"
    if was_exported:
        path.write_text("exported")
        artifacts.record_export(RunDirectory(run), path)
    path.write_text("quantized by the user")
    with pytest.raises(InputError, match="not an unmodified export"):
        export(run, "onnx")
    assert path.read_text() == "quantized by the user"


@pytest.mark.parametrize("command", ["export", "extend"])
def test_format_1_export_is_archived_when_it_is_superseded(command):
    path = shutil.copytree(Path(__file__).parent / "format-1", Path("old"))
    (path / "best.onnx").write_text("exported by format 1")
    if command == "export":
        assert "synthetic inputs" in run_cli("export", path, "--format", "onnx").stdout
        assert (path / "best.onnx").stat().st_size > 1000
    else:
        artifacts.archive_result(RunDirectory(path))
    assert (path / "previous/1/best.onnx").read_text() == "exported by format 1"


def test_other_data_is_refused(run):
    with pytest.raises(InputError, match="not what the run was made with"):
        export(run, "onnx", data=save_digits("other.npz", y_test=np.arange(397) % 10))


def convert_layers(format, *layers):
    """Convert a model of `layers`. Return its Keras scores and the export's, for random images."""
    inputs = keras.Input((4, 4, 3))
    body = keras.Sequential([*layers, keras.layers.Flatten(), keras.layers.Dense(3, "softmax")])
    model, export_format = keras.Model(inputs, body(inputs)), FORMATS[format]
    specs = [InputSpec("pixels", inputs.shape)]
    graph = ServingGraph(model, specs, export_format.output_names, keras.ops.square, None)
    converter, path = (
        import_module(export_format.converter_module),
        Path(export_format.default_name),
    )
    converter.write_model(graph, path, {})
    images = np.float32(make_random_images(3, (4, 4, 3))) / 255
    return model(images, training=False), converter.load_runner(graph, path)([images])[0]


@requires_tensorflow
@pytest.mark.filterwarnings("ignore::DeprecationWarning:gast")
@pytest.mark.parametrize("format", ["onnx", "litert"])
def test_training_layers_are_dropped_and_gelu_and_recurrence_convert(format):
    expected, actual = convert_layers(
        format,
        keras.layers.RandomFlip(),
        keras.layers.RandomRotation(0.2),
        keras.layers.GaussianNoise(0.5),
        keras.layers.Dense(2, "gelu"),
        keras.layers.Reshape((2, 16)),
        keras.layers.GRU(3, dropout=0.5),
    )
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@requires_tensorflow
@pytest.mark.parametrize("format", ["onnx", "litert"])
def test_unsupported_operation_is_named_with_its_layer(format):
    layer = keras.layers.Activation(tf.math.bessel_i0e, name="bessel_1")
    with pytest.raises(RunError, match=r"BesselI0e, in layer 'bessel_1' \(Activation\)"):
        convert_layers(format, layer)


def test_journal_opens_in_optuna_dashboard(completed_run):
    journal = shutil.copy(completed_run / "optuna.journal", "optuna.journal")
    app = optuna_dashboard.wsgi(JournalStorage(JournalFileBackend(journal)))
    request = {"PATH_INFO": "/api/studies/0"}
    setup_testing_defaults(request)
    study = json.loads(b"".join(app(request, lambda *_: None)))
    assert len(study["trials"]) == 3
    assert study["best_trials"][0]["values"] == [read_summary(completed_run)["val_fbeta"]]


def test_journal_needs_no_symbolic_links(monkeypatch):
    def refuse_symlink(*args):
        raise PermissionError("this file system has no symbolic links")

    monkeypatch.setattr(os, "symlink", refuse_symlink)
    write_journal(Path("optuna.journal"), [], Space({}))
    assert os.listdir() == ["optuna.journal"]
