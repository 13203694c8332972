"""The report and the gallery, in Chromium, and what a run directory reveals."""

import shutil
import stat
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

from fbeta_tuner import InputError, write_report
from fbeta_tuner.config.schema import DataConfig, ObjectiveConfig
from fbeta_tuner.records import Trial
from fbeta_tuner.results.external_run import ExternalResult, ExternalTrial, save_external_run
from fbeta_tuner.results.gallery import find_gallery_page, is_public_data
from fbeta_tuner.results.report.optuna_study import compute_importances
from fbeta_tuner.results.summary import require_summary
from fbeta_tuner.spaces.parameters import Space
from fbeta_tuner.spaces.serialization import parse_parameter
from fbeta_tuner.tasks.base import Predictions
from tests.helpers import make_noisy_defects

CHROMIUM = next(filter(shutil.which, ("chromium", "chromium-browser", "google-chrome")), None)


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which(CHROMIUM))


def open_report(browser, path, width):
    """Open a page, and assert that it is self-contained, has no errors and fits the width."""
    page, errors, urls = browser.new_page(viewport={"width": width, "height": 800}), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: urls.append(request.url))
    page.goto(path.as_uri())
    assert not errors and urls == [path.as_uri()]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    return page


@pytest.mark.parametrize("width", [1200, 375])
def test_report_shows_scores_escapes_names_and_links_gallery(binary_run, browser, width):
    page, summary = open_report(browser, binary_run.path / "report.html", width), binary_run.summary
    sections = [heading.get_attribute("id") for heading in page.locator("h2").all()]
    assert sections == ["result", "failures", "beta", "search", "data"]
    assert page.inner_text(".score") == f"{summary['test']['fbeta']:.4f}"
    assert page.inner_text("#baseline b") == f"{summary['baseline']['test_fbeta']:.4f}"
    assert page.inner_text(".badge") == "verified"
    assert "<b>defect" in page.inner_text("#classes") and not page.locator("#classes b").count()
    assert page.locator("svg polyline").count() >= 4 and not page.locator("img").count()
    page.click("#gallery")
    page.wait_for_selector("#samples")
    assert page.locator("#errors img").count() == 24
    assert "<b>defect" in page.inner_text("#errors")


@pytest.mark.parametrize("width", [1200, 375])
def test_table_report_shows_columns_and_charts_and_no_gallery(table_run, browser, width):
    page = open_report(browser, table_run.path / "report.html", width)
    assert "image" not in page.inner_text("body") and "plan" in page.inner_text("#columns")
    assert page.locator("#precision-recall circle").count() == 1
    assert page.inner_text("#reliability p b") == "{calibration_error:.3f}".format(
        **table_run.summary["test"]
    )
    assert table_run.summary["latency_runtime"] in page.inner_text("#latencies")


def test_multilabel_report_shows_each_label_with_its_threshold(multilabel_run, browser):
    page = open_report(browser, multilabel_run.path / "report.html", 375)
    rows = [row.split("\t") for row in page.locator("#classes tbody tr").all_inner_texts()]
    summary = multilabel_run.summary
    assert {row[0]: (*row[2:4], row[5]) for row in rows} == {
        row["class"]: (f"{row['precision']:.3f}", f"{row['recall']:.3f}", f"{threshold:.3g}")
        for row, threshold in zip(
            summary["test"]["classes"], summary["rule"]["thresholds"], strict=True
        )
    }
    assert not page.locator(".matrix").count() and "at least 0.5" in page.inner_text("pre")


def test_report_scales_to_200_classes_and_1000_trials(browser):
    labels, rng = np.arange(1000) % 200, np.random.default_rng(0)
    logits = np.float32(4 * np.eye(200)[labels] + rng.normal(size=(1000, 200)))
    inputs = keras.Input((200,))
    model = keras.Model(inputs, keras.layers.Softmax()(inputs))
    trials = [
        ExternalTrial({"dropout": dropout, "shift": rng.uniform(0, 0.15)}, dropout)
        for dropout in rng.uniform(0, 0.5, 1000)
    ]
    trials[5] = replace(trials[5], failure_reason="<script>diverged")
    result = ExternalResult(
        model=model,
        objective=ObjectiveConfig(),
        classes=range(200),
        is_multilabel=False,
        validation=Predictions(labels, model.predict_on_batch(logits)),
        run_on_validation=None,
        run_on_test=lambda saved: (labels, saved.predict_on_batch(logits)),
        trials=trials,
        best_trial_index=0,
        engine="optuna",
        algorithm="tpe",
        seconds=1,
    )
    path = save_external_run("run", result).directory.report
    assert path.stat().st_size < 2e6
    page = open_report(browser, path, 375)
    assert page.locator("#classes tbody tr").count() == 200
    assert page.locator(".heatmap path").count() >= 100
    assert "<script>" in page.inner_text("#failed")
    for order in (range(1000), range(999, -1, -1)):
        page.click("#trials th")
        assert page.locator("#trials td:first-child").all_text_contents() == list(map(str, order))


def test_importance_ranks_the_parameter_that_decides_the_score():
    space = Space(
        {name: parse_parameter({"min": 0.0, "max": 1.0}) for name in ("shift", "dropout")}
    )
    trials = [
        Trial(number, {"shift": shift, "dropout": dropout}, rung_scores={0: dropout})
        for number, (shift, dropout) in enumerate(np.random.default_rng(0).random((60, 2)).tolist())
    ]
    assert list(compute_importances(trials, space)) == ["dropout", "shift"]


def test_run_directory_holds_no_pixels_or_file_names(private_run):
    content = b"".join(path.read_bytes() for path in private_run.path.rglob("*") if path.is_file())
    for marker in ("patient", "data:image"):
        assert marker.encode() not in content and marker.encode("utf-32-le") not in content
    for path in (private_run.path.parent / "scans").glob("*/*.png"):
        assert Image.open(path).tobytes() not in content
    gallery = find_gallery_page(require_summary(private_run.directory))
    assert "patient" in gallery.read_text() and stat.S_IMODE(gallery.stat().st_mode) == 0o600


def test_embedding_rebuilds_evicted_gallery_from_source(private_run, monkeypatch):
    run = shutil.copytree(private_run, "copy")
    monkeypatch.setenv("FBETA_TUNER_CACHE", "empty-cache")
    html = write_report(run, embed_images=True).read_text()
    assert html.count("data:image/png") > 24 and "patient" in html
    assert "patient" not in write_report(run).read_text()


def test_embedding_without_cache_or_source_asks_for_data(binary_run, monkeypatch):
    run = shutil.copytree(binary_run, "copy")
    monkeypatch.setenv("FBETA_TUNER_CACHE", "empty-cache")
    assert "The gallery is not cached" in write_report(run).read_text()
    with pytest.raises(InputError, match="--data"):
        write_report(run, embed_images=True)
    html = write_report(run, embed_images=True, data=make_noisy_defects()).read_text()
    assert html.count("data:image/png") == 48


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"source": "mnist", "validation": 0.1}, True),
        ({"source": "mnist", "test": "my_digits/"}, False),
        ({"source": "photos/"}, False),
        ({}, False),
    ],
)
def test_only_builtin_data_is_public(settings, expected):
    assert is_public_data(DataConfig(**settings)) == expected


def test_edited_report_is_not_replaced(run):
    path = Path(run / "report.html")
    edited = path.read_text().replace("</h1>", "</h1><p>Approved</p>")
    path.write_text(edited)
    with pytest.raises(InputError, match="was edited"):
        write_report(run)
    assert path.read_text() == edited
