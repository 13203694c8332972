"""The largest table that a search accepts."""

from collections.abc import Sequence

from fbeta_tuner.data.tables.sources import TableSource
from fbeta_tuner.utils.errors import InputError

MAX_ROW_COUNT = 5_000_000
MAX_COLUMN_COUNT = 2000
MAX_CELL_COUNT = 250_000_000  # 1 GB as float32


def check_table_size(sources: Sequence[TableSource]) -> None:
    """Refuse tables that together exceed a limit, without parsing their rows."""
    name, column_count = sources[0].name, max(len(source.header) for source in sources)
    if column_count > MAX_COLUMN_COUNT:
        raise InputError(
            f"{name}: has {column_count:,} columns; the limit is {MAX_COLUMN_COUNT:,}. Select or "
            "combine columns first."
        )
    row_count = sum(source.row_count for source in sources)
    max_row_count = min(MAX_ROW_COUNT, MAX_CELL_COUNT // max(column_count, 1))
    if row_count > max_row_count:
        raise InputError(
            f"{name}: has {row_count:,} {sources[0].position_noun}s; the limit for "
            f"{column_count:,} columns is {max_row_count:,}. Tune on a sample of the rows."
        )
