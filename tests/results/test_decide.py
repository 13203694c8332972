import shutil
from pathlib import Path

import numpy as np
import pytest

from fbeta_tuner import InputError, decide, load_best, open_run, verify
from fbeta_tuner.cli.main import main
from fbeta_tuner.results.run_directory import RunDirectory
from fbeta_tuner.storage.sqlite import ArrayKey
from tests.helpers import make_noisy_defects, run_cli


@pytest.fixture(scope="module")
def high_beta_run(binary_run, tmp_path_factory):
    return decide(binary_run, 4, tmp_path_factory.mktemp("decide") / "f4")


def test_beta_trades_precision_for_recall_with_same_weights(binary_run, high_beta_run):
    low, high = decide(binary_run, 0.25, "low").summary, high_beta_run.summary
    assert high["test"]["recall"] > low["test"]["recall"] + 0.1
    assert high["test"]["precision"] < low["test"]["precision"] - 0.1
    assert high["test"]["recall"] == high["test"]["classes"][0]["recall"]
    assert high["model"]["weights_sha256"] == binary_run.summary["model"]["weights_sha256"]
    scores = verify(high_beta_run, make_noisy_defects())
    assert scores["test.fbeta"] == pytest.approx(high["test"]["fbeta"])


def test_baseline_is_that_of_the_new_beta(high_beta_run):
    test = high_beta_run.summary["test"]
    prevalence = test["classes"][0]["support"] / test["images"]
    expected = 17 * prevalence / (16 * prevalence + 1)
    assert high_beta_run.summary["baseline"]["test_fbeta"] == pytest.approx(expected)


def test_threshold_applies_to_pos_label(high_beta_run):
    rule, model = high_beta_run.summary["rule"], load_best(high_beta_run)
    images = make_noisy_defects()[0][..., None].astype("float32")
    assert rule["threshold_class"] == high_beta_run.classes[0] == "<b>defect"
    assert rule["threshold"] < 0.4
    is_flagged = np.asarray(model.get_layer("probabilities")(images))[:, 0] > rule["threshold"]
    np.testing.assert_array_equal(is_flagged, np.argmax(model(images), axis=1) == 0)


def test_result_that_cannot_beat_baseline_succeeds_with_warning(binary_run, capsys):
    assert main(["decide", str(binary_run.path), "--beta", "inf", "--output", "recall"]) == 0
    output = " ".join(capsys.readouterr().out.split())
    assert "does not beat the baseline: flagging everything as '<b>defect' scores 1.0000" in output
    report = Path("recall/report.html").read_text()
    assert "does not beat the baseline" in report and 'class="badge warning"' in report
    assert open_run("recall").summary["verified"]


def test_invalid_arguments_are_refused(binary_run, high_beta_run):
    with pytest.raises(InputError, match="not empty"):
        decide(binary_run, 2, high_beta_run)
    with pytest.raises(InputError, match=r"--beta.*-1"):
        decide(binary_run, -1, "new")
    with pytest.raises(InputError, match=r"--min-recall.*below 1, got 90"):
        decide(binary_run, output="new", min_recall=90)
    with pytest.raises(InputError, match="'defect' is not a class"):
        decide(binary_run, output="new", min_precision={"defect": 0.5})
    with pytest.raises(InputError, match=r"needs at least \d+ validation positives"):
        decide(binary_run, output="new", min_recall=0.999)
    with pytest.raises(InputError, match="at least one of"):
        decide(binary_run, output="new")
    assert not Path("new").exists()


def test_recall_floor_holds_for_the_saved_file(binary_run):
    assert binary_run.summary["test"]["recall"] < 0.85
    run = decide(binary_run, output="floor", min_recall=0.85)
    (floor,) = run.summary["rule"]["floors"]
    assert floor["is_met"] and floor["estimate"] > floor["lower_bound"] >= 0.85
    assert run.summary["objective"]["beta"] == 1 and run.summary["model"]["refit_count"] == 0
    assert verify(run, make_noisy_defects())["test.recall"] >= 0.85


def test_unreachable_floor_ends_with_status_1_and_the_reachable_value(binary_run):
    floors = ["--min-recall", "0.9", "--min-precision", "0.9"]
    output = run_cli("decide", binary_run.path, *floors, "--output", "both", status=1).stderr
    recall, precision = open_run("both").summary["rule"]["floors"]
    assert recall["is_met"] and not precision["is_met"]
    assert f"reaches {int(precision['lower_bound'] * 1000) / 1000:.3f}" in " ".join(output.split())


def test_format_1_images_are_not_copied():
    source = RunDirectory(shutil.copytree(Path(__file__).parent / "format-1", "old"))
    with source.open_for_reading() as storage:
        image = storage.load_arrays(ArrayKey.FORMAT_1_SAMPLE)["images"][0].tobytes()
    assert image in source.state.read_bytes()
    new_run = decide(source.path, 2, "new")
    assert not any(image in path.read_bytes() for path in new_run.path.iterdir())
    assert new_run.summary["baseline"]["test_fbeta"] == pytest.approx(1 / 3)
