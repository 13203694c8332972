"""Everything that is known before training: data, split, model, space and run directory."""

import functools
import glob
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fbeta_tuner.api.stored_run import StoredRun
from fbeta_tuner.api.warm_start import WarmStart
from fbeta_tuner.config.schema import Config
from fbeta_tuner.data.dataset import Dataset
from fbeta_tuner.data.loading import DatasetLoader, StoredSplit
from fbeta_tuner.data.profile import DatasetProfile, create_profile
from fbeta_tuner.data.source import ProgressTracker
from fbeta_tuner.data.splits import Split
from fbeta_tuner.models.base import ModelFactory
from fbeta_tuner.models.pretrained import PretrainedFactory
from fbeta_tuner.models.registry import create_model_factory
from fbeta_tuner.records import DeviceInfo
from fbeta_tuner.results import signature as signatures
from fbeta_tuner.results.run_directory import RunDirectory
from fbeta_tuner.search.validation import ValidationSet
from fbeta_tuner.spaces.builtin import merge_spaces
from fbeta_tuner.spaces.parameters import Parameter, Space
from fbeta_tuner.spaces.serialization import serialize_parameter
from fbeta_tuner.storage.metadata import FORMAT_VERSION
from fbeta_tuner.tasks.evaluator import Evaluator, create_evaluator
from fbeta_tuner.tasks.objective import serialize_objective
from fbeta_tuner.utils.errors import InputError

DEFAULT_OUTPUT_PARENT = Path("results")
IMAGES_EMBEDDED_PER_MINUTE = 500
VALUES_PER_DEFAULT_MINUTE = 2.5e7  # pixels, or the cells of a table
MAX_DEFAULT_MINUTES = 10


@dataclass(frozen=True)
class RunContext:
    """The resolved inputs of a search.

    Attributes:
        config: The settings, with a default budget filled in.
        base_space: The model's own space, before the config's overrides.
        stored_run: The run with results that this search resumes, if any.
        warm_start: The earlier run that a new search starts from, if any.
        python_data: The data that was passed from Python, if any.
    """

    config: Config
    model: ModelFactory
    data: Dataset
    split: Split
    profile: DatasetProfile
    base_space: dict[str, Parameter]
    stored_run: StoredRun | None = None
    warm_start: WarmStart | None = None
    python_data: Any = None

    @functools.cached_property
    def space(self) -> Space:
        return merge_spaces(self.config.model, self.base_space, self.config.space)

    @property
    def user_ranges(self) -> list[str]:
        """The tunable parameters whose values the user chose. config.yaml repeats the others."""
        return [
            name
            for name, parameter in self.config.space.items()
            if not parameter.is_fixed
            and (name not in self.base_space or parameter.domain != self.base_space[name].domain)
        ]

    @functools.cached_property
    def signature(self) -> signatures.Signature:
        signature = signatures.build_settings_signature(
            self.config, self.model.signature, self.space
        ) | signatures.build_data_signature(self.data.fingerprint, self.profile.shape, self.split)
        if self.config.search.refit is not None and self.use_refit != self._is_refit_default:
            signature[signatures.REFIT_KEY] = self.use_refit
        if self.warm_start:
            signature[signatures.WARM_START_KEY] = self.warm_start.identity
        elif self.config.search.warm_start and self.stored_run:  # the earlier run may be gone
            stored = self.stored_run.metadata.signature
            signature[signatures.WARM_START_KEY] = stored.get(signatures.WARM_START_KEY, "set")
        return signature

    @functools.cached_property
    def directory(self) -> RunDirectory:
        if self.stored_run:
            return self.stored_run.directory
        name = f"{self.data.name}-{signatures.hash_run_signature(self.signature)}"
        return RunDirectory(self.config.output or DEFAULT_OUTPUT_PARENT / name)

    @functools.cached_property
    def validation(self) -> ValidationSet:
        data = self.data
        evaluator = _create_evaluator(self.config, data)
        rows = np.flatnonzero(self.split.folds >= 0)
        groups = None if data.groups is None else data.groups[rows]
        return ValidationSet(evaluator, data.labels[rows], self.split.folds[rows], groups)

    @property
    def use_refit(self) -> bool:
        """Whether networks train on the validation rows too.

        Folds already cover all rows, and a floor's promise holds only for held-out networks.
        """
        refit = self.config.search.refit
        return self._is_refit_default if refit is None else refit and self._can_refit

    @property
    def _can_refit(self) -> bool:
        return self.split.fold_count == 1 and not self.validation.evaluator.floors

    @property
    def _is_refit_default(self) -> bool:
        return self._can_refit and not self.split.is_validation_supplied

    def serialize_config(self) -> dict[str, Any]:
        """Return the contents of config.yaml: every default filled in, without `output`."""
        config = self.config.model_dump(mode="json", exclude={"output", "space"})
        config["objective"] |= serialize_objective(self.config.objective)
        config["search"]["algorithm"] = self.config.search.resolved_algorithm
        if self.config.search.engine == "optuna":
            config["search"]["pruner"] = self.config.search.pruner or "successive_halving"
        if not self.data.is_table:
            config["data"]["size"] = list(self.config.data.size or self.profile.shape[:2])
        if self.data.paths:
            config["data"]["channels"] = self.data.input_format.shape[2]
        return config | {"space": {name: serialize_parameter(p) for name, p in self.space.items()}}


def create_run_context(
    config: Config,
    model: ModelFactory,
    data: Any,
    track: ProgressTracker,
    get_device: Callable[[], DeviceInfo] = DeviceInfo,
) -> RunContext:
    """Load and split the data, and resolve the space and the run directory.

    Args:
        config: The settings.
        model: The factory for `config.model`.
        data: Arrays passed from Python, or None to read `config.data.source`.
        track: Shows the progress of decoding.
        get_device: Returns the training device. It is called last, since it may wait for a worker.

    Raises:
        InputError: If the data or the objective is refused, or the output holds another search.
    """
    if isinstance(model, PretrainedFactory):
        config = config.model_copy(
            update={"data": config.data.model_copy(update={"size": model.size})}
        )

    output = RunDirectory(config.output) if config.output else None
    stored_run = StoredRun.from_directory(output) if output else None
    if output and not stored_run:
        output.validate_output()
    warm_start = None
    if (path := config.search.warm_start) and (not stored_run or RunDirectory(path).path.exists()):
        warm_start = WarmStart.from_directory(RunDirectory(path), output)
    loader = DatasetLoader(config.data, data, track)

    def create_context(stored: StoredRun | None) -> RunContext:
        nonlocal config, model
        version = stored.metadata.data.format_version if stored else FORMAT_VERSION
        dataset = loader.read_dataset(version, is_accepted=stored is not None)
        guessed_model, config = config.model, config.resolve_model(dataset.is_table)
        if config.model != guessed_model:
            model = create_model_factory(config)
        _create_evaluator(config, dataset)  # refuse the objective before the splitting
        stored_split = (
            StoredSplit(stored.metadata.signature["data"], stored.split) if stored else None
        )
        pinned = warm_start.rows if warm_start else None
        dataset, split = loader.load(config.search.seed, version, stored_split, pinned)
        profile = create_profile(dataset, split, config)
        resolved = _fill_default_budget(config, model, profile)
        if stored:
            base_space = stored.get_base_space(model, profile, config.space)
        else:
            base_space = model.get_search_space(profile, resolved.search.seconds, get_device())
        return RunContext(
            resolved, model, dataset, split, profile, base_space, stored, warm_start, data
        )

    run_context = create_context(stored_run)
    if not config.output:
        resumed = (create_context(stored) for stored in _find_similar_runs(run_context))
        run_context = next(filter(_has_stored_signature, resumed), run_context)
    if run_context.stored_run:
        run_context.stored_run.validate_signature(run_context.signature)
    validation = run_context.validation
    validation.evaluator.check_validation_labels(
        validation.labels, validation.groups, run_context.data.classes
    )
    return run_context


def _create_evaluator(config: Config, data: Dataset) -> Evaluator:
    trial_count = None if config.search.warm_start else config.search.trials
    return create_evaluator(config.objective, data.classes, data.is_multilabel, trial_count)


def _find_similar_runs(run_context: RunContext) -> Iterator[StoredRun]:
    """Yield the runs at default paths that this command may have started.

    Its hash changes if the model's own space has changed or the split is made
    differently, as in a later release, so runs at other hashes are considered too.
    """
    if run_context.directory.path.exists():
        if stored := StoredRun.from_directory(run_context.directory):
            yield stored
        else:
            run_context.directory.validate_output()
        return
    for path in sorted(DEFAULT_OUTPUT_PARENT.glob(f"{glob.escape(run_context.data.name)}-*")):
        try:
            stored = StoredRun.from_directory(RunDirectory(path))
        except InputError:
            continue  # another search's damaged run is no reason to refuse this one
        if stored is None or stored.metadata.decided_from:
            continue
        signature = stored.metadata.signature
        is_default_path = path.name.endswith(signatures.hash_run_signature(signature))
        if is_default_path and signatures.have_equal_settings(signature, run_context.signature):
            yield stored


def _has_stored_signature(run_context: RunContext) -> bool:
    assert run_context.stored_run
    return run_context.signature == run_context.stored_run.metadata.signature


def _fill_default_budget(config: Config, model: ModelFactory, profile: DatasetProfile) -> Config:
    """The default is whole minutes, by the images to embed or the input values to train on."""
    if config.search.seconds or config.search.trials:
        return config
    if isinstance(model, PretrainedFactory):
        minutes = 1 + math.ceil(profile.row_count / IMAGES_EMBEDDED_PER_MINUTE)
    else:
        value_count = profile.row_count * math.prod(profile.shape)
        minutes = min(max(round(value_count / VALUES_PER_DEFAULT_MINUTE), 1), MAX_DEFAULT_MINUTES)
    search = config.search.model_copy(update={"seconds": 60.0 * minutes})
    return config.model_copy(update={"search": search})
