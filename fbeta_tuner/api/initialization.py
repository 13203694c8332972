"""The first writes to a run's storage: its settings, its split and any warm start."""

import uuid
from dataclasses import replace

from fbeta_tuner.api.context import RunContext
from fbeta_tuner.api.stored_run import StoredRun, has_results
from fbeta_tuner.data.row_hashes import create_row_hashes
from fbeta_tuner.records import SearchState
from fbeta_tuner.results.source_data import count_classes
from fbeta_tuner.search.transitions import reset_budget
from fbeta_tuner.spaces.serialization import serialize_parameter
from fbeta_tuner.storage.metadata import DataRecord, RunMetadata
from fbeta_tuner.storage.sqlite import ArrayKey, SQLiteStorage


def initialize_run(run_context: RunContext, storage: SQLiteStorage) -> tuple[str, SearchState]:
    """Start a run in `storage`, or record the settings under which the stored one continues.

    Returns:
        The run's id and its state.

    Raises:
        InputError: If another command has stored a different search since the context was made.
    """
    metadata, directory = _create_metadata(run_context), run_context.directory
    data, split = run_context.data, run_context.split
    with storage.transaction():
        previous = storage.load_metadata() if storage.get_format_version() else None
        state = storage.load_state()
        if previous and has_results(directory, state):
            StoredRun(directory, previous, state, split).validate_signature(metadata.signature)
        elif previous and (previous.has_failed or previous.signature != metadata.signature):
            storage.clear_tables()
            previous, state = None, SearchState()
        if previous:
            record = replace(previous.data, settings=metadata.data.settings)
            metadata = replace(
                previous, config=metadata.config, data=record, stop_reason=None, has_failed=False
            )
            before, after = previous.config["search"], metadata.config["search"]
            if any(before[key] != after[key] for key in ("seconds", "trials")):
                state = reset_budget(state)
                storage.commit_state(state)
        elif run_context.warm_start:
            state, checkpoints = run_context.warm_start.create_initial_state(run_context)
            storage.commit_state(state, checkpoints)
        storage.save_metadata(metadata)
        storage.save_arrays(ArrayKey.SPLIT, {"parts": split.subsets, "folds": split.folds})
        if not storage.has_arrays(ArrayKey.ROW_HASHES):
            storage.save_arrays(ArrayKey.ROW_HASHES, create_row_hashes(data, split).to_arrays())
    directory.write_config(metadata.config)
    return metadata.run_id, state


def _create_metadata(run_context: RunContext) -> RunMetadata:
    data, split = run_context.data, run_context.split
    record = DataRecord(
        run_context.config.data.model_dump(mode="json", exclude_none=True),
        data.name,
        data.classes,
        data.input_format.serialize(),
        count_classes(data, split),
        tuple(map(str, (*data.notes, *split.notes))),
        is_multilabel=data.is_multilabel,
    )
    base_space = {name: serialize_parameter(p) for name, p in run_context.base_space.items()}
    return RunMetadata(
        uuid.uuid4().hex, run_context.signature, run_context.serialize_config(), base_space, record
    )
