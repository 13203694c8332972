"""What an existing run imposes on a command that resumes or extends it."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

from fbeta_tuner.config.schema import SearchConfig
from fbeta_tuner.data.profile import DatasetProfile
from fbeta_tuner.data.splits import Split
from fbeta_tuner.models.base import ModelFactory
from fbeta_tuner.records import DeviceInfo, SearchState, StopReason
from fbeta_tuner.results.run_directory import RunDirectory
from fbeta_tuner.results.signature import Signature, list_differences
from fbeta_tuner.spaces.parameters import Choice, Parameter
from fbeta_tuner.spaces.serialization import parse_parameter
from fbeta_tuner.storage.metadata import RunMetadata
from fbeta_tuner.storage.sqlite import ArrayKey
from fbeta_tuner.utils.errors import InputError

FORMAT_1_DOMAINS = {"stride": Choice((1, 2))}  # where a built-in model now has another


@dataclass(frozen=True)
class StoredRun:
    """A run with results. An extension keeps its split, its space and its way of reading data."""

    directory: RunDirectory
    metadata: RunMetadata
    state: SearchState
    split: Split

    @classmethod
    def from_directory(cls, directory: RunDirectory) -> Self | None:
        """Return the run in `directory`, or None if there is none that has a result."""
        if not directory.state.is_file():
            return None
        with directory.open_migrated() as storage:
            if storage.get_format_version() is None:
                return None
            state, metadata = storage.load_state(), storage.load_metadata()
            arrays = storage.load_arrays(ArrayKey.SPLIT)
        if not has_results(directory, state):
            return None
        if not metadata.signature:
            raise InputError(
                f"output: {directory.path} was written by save_run, so tune cannot extend it. "
                "Choose another directory."
            )
        return cls(directory, metadata, state, Split(arrays["parts"], arrays["folds"]))

    def get_base_space(
        self, model: ModelFactory, profile: DatasetProfile, overrides: Collection[str]
    ) -> dict[str, Parameter]:
        """Return the model's own space when the run began.

        Format 1 stored it with the overrides merged in. Those that the command no longer has are
        taken out again, so that the signature shows the difference.
        """
        space = {name: parse_parameter(spec) for name, spec in self.metadata.base_space.items()}
        if self.metadata.data.format_version > 1:
            return space
        own = model.get_search_space(profile, None, DeviceInfo())
        kept = {name for name, p in space.items() if p.domain == FORMAT_1_DOMAINS.get(name)}
        kept.update(overrides)
        return {
            name: stored if name in kept else replace(own[name], default=stored.default)
            for name, stored in space.items()
            if name in overrides or name in own
        }

    def validate_signature(self, signature: Signature) -> None:
        """Raise `InputError`, naming each difference, unless `signature` is this run's."""
        path = self.directory.path
        if self.metadata.decided_from:
            raise InputError(f"output: {path} was made by `decide`. Extend its source run instead.")
        if differences := list_differences(self.metadata.signature, signature):
            raise InputError(
                f"output: {path} holds a different search. Choose another directory, or undo:"
                + "".join(f"\n  {line}" for line in differences)
            )

    def is_finished(self, search: SearchConfig) -> bool:
        """Return whether the run has ended, and the budget in `search` allows nothing more."""
        if self.metadata.stop_reason is None:
            return False
        previous, elapsed = self.metadata.config["search"], self.state.progress.elapsed_seconds
        seconds, trials = search.seconds or math.inf, search.trials or math.inf
        has_more_seconds = bool(previous["seconds"] or search.seconds) and seconds > (
            previous["seconds"] or elapsed
        )
        has_more_trials = self.metadata.stop_reason == StopReason.TRIALS and trials > (
            previous["trials"] or math.inf
        )
        has_remaining_budget = trials > len(self.state.trials) and seconds > elapsed
        return not ((has_more_seconds or has_more_trials) and has_remaining_budget)


def has_results(directory: RunDirectory, state: SearchState) -> bool:
    """A run without one result, as after a typo in the model, has nothing to protect."""
    return any(trial.score is not None for trial in state.trials) or directory.model.exists()
