import shutil
from pathlib import Path

import numpy as np
import pytest

from fbeta_tuner import InputError, RunError, audit, open_run, tune
from fbeta_tuner.api.label_audit import cross_validation
from fbeta_tuner.results.artifacts import hash_path
from fbeta_tuner.results.gallery import find_gallery_page
from fbeta_tuner.results.summary import require_summary
from tests.helpers import DENSE, load_shuffled_digits, read_csv_rows, run_cli, write_file

NAMES = np.array(["=zero", "<b>one", "two"])


@pytest.fixture(autouse=True)
def short_training(monkeypatch):
    monkeypatch.setattr(cross_validation, "DEFAULT_EPOCHS", 12)
    monkeypatch.setattr(cross_validation, "MAX_REPETITION_COUNT", 1)


@pytest.fixture(scope="module")
def flipped(tmp_path_factory):
    """A custom model's run on three digits. Every 30th label is wrong, and row 1 has a copy."""
    root = tmp_path_factory.mktemp("audit")
    x, y = load_shuffled_digits()
    x, y = x[y < 3], y[y < 3]
    rows = np.arange(0, len(y), 30)
    given = np.where(np.isin(np.arange(len(y)), rows), (y + 1) % 3, y)
    np.savez(root / "data.npz", x=np.r_[x, x[1:2]], y=NAMES[np.r_[given, (y[1] + 1) % 3]])
    config = {
        "model": f"{write_file(root / 'model.py', DENSE)}:build",
        "space": {"learning_rate": 0.01},
        "search": {"trials": 1, "epochs": 12, "workers": 1},
    }
    tune(config, data=root / "data.npz", output=root / "run", verbose=False)
    return root, {int(row): NAMES[y[row]] for row in (*rows, 1)} | {len(y): NAMES[y[1]]}


def test_flipped_labels_and_conflicts_come_first(flipped):
    root, true_labels = flipped
    digest = hash_path(root / "run")
    output = run_cli("audit", root / "run", "--code", root / "model.py").stdout
    rows = read_csv_rows("label_issues.csv")
    top = rows[: len(true_labels) - 1]  # all but row 1, whose label is right
    hits = [row for row in top if int(row["index"]) in true_labels]
    assert len(hits) >= 0.9 * len(top)
    assert {row["subset"] for row in hits} == {"train", "validation", "test"}
    for row in hits:
        assert row["suggested_label"] == true_labels[int(row["index"])].replace("=", "'=")
    conflicts = [row for row in rows if row["reason"].startswith("duplicate")]
    assert [int(row["index"]) for row in conflicts] == [max(true_labels), 1]
    assert conflicts[0]["suggested_label"] == conflicts[1]["suggested_label"]
    assert len(rows) < 2 * len(true_labels)
    assert conflicts[0]["reason"].endswith("index 1") and "2 duplicates" in output
    page = find_gallery_page(require_summary(open_run(root / "run").directory)).read_text()
    assert 'id="suspects"' in page and "&lt;b&gt;one" in page and 'id="errors"' in page
    assert hash_path(root / "run") == digest


def test_random_labels_fail_and_the_code_that_a_run_names_is_not_imported(flipped):
    root, _ = flipped
    run = shutil.copytree(root / "run", Path("run"))
    x = load_shuffled_digits()[0][:300]
    data = (x, np.random.default_rng(0).choice(NAMES, len(x)))
    (root / "model.py").write_text("raise SystemExit")
    try:
        with pytest.raises(RunError, match="learned nothing"):
            audit(run, "issues.csv", data)
    finally:
        write_file(root / "model.py", DENSE)
    assert not Path("issues.csv").exists()


def test_bad_arguments_are_refused_before_training(flipped):
    run = flipped[0] / "run"
    Path("label_issues.csv").write_text("index,checked_by\n3,me\n")
    assert "--overwrite" in run_cli("audit", run, status=2).stderr
    assert "checked_by" in Path("label_issues.csv").read_text()
    with pytest.raises(InputError, match="--seconds: expected a positive number"):
        audit(run, seconds=0)
