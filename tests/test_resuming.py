"""What a later command takes from an earlier run: extensions and warm starts."""

import hashlib
import shutil
from dataclasses import replace

import numpy as np
import pytest

from fbeta_tuner import InputError, tune
from fbeta_tuner.api.context import create_run_context
from fbeta_tuner.api.stored_run import StoredRun
from fbeta_tuner.config.loader import load_config
from fbeta_tuner.data.profile import DatasetProfile
from fbeta_tuner.data.source import TEST, hide_progress
from fbeta_tuner.models.base import create_choice
from fbeta_tuner.models.cnn import CnnFactory
from fbeta_tuner.models.registry import create_model_factory
from fbeta_tuner.results.run_directory import RunDirectory
from tests.helpers import DENSE, QUICK, load_shuffled_digits, write_file
from tests.results.test_old_formats import copy_run, create_stripes, load_run

X, Y = load_shuffled_digits()
GROUPS = np.concatenate([np.arange(1000), 1000 + np.arange(250) // 2])


def create_context(data, /, **settings):
    config = load_config(settings, [])
    return create_run_context(config, create_model_factory(config), data, hide_progress)


def hash_files(directory):
    return {p.name: hashlib.sha256(p.read_bytes()).digest() for p in directory.glob("*.*")}


@pytest.fixture(scope="module")
def january(tmp_path_factory):
    """A run on the first 1,000 digits, and the settings of a warm start from it."""
    directory = tmp_path_factory.mktemp("warm")
    settings = {"model": f"{write_file(directory / 'm.py', DENSE)}:build", "search": QUICK}
    settings["space"] = {"learning_rate": [0.00001, 0.03]}
    run = tune(settings, data=(X[:1000], Y[:1000]), output=directory / "january", verbose=False)
    return run, settings | {"search": QUICK | {"warm_start": str(run.path)}}


def test_warm_start_keeps_splits_and_starts_from_the_winner(january, capsys):
    earlier, settings = january
    before = hash_files(earlier.path)
    settings = settings | {"search": settings["search"] | {"trials": 1, "epochs": 0.5}}
    run = tune(settings, data=(X[:1250], Y[:1250]), output="february")
    (_, old_split), (state, split) = load_run(earlier.path), load_run(run.path)
    assert np.array_equal(split["parts"][:1000], old_split["parts"])
    assert state.trials[0].params == earlier.summary["best"]["params"] == {"learning_rate": 0.03}
    assert state.trials[0].history[0].example_count <= 64 and state.trials[0].rung_scores[0] > 0.7
    assert run.summary["warm_start"]["row_count"] == (split["parts"] == TEST).sum()
    assert "parameters and weights of" in " ".join(capsys.readouterr().out.split())
    assert hash_files(earlier.path) == before


@pytest.mark.parametrize(
    ("data", "has_weights"),
    [
        ((X[:1250], Y[:1250]), True),
        (((X[500:], Y[500:]), (X[:200], Y[:200])), False),
        ({"x_train": X[200:], "y_train": Y[200:], "x_val": X[:200], "y_val": Y[:200]}, False),
        ((X[:1250], Y[:1250] + 1), False),
        ((X[:1250] ^ 1, Y[:1250]), False),
        ({"x_train": X[200:1250], "y_train": Y[200:1250], "groups_train": GROUPS[200:]}, False),
    ],
    ids=[
        "grown",
        "trained-on-test",
        "trained-on-validation",
        "other-classes",
        "re-encoded",
        "unknown-groups",
    ],
)
def test_warm_start_takes_no_weights_that_have_seen_a_scored_row(data, has_weights, january):
    context = create_context(data, **january[1])
    state, checkpoints = context.warm_start.create_initial_state(context)
    assert state.progress.initial_params == {"learning_rate": 0.03}
    assert bool(checkpoints) == bool(state.progress.initial_weights) == has_weights


def test_warm_start_refuses_other_directories(january):
    earlier, settings = january
    with pytest.raises(InputError, match="is also the output"):
        create_context((X, Y), **settings, output=str(earlier.path))
    with pytest.raises(InputError, match=r"search\.warm_start: .*absent is not a run"):
        create_context((X, Y), search={"warm_start": "absent"})
    with pytest.raises(InputError, match="splits cannot be kept"):
        create_context((X, Y), search={"warm_start": str(copy_run("format-1"))})


def test_refit_is_off_for_a_supplied_validation_set_folds_and_floors():
    supplied = {"x_train": X[300:], "y_train": Y[300:], "x_val": X[:300], "y_val": Y[:300]}
    assert create_context((X, Y)).use_refit and not create_context(supplied).use_refit
    assert create_context(supplied, search={"refit": True}).use_refit
    assert not create_context((X, Y), search={"refit": False}).use_refit
    assert not create_context((X, Y % 2), objective={"min_recall": 0.5}).use_refit


def test_floor_without_enough_positives_is_refused_before_training():
    objective = {"average": "binary", "pos_label": 1, "min_recall": 0.95}
    with pytest.raises(InputError, match="min_recall"):
        create_context((X, (Y == 0).astype(int)), objective=objective)


def test_run_at_its_default_path_is_found_after_the_built_in_space_has_changed(
    completed_run, digits_npz, monkeypatch
):
    settings = {"data": {"source": str(digits_npz)}, "objective": {"beta": 2}}
    path = shutil.copytree(completed_run, create_context(None, **settings).directory.path)
    get_search_space = CnnFactory.get_search_space

    def get_changed_space(*args):
        changes = {"added": create_choice(1, 2, default=1), "filters": create_choice(7, default=7)}
        return get_search_space(*args) | changes

    monkeypatch.setattr(CnnFactory, "get_search_space", get_changed_space)
    context = create_context(None, **settings)
    assert context.directory.path == path and "added" not in context.space
    assert create_context(None, **settings, space={"filters": 8}).directory.path != path


def test_dropped_override_of_a_format_1_run_is_refused():
    space = {"depth": 1, "stride": 1, "pooling": "flatten", "dense_units": 0, "shift": 0}
    settings = {"output": str(copy_run("format-1")), "search": {"trials": 3}}
    assert create_context(create_stripes(), **settings, space=space | {"filters": 4}).stored_run
    with pytest.raises(InputError, match=r"space\.filters: was"):
        create_context(create_stripes(), **settings, space=space)


def test_format_1_run_on_large_images_keeps_its_strides_and_depths():
    stored = StoredRun.from_directory(RunDirectory(copy_run("format-1")))
    space = {"stride": [1, 2], "depth": [3, 4, 5]}
    stored = replace(stored, metadata=replace(stored.metadata, base_space=space))
    base_space = stored.get_base_space(CnnFactory(), DatasetProfile((64, 64, 3), (50, 50)), ())
    assert {name: list(p.domain.values) for name, p in base_space.items()} == space
