"""What a run records about itself, apart from the search state."""

from dataclasses import dataclass
from typing import Any

from fbeta_tuner.records import EnsembleMember, StopReason

FORMAT_VERSION = 2


@dataclass(frozen=True)
class DataRecord:
    """A description of the data. It holds no pixels and no image file names.

    Attributes:
        settings: The `data` section of the config, with which the source can be read again.
        classes: The class names, or the user's own ids.
        pixels: The fields of the data set's `PixelFormat`.
        class_counts: For each subset name, the number of rows of each class.
        format_version: The run format under whose rules the source is read.
    """

    settings: dict[str, Any]
    name: str
    classes: tuple[Any, ...]
    pixels: dict[str, Any]
    class_counts: dict[str, list[int]]
    notes: tuple[str, ...] = ()
    format_version: int = FORMAT_VERSION
    is_multilabel: bool = False


@dataclass(frozen=True)
class RunMetadata:
    """The settings and the outcome of a run.

    Attributes:
        run_id: Stays the same over resumes.
        signature: The settings that a resume must not change, by config key.
        config: The contents of config.yaml.
        base_space: The model's own space when the run began, in config syntax. A resume uses it
            even where a new run would get another, as on another device or in a later release.
        stop_reason: Why the search ended, if it has ended under the budget in `config`.
        test_evaluation_count: How often the test set has been scored.
        saved_members: The networks in best.keras. Their weights stay stored.
        held_out_members: The networks that made the stored validation predictions. Their weights
            stay stored. If it is empty, they are `saved_members`.
        decided_from: The objective of the search, if `decide` made this run from another.
        has_failed: Whether the last attempt ended in a `RunError`.
    """

    run_id: str
    signature: dict[str, Any]
    config: dict[str, Any]
    base_space: dict[str, Any]
    data: DataRecord
    stop_reason: StopReason | None = None
    test_evaluation_count: int = 0
    saved_members: tuple[EnsembleMember, ...] = ()
    decided_from: dict[str, Any] | None = None
    has_failed: bool = False
    held_out_members: tuple[EnsembleMember, ...] = ()
