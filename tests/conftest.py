import gc
import os

import pytest
from hypothesis import settings

from fbeta_tuner import tune
from tests.helpers import (
    QUICK,
    ROOT,
    build_search_args,
    make_noisy_defects,
    run_cli_process,
    save_digits,
)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def isolated_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FBETA_TUNER_CACHE", str(tmp_path_factory.mktemp("cache")))
        # This skips only the optimization of machine code. XLA's graph rewrites still apply.
        patch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=0")
        # Child processes run this checkout, even if another one is installed.
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        yield


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def frozen_objects():
    """Keras and keras-tuner collect garbage for each model, which would scan every import."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="session")
def digits_npz(tmp_path_factory):
    return save_digits(tmp_path_factory.mktemp("data") / "digits.npz")


@pytest.fixture(scope="session")
def completed_run(tmp_path_factory, digits_npz):
    """A run of the built-in CNN, made by the command line. Copy it before changing it."""
    run = tmp_path_factory.mktemp("runs") / "digits"
    search = build_search_args(**QUICK | {"trials": 3, "workers": 2})
    done = run_cli_process(
        "tune", "--data", digits_npz, "--output", run, "--set", "objective.beta=2", *search
    )
    (run.parent / "output.txt").write_text(done.stdout + done.stderr)
    return run


@pytest.fixture(scope="session")
def binary_run(tmp_path_factory):
    config = {
        "data": {"validation": 0.45},
        "objective": {"beta": 1, "average": "binary", "pos_label": "<b>defect"},
        "search": QUICK | {"epochs": 10},
    }
    return tune(
        config, data=make_noisy_defects(), output=tmp_path_factory.mktemp("runs") / "defects"
    )
