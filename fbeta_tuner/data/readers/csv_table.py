"""Streamed parsing of a CSV file, as spreadsheets and people save it."""

import codecs
import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

from fbeta_tuner.data.image_files import IMAGE_SUFFIX
from fbeta_tuner.data.readers.names import fold_name
from fbeta_tuner.utils.errors import InputError

CSV_SUFFIXES = (".csv", ".tsv", ".txt")
MAX_TITLE_LINES = 50
MAX_HEADER_LENGTH = 1_000_000  # characters
DELIMITERS = ",;\t|"
CELL_SEPARATOR = "\x1f"  # joins the cells of a record; replaced by a space within a cell
_WINDOWS_1252 = "fbeta_tuner.cp1252"


def _decode_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error(_WINDOWS_1252, _decode_windows_1252)


@dataclass(frozen=True)
class Table:
    """Stripped cells by column name, and the line on which each row starts."""

    header: list[str]
    columns: dict[str, list[str]]
    line_numbers: list[int]

    def get_column(self, name: str) -> list[str]:
        """Return a column's cells. Raise InputError if several columns have its name."""
        if [fold_name(cell) for cell in self.header].count(fold_name(name)) > 1:
            raise InputError(f"has two columns called '{name}'. Keep one.")
        return self.columns[name]


@dataclass(frozen=True)
class CsvFile:
    """A file whose header has been found.

    Attributes:
        header_end: The number of the header's last line.
        short_lines: The lines whose rows were padded with empty cells. Filled while iterating.
    """

    path: Path
    delimiter: str
    header: list[str]
    header_end: int
    short_lines: set[int] = field(default_factory=set)

    def iterate_records(self, check_quotes: bool = True) -> Iterator[tuple[int, str]]:
        """Yield each row's first line number, and its cells joined by `CELL_SEPARATOR`.

        Every record has one cell for each column. Blank rows and repeated headers are skipped.

        Args:
            check_quotes: Whether to refuse a quoted cell that appears to contain further rows.

        Raises:
            InputError: The file is unreadable, or a row is malformed.
        """
        delimiter, delimiter_count = self.delimiter, len(self.header) - 1
        header_prefix = delimiter.join(self.header)[:2].lower()
        padding, line_number = f"{delimiter} \t\xa0\ufeff\n", self.header_end
        with _open_text(self.path) as file:
            lines = itertools.chain(itertools.islice(file, self.header_end, None), ["\n"])
            for line in lines:
                line_number += 1
                # Most lines need no CSV parser, which is several times slower.
                if (
                    line.count(delimiter) == delimiter_count
                    and '"' not in line
                    and CELL_SEPARATOR not in line
                    and line[0] not in padding
                    and not line[:2].lower().startswith(header_prefix)
                ):
                    yield line_number, line.rstrip("\n").replace(delimiter, CELL_SEPARATOR)
                    continue
                continuation: list[str] = []
                cells = self._parse_row(line, _record_lines(lines, continuation), line_number)
                if check_quotes and continuation:
                    self._check_continuation(cells, continuation, line_number)
                if (record := self._create_record(cells, line_number)) is not None:
                    yield line_number, record
                line_number += len(continuation)

    def _parse_row(self, line: str, next_lines: Iterable[str], line_number: int) -> list[str]:
        lines = itertools.chain([line.removeprefix("\ufeff")], next_lines)
        try:
            return next(csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True))
        except csv.Error as error:
            raise InputError(f"line {line_number}: {error}. Check its quotes.") from None

    def _check_continuation(self, cells: list[str], lines: list[str], line_number: int) -> None:
        """Refuse a multi-line cell that a stray quote has opened.

        `lines` follow the row's first line. In a real multi-line cell they don't look like rows.
        """
        delimiter, delimiter_count = self.delimiter, max(1, len(self.header) - 1)
        separator = re.compile(rf"[{delimiter}](?! [^\W\d])")  # in prose, a word follows a comma
        file_cell = re.compile(rf'[^"]*{IMAGE_SUFFIX.pattern}\s*[{delimiter}]', re.IGNORECASE)
        # The last line also has the delimiters of the later cells: all of them, for the first cell.
        could_contain_row = any(cell.count(delimiter) >= delimiter_count for cell in cells)
        is_closed = lines[-1].strip() != ""
        if not is_closed or any(
            (could_contain_row and len(separator.findall(line)) >= delimiter_count)
            or file_cell.match(line)
            for line in lines
        ):
            raise InputError(
                f'line {line_number}: a quote (") opens a cell that includes the rows up to line '
                f'{line_number + len(lines)}. Remove the quote, or double it ("") in a quoted cell.'
            )

    def _create_record(self, cells: list[str], line_number: int) -> str | None:
        header = self.header
        if any(map(str.strip, cells[len(header) :])):
            raise InputError(
                f"line {line_number} has more cells than the header. "
                f"Quote any cell that contains {self.delimiter!r}."
            )
        if not any(map(str.strip, cells)):
            return None
        if any(header[len(cells) :]):
            self.short_lines.add(line_number)
        cells = cells[: len(header)] + [""] * (len(header) - len(cells))
        if all(map(_is_same_name, cells, header)):
            return None
        record = CELL_SEPARATOR.join(cells)
        if record.count(CELL_SEPARATOR) >= len(cells):
            return CELL_SEPARATOR.join(cell.replace(CELL_SEPARATOR, " ") for cell in cells)
        return record


def open_csv(path: Path, rank_header: Callable[[list[str]], int], header_hint: str) -> CsvFile:
    """Find the header of a file in UTF-8, UTF-16 or Windows-1252, below any title lines.

    Args:
        path: The file.
        rank_header: Rates a line's cells as the header, with 0 if they are not one. The first of
            the best is used, which also determines the delimiter.
        header_hint: Describes the expected header in a message.

    Raises:
        InputError: The file is unreadable, or has no header.
    """
    with _open_text(path) as file:
        lines = [file.readline(MAX_HEADER_LENGTH) for _ in range(MAX_TITLE_LINES)]
    candidates = []
    for index, delimiter in itertools.product(range(len(lines)), DELIMITERS):
        reader = csv.reader(lines[index:], delimiter=delimiter, skipinitialspace=True)
        with suppress(csv.Error):
            header = [cell.strip().strip('"') for cell in next(reader, [])]
            if rank := rank_header(header):
                # A line with a single cell, such as "Images", is a title if a wider one follows.
                key = (sum(map(bool, header)) > 1, rank, -index)
                candidates.append((key, CsvFile(path, delimiter, header, index + reader.line_num)))
    if not candidates:
        raise InputError(
            f"needs a header with {header_hint}. It starts: {''.join(lines[:2])[:80]!r}"
        )
    return max(candidates, key=lambda candidate: candidate[0])[1]


def read_table(
    path: Path,
    is_header: Callable[[list[str]], bool],
    header_hint: str,
    *,
    check_quotes: bool = True,
) -> Table:
    """Read a whole file. The arguments are those of `open_csv` and `CsvFile.iterate_records`.

    Raises:
        InputError: The file is unreadable, or has no header, no rows or a malformed row.
    """
    file = open_csv(path, is_header, header_hint)
    records = dict(file.iterate_records(check_quotes))
    if not records:
        raise InputError("has a header but no rows.")
    columns = zip(*(record.split(CELL_SEPARATOR) for record in records.values()), strict=True)
    stripped = ([cell.strip() for cell in column] for column in columns)
    return Table(file.header, dict(zip(file.header, stripped, strict=True)), list(records))


@contextmanager
def _open_text(path: Path) -> Iterator[TextIO]:
    """Open a file by its byte order mark. Bytes that are not valid UTF-8 are Windows-1252."""
    try:
        with open(path, "rb") as binary_file:
            is_utf_16 = binary_file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        with open(path, encoding="utf-16" if is_utf_16 else "utf-8-sig", errors=_WINDOWS_1252) as f:
            yield f
    except OSError as error:
        raise InputError(f"{error.strerror}.") from None


def _record_lines(lines: Iterable[str], recorded: list[str]) -> Iterator[str]:
    """Yield `lines`, and append each to `recorded`."""
    for line in lines:
        recorded.append(line)
        yield line


def _is_same_name(first: str, second: str) -> bool:
    return fold_name(first) == fold_name(second)
