"""The one path from a config to training data: read, split, then fit encoders to the split."""

from dataclasses import dataclass, replace

from fbeta_tuner.config.schema import DISABLED, DataConfig
from fbeta_tuner.data.dataset import Dataset, load_dataset
from fbeta_tuner.data.row_hashes import RowHashes
from fbeta_tuner.data.source import TRAIN, VALIDATION, ProgressTracker, hide_progress
from fbeta_tuner.data.splits import Split, create_split
from fbeta_tuner.data.tables.fitting import fit_encoders
from fbeta_tuner.data.tables.format import TableFormat


@dataclass(frozen=True)
class StoredSplit:
    """The split of an existing run, and text that ends with its data's fingerprint."""

    fingerprint: str
    split: Split


class DatasetLoader:
    """Loads one source under any number of splits, reading it once for each run format."""

    def __init__(
        self, settings: DataConfig, data: object = None, track: ProgressTracker = hide_progress
    ) -> None:
        """Take the arguments of `load_dataset`."""
        self._settings, self._data, self._track = settings, data, track
        self._datasets: dict[int, Dataset] = {}

    def read_dataset(self, format_version: int = 2, *, is_accepted: bool = False) -> Dataset:
        """Return the data set before it is split, with a table's provisional category codes.

        Args:
            format_version: The format of the run.
            is_accepted: Whether a run exists whose classes may look like several labels.
        """
        if format_version not in self._datasets:
            settings = keep_classes(self._settings) if is_accepted else self._settings
            dataset = load_dataset(settings, self._data, self._track, format_version)
            self._datasets[format_version] = dataset
        return self._datasets[format_version]

    def load(
        self,
        seed: int,
        format_version: int = 2,
        stored: StoredSplit | None = None,
        pinned: RowHashes | None = None,
    ) -> tuple[Dataset, Split]:
        """Return the data set, with encoders fitted to its training rows, and its split.

        Args:
            seed: Seeds the split.
            format_version: The format of the run.
            stored: The split of the run to resume. It is used if the data is that run's.
            pinned: The rows of an earlier run, which keep their subsets and folds.

        Raises:
            InputError: The source is refused, or cannot be split.
        """
        dataset = self.read_dataset(format_version, is_accepted=stored is not None)
        if stored and stored.fingerprint.endswith(dataset.fingerprint):
            is_supplied = (dataset.subsets[stored.split.get_rows(VALIDATION)] == VALIDATION).any()
            split = replace(stored.split, is_validation_supplied=bool(is_supplied))
        else:
            earlier = pinned.match_rows(dataset) if pinned else None
            split = create_split(dataset, self._settings, seed, earlier)
        return _fit_inputs(dataset, split), split


def keep_classes(settings: DataConfig) -> DataConfig:
    """Return the settings of an existing run, under which no class is taken for several labels."""
    return settings.model_copy(update={"label_separator": settings.label_separator or DISABLED})


def _fit_inputs(data: Dataset, split: Split) -> Dataset:
    """Return `data` with a table's vocabularies limited to the training rows."""
    if not isinstance(data.input_format, TableFormat):
        return data
    rows = split.get_rows(TRAIN)
    inputs, input_format, notes = fit_encoders(data.inputs, data.input_format, rows, data.labels)
    return replace(data, inputs=inputs, input_format=input_format, notes=(*data.notes, *notes))
