"""The steps of docs/production.md, in order, with the smallest search."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from fbeta_tuner.api.label_audit import cross_validation
from tests.helpers import ROOT, build_search_args, read_csv_rows, read_summary, run_cli

SMALL_SEARCH = ["--set", "data.folds=2", *build_search_args(trials=1, epochs=30, workers=1)]


@pytest.mark.slow
def test_production_page(monkeypatch):
    monkeypatch.setattr(cross_validation, "MAX_REPETITION_COUNT", 1)
    page, outputs = (ROOT / "docs/production.md").read_text(), {}
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page, re.S):
        if language == "python":
            exec(code, {})
        elif language == "yaml":
            Path("cancer.yaml").write_text(code)
        for program, text in re.findall(r"^\$ (\S+) (.*)", code, re.M):
            if program == "python":
                command = f"{shlex.quote(sys.executable)} {text}"
                outputs[program] = subprocess.check_output(command, shell=True, text=True)
            else:
                name, *args = shlex.split(text)
                outputs[name] = run_cli(name, *args, *SMALL_SEARCH * (name == "tune")).stdout

    for run, required in (("january", 0.85), ("strict", 0.92), ("february", 0.85)):
        summary = read_summary(f"results/{run}")
        assert summary["rule"]["floors"][0]["lower_bound"] >= required
        assert summary["latency_ms"] <= 20
    assert read_summary("results/february")["warm_start"]["row_count"] > 80
    assert 0 < len(read_csv_rows("label_issues.csv")) < 40 and "Gallery" not in outputs["audit"]
    evaluation = json.loads(Path("evaluation.json").read_text())
    truth = [row["diagnosis"] for row in read_csv_rows("march.csv")]
    assert (evaluation["row_count"], evaluation["excluded_row_count"]) == (len(truth), 0)

    def compute_fbeta(labels):
        hits = sum(a == b == "malignant" for a, b in zip(truth, labels, strict=True))
        return 2 * hits / (truth.count("malignant") + labels.count("malignant"))

    predicted = [row["label"] for row in read_csv_rows("predictions.csv")]
    exported = [line.split()[0] for line in outputs["python"].splitlines()]
    assert evaluation["baseline_fbeta"] == pytest.approx(compute_fbeta(predicted))
    assert evaluation["fbeta"] == pytest.approx(compute_fbeta(exported))
    assert evaluation["fbeta"] > 0.85
