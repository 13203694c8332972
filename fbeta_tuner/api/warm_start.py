"""`search.warm_start`: what a new search takes from an earlier run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from fbeta_tuner.api.stored_run import StoredRun
from fbeta_tuner.data.input_format import parse_input_format
from fbeta_tuner.data.row_hashes import RowHashes, RowMatches
from fbeta_tuner.data.source import TEST, TRAIN, VALIDATION
from fbeta_tuner.records import CheckpointKey, InitialWeights, SearchProgress, SearchState, Trial
from fbeta_tuner.results.run_directory import RunDirectory
from fbeta_tuner.results.source_data import load_row_hashes
from fbeta_tuner.results.summary import load_summary
from fbeta_tuner.search.ranking import rank_trials
from fbeta_tuner.storage.sqlite import Checkpoint
from fbeta_tuner.utils.errors import InputError

if TYPE_CHECKING:
    from fbeta_tuner.api.context import RunContext


@dataclass(frozen=True)
class WarmStart:
    """An earlier run, and the hashes by which its rows keep their subsets and folds."""

    run: StoredRun
    rows: RowHashes

    @classmethod
    def from_directory(cls, directory: RunDirectory, output: RunDirectory | None) -> Self:
        """Read the run in `directory`, which is never modified.

        Raises:
            InputError: If it is `output`, has no result of `tune`, or its rows are unknown.
        """
        prefix = f"search.warm_start: {directory.path}"
        if output and output.path.resolve() == directory.path.resolve():
            raise InputError(f"{prefix} is also the output. Name a new output directory.")
        if (summary := load_summary(directory)) and summary.is_external:
            raise InputError(
                f"{prefix} was written by save_run, so it has no splits or candidates to start "
                "from. Name a run of tune, or remove the key."
            )
        run = StoredRun.from_directory(directory)
        if run is None or not rank_trials(run.state.trials):
            raise InputError(f"{prefix} is not a run directory with a finished trial.")
        if (rows := load_row_hashes(directory)) is None:
            raise InputError(
                f"{prefix} stores no row hashes and its data is missing or has changed, so its "
                "splits cannot be kept. Restore its data at the original path, or remove the key."
            )
        return cls(run, rows)

    @property
    def directory(self) -> RunDirectory:
        return self.run.directory

    @property
    def identity(self) -> str:
        """Names the earlier run in a signature, wherever it is moved."""
        return f"run {self.run.metadata.run_id[:8]}"

    def create_initial_state(
        self, run_context: RunContext
    ) -> tuple[SearchState, dict[CheckpointKey, Checkpoint]]:
        """Return the state of a search that begins with the earlier winner, and its weights."""
        winner, metadata = self._get_winner(), self.run.metadata
        is_same_model = metadata.signature["model"] == run_context.signature["model"]
        declared = self.run.state.declared if is_same_model else {}
        space = SearchState(declared=declared).extend_space(run_context.space)
        params = {name: value for name, value in winner.params.items() if name in space}
        usable = []
        if is_same_model and self._can_load_weights(run_context, space.fill_defaults(params)):
            usable = self._list_unleaked_weights(run_context, winner)
        with self.directory.open_for_reading() as storage:
            checkpoints = {
                weights.checkpoint: Checkpoint(storage.load_checkpoint(key).weights)
                for key, weights in usable
            }
        initial_weights = tuple(weights for _, weights in usable)
        progress = SearchProgress(initial_params=params, initial_weights=initial_weights)
        return SearchState(progress=progress, declared=declared), checkpoints

    def _get_winner(self) -> Trial:
        trials, members = self.run.state.trials, self.run.metadata.saved_members
        return trials[members[0].trial_number] if members else rank_trials(trials)[0]

    def _can_load_weights(self, run_context: RunContext, params: dict[str, object]) -> bool:
        """The weights must mean the same, and training them further must not overfit."""
        metadata, data, model = self.run.metadata, run_context.data, run_context.model
        return (
            model.get_static_params(params) == model.get_static_params(self._get_winner().params)
            and model.get_training_length(params, run_context.profile) is None
            and tuple(metadata.data.classes) == tuple(data.classes)
            and metadata.data.is_multilabel == data.is_multilabel
            and parse_input_format(metadata.data.pixels) == data.input_format
            and metadata.signature["data.size"] == run_context.signature["data.size"]
        )

    def _list_unleaked_weights(
        self, run_context: RunContext, winner: Trial
    ) -> list[tuple[CheckpointKey, InitialWeights]]:
        """Return the winner's checkpoints that have seen no row that they would be scored on."""
        sources: dict[int | None, CheckpointKey] = {}
        if winner.replicas:
            best = max(winner.replicas.values(), key=lambda r: (len(r.checkpoints), r.score))
            sources.update(best.checkpoints.items())
        saved = self.run.metadata.saved_members
        refits = [m.checkpoint for m in saved if m.is_refit and m.trial_number == winner.number]
        if refits and run_context.use_refit:
            sources[None] = refits[0]
        split, groups = run_context.split, run_context.data.groups
        matches = self.rows.match_rows(run_context.data)
        usable = []
        for fold, key in sources.items():
            is_seen = _find_trained_rows(matches, fold)
            if is_seen.sum() < _find_trained_rows(self.rows, fold).sum():
                continue  # a missing row may be here in another encoding, or its group may be
            if groups is not None:
                is_seen = np.isin(groups, groups[is_seen])
            is_scored = (split.subsets == TEST) | (split.folds == fold)
            if not (is_seen & is_scored).any():
                usable.append((key, InitialWeights(f"initial/{fold}", fold)))
        return usable


def _find_trained_rows(rows: RowHashes | RowMatches, fold: int | None) -> np.ndarray:
    """Return the mask of the rows of a network that held out `fold`, or none for a refit."""
    return np.isin(rows.subsets, (TRAIN, VALIDATION)) & (rows.folds != fold)
