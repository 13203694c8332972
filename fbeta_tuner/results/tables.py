"""CSV output in which a spreadsheet evaluates no text as a formula."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from fbeta_tuner.records import Trial, TrialStatus
from fbeta_tuner.utils.files import write_atomically

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> int:
    """Write a UTF-8 CSV file atomically, with formulas escaped, and return the row count."""
    row_count = 0
    with _open_writer(path) as writer:
        writer.writerow(map(escape_csv_formula, header))
        for row in rows:
            writer.writerow(map(escape_csv_formula, row))
            row_count += 1
    return row_count


def write_csv_columns(path: Path, batches: Iterable[Mapping[str, Any]]) -> int:
    """Like `write_csv`, for batches of rows that each map the same header to lists or arrays."""
    row_count = 0
    with _open_writer(path) as writer:
        for index, batch in enumerate(batches):
            if index == 0:
                writer.writerow(map(escape_csv_formula, batch))
            columns = [
                cells.tolist()
                if isinstance(cells, np.ndarray) and cells.dtype.kind in "iuf"
                else list(map(escape_csv_formula, cells))
                for cells in batch.values()
            ]
            writer.writerows(zip(*columns, strict=True))
            row_count += len(columns[0])
    return row_count


def build_trial_table(trials: list[Trial]) -> tuple[list[str], list[list[object]]]:
    """Return the header and rows of trials.csv, for the trials that have a result."""
    rows = [trial.to_row() for trial in trials if trial.status != TrialStatus.RUNNING]
    names = dict.fromkeys(
        ["trial", "status", "val_fbeta", "seconds", *(k for row in rows for k in row)]
    )
    header = [*(name for name in names if name != "reason"), "reason"]
    return header, [[row.get(name) for name in header] for row in rows]


def format_value(value: object) -> str:
    """Return a cell's text: floats to 4 significant digits, and None as empty."""
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def escape_csv_formula(cell: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate."""
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not re.fullmatch(r"-\d+", cell)
    return f"'{cell}" if is_formula else cell


@contextmanager
def _open_writer(path: Path) -> Iterator[Any]:
    with (
        write_atomically(path) as temporary,
        open(temporary, "w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        yield csv.writer(file)
