"""Prediction, with a small fixed model in place of a trained one where no run is needed."""

import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

from fbeta_tuner import InputError, load_best, open_run, tune
from fbeta_tuner.data.pixels import PixelFormat
from fbeta_tuner.results.prediction import Predictor
from tests.data.helpers import load_arrays, save_image, save_tree
from tests.helpers import (
    QUICK,
    load_shuffled_digits,
    make_random_images,
    read_csv_rows,
    run_cli,
    save_class_directories,
)

X, Y = make_random_images(20), np.arange(20) % 2


def create_predictor(pixels):
    """Return a predictor whose `score_high` increases with the mean normalized pixel."""
    model = keras.Sequential(
        [
            keras.Input(pixels.shape),
            keras.layers.Rescaling(pixels.scale, pixels.offset),
            keras.layers.GlobalAveragePooling2D(),
            keras.layers.Dense(2, "softmax"),
        ]
    )
    model.set_weights([np.array([[0, 0.02]]), np.array([0, -0.02 * 127.5])])
    return Predictor(model, pixels, ["low", "high"])


def compute_scores(normalized):
    return pytest.approx(1 / (1 + np.exp(0.02 * (127.5 - normalized.mean(axis=(1, 2))))), abs=1e-5)


@pytest.fixture(scope="module")
def predictor():
    return create_predictor(load_arrays((X, Y)).input_format)


def test_directories_to_predictions_with_escaped_formulas(tmp_path):
    names = ["=1+1", "café", "plain"]
    photos = save_class_directories(tmp_path / "photos", names, each=40)
    run = tune({"search": QUICK | {"epochs": 30}}, data=photos)
    model = load_best(run)
    assert model.class_names == names and model.input_shape == (None, 16, 16, 1)
    digits, labels = load_shuffled_digits()
    Image.fromarray(digits[labels == 0][-1]).convert("RGB").resize((50, 50)).save("@new.jpg")
    Path("photos/plain/broken.png").touch()
    result = run_cli("predict", run.path, "@new.jpg", "photos", "--output", "p.csv", status=2)
    assert "broken.png" in result.stderr
    first, *rows = read_csv_rows("p.csv")
    assert (first["path"], first["label"]) == ("'@new.jpg", "'=1+1") and len(rows) == 120
    assert (
        np.mean([row["label"].lstrip("'") == Path(row["path"]).parent.name for row in rows]) > 0.95
    )
    assert model.predict_files("@new.jpg").score[0] == pytest.approx(
        float(first["score"]), abs=1e-5
    )


def test_run_predicts_as_its_saved_model(completed_run):
    run, digits = open_run(completed_run), load_shuffled_digits()[0][:50]
    expected = load_best(run).predict(digits[..., None], verbose=0).argmax(axis=1)
    assert run.predict(digits).label.tolist() == expected.tolist()


def test_array_forms_give_the_same_scores(predictor):
    np.save("x.npy", X)
    np.savez("x.npz", x=X, y=Y)
    color = np.stack([X] * 3, axis=-1)
    for inputs in (X, X * 1.0, "x.npy", "x.npz", list(X), color, color * 1.0, list(color)):
        assert predictor.predict_frame(inputs).score_high.tolist() == compute_scores(X)
    with pytest.raises(InputError, match=r"\[0\]: values run from .* the model takes 0 to 255"):
        predictor.predict_frame(X / 255)


def test_no_row_depends_on_its_batch():
    predictor = create_predictor(load_arrays((X / 255, Y)).input_format)
    images = X / 255
    images[0, 0, 0] = 255
    assert predictor.predict_frame(images).score_high.tolist()[1:] == compute_scores(X[1:])
    assert predictor.predict_frame(X // 128).score_high.tolist() == compute_scores(X // 128 * 255.0)
    assert predictor.predict_frame(save_image("a.png", X[0])).score_high.tolist() == compute_scores(
        X[:1]
    )
    images[0] = X[0]
    with pytest.raises(InputError, match=r"(?s)Wrote 19 predictions.*\[0\]: .*takes 0 to 1"):
        predictor.write_predictions(images, Path("p.csv"))
    assert [float(row["score_high"]) for row in read_csv_rows("p.csv")] == compute_scores(X[1:])


def test_format_1_scales_each_row_separately():
    predictor = create_predictor(PixelFormat(4, 4, 1, white=4095.0))
    images = np.stack([X[0] / 255, X[1] / 255 * 4095])
    assert predictor.predict_frame(images).score_high.tolist() == compute_scores(X[:2])
    with pytest.raises(InputError, match=r"scan\.png: values run from .* takes 0 to 4095"):
        predictor.predict_frame(save_image("scan.png", X[0].astype(np.uint16) * 257))


def test_manifest_rows_are_predicted_in_order(predictor):
    for index in range(3):
        save_image(f"d/{index}.png", X[index])
    Path("d/m.csv").write_text("Images\nimage_id;label\n2;a\n0;\n1;b\n")
    assert predictor.predict_frame("d/m.csv").score_high.tolist() == compute_scores(X[[2, 0, 1]])


def test_skipped_files_are_reported(predictor):
    root = save_tree("a")
    (root / "scan.dcm").touch()
    with pytest.warns(UserWarning, match=r"1 \.dcm"):
        assert len(predictor.predict_frame(root)) == 2


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: "path,label,score,checked_by\na.png,cat,0.9,Ann\n",
        lambda text: text.replace(",low,", ",high,", 1),
        lambda text: "".join(text.splitlines(keepends=True)[:-1]),
    ],
)
def test_only_unedited_output_is_replaced(predictor, edit):
    path = Path("p.csv")
    assert (
        predictor.write_predictions(X[:3], path) == 3 and predictor.write_predictions(X, path) == 20
    )
    path.write_bytes(content := edit(path.read_bytes().decode()).encode())
    with pytest.raises(InputError, match="--overwrite"):
        predictor.write_predictions(X, path)
    assert path.read_bytes() == content
    assert predictor.write_predictions(X, path, overwrite=True) == len(read_csv_rows(path)) == 20


@pytest.mark.parametrize("inputs", ["empty.png", [], X / 255])
def test_nothing_is_written_without_a_usable_input(predictor, inputs):
    Path("empty.png").touch()
    predictor.write_predictions(X, Path("p.csv"))
    copy = shutil.copy(Path("p.csv"), Path("copy.csv"))
    for path in (Path("p.csv"), Path("new.csv")):
        with pytest.raises(InputError, match=r"Nothing was written|got none"):
            predictor.write_predictions(inputs, path)
    assert Path("p.csv").read_bytes() == copy.read_bytes() and not Path("new.csv").exists()
