"""The mapping between a table's columns and the float32 matrix that models take."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import TypeAdapter

from fbeta_tuner.utils.errors import InputError

ColumnType = Literal["numeric", "categorical", "boolean", "date"]
DatePart = Literal["days", "month", "day", "weekday", "hour"]
DateOrder = Literal["day_first", "month_first"]
Separator = Literal[".", ","]

UNKNOWN_CODE = 0  # of a category that training rows lack, or have too rarely
MISSING_CATEGORY = ""


@dataclass(frozen=True)
class Column:
    """One source column, which becomes one feature, or one for each of a date's `parts`.

    Attributes:
        categories: The vocabulary. `categories[i]` has the code i + 1.
        parts: Of a date: days since 1970-01-01, month from 1, day of the month from 1, weekday
            from 0 for Monday, and fractional hour.
        decimal: The decimal separator of the training data, if it had one. Like `thousands` and
            `date_order`, it applies only to text that can be read in two ways.
        missing_values: Text that stood for a missing number or date, besides the usual markers.
    """

    name: str
    type: ColumnType
    categories: tuple[str, ...] = ()
    parts: tuple[DatePart, ...] = ()
    decimal: Separator | None = None
    thousands: Separator | None = None
    date_order: DateOrder | None = None
    missing_values: tuple[str, ...] = ()

    @property
    def feature_names(self) -> tuple[str, ...]:
        """The names of this column's features."""
        return tuple(f"{self.name}.{part}" for part in self.parts) or (self.name,)

    @property
    def cardinality(self) -> int:
        """The number of codes, including `UNKNOWN_CODE`, or 0 unless the column is categorical."""
        return len(self.categories) + 1 if self.type == "categorical" else 0


@dataclass(frozen=True)
class TableFormat:
    """The input of best.keras: the features of `columns`, in order, unscaled.

    A missing number, boolean or date is NaN. A category is its code, and never NaN. The fields are
    the keys of `model.input` in summary.json.

    Attributes:
        identifiers: Columns that are not features, but name a row. Predictions repeat them.
    """

    noun: ClassVar[str] = "row"
    is_table: ClassVar[bool] = True

    columns: tuple[Column, ...]
    identifiers: tuple[str, ...] = ()
    kind: Literal["table"] = "table"

    @classmethod
    def deserialize(cls, fields: dict[str, Any]) -> Self:
        """Return the format for a result of `serialize`. Raise ValueError if it is invalid."""
        return TypeAdapter(cls).validate_python(fields)

    def serialize(self) -> dict[str, Any]:
        """Return the fields as JSON values."""
        return TypeAdapter(type(self)).dump_python(self, mode="json")

    @property
    def feature_names(self) -> tuple[str, ...]:
        """The name of each column of the matrix."""
        return tuple(name for column in self.columns for name in column.feature_names)

    @property
    def shape(self) -> tuple[int]:
        """The shape of one row of the matrix."""
        return (len(self.feature_names),)

    @property
    def cardinalities(self) -> tuple[int, ...]:
        """The number of codes of each feature, or 0 for one that is not categorical."""
        return tuple(column.cardinality for column in self.columns for _ in column.feature_names)

    def describe_columns(self) -> dict[str, list[str]]:
        """Return the column names by type."""
        names: dict[str, list[str]] = {}
        for column in self.columns:
            names.setdefault(column.type, []).append(column.name)
        return names

    def format_contract(self) -> str:
        """Return one line on what best.keras takes."""
        return f"shape (N, {self.shape[0]}), from load_best(run).encode_table(frame)"

    def recover_raw(self, inputs: ArrayLike) -> NDArray[np.float32]:
        """Return rows of `Dataset.inputs` as best.keras takes them, which is unchanged."""
        return np.asarray(inputs, np.float32)

    def create_synthetic_inputs(
        self, row_count: int, rng: np.random.Generator
    ) -> NDArray[np.float32]:
        """Return a valid random matrix of shape (row_count, feature_count), with missing values."""
        cardinalities = np.array(self.cardinalities)
        numbers = rng.normal(size=(row_count, *self.shape))
        numbers[rng.random(numbers.shape) < 0.1] = np.nan
        codes = rng.integers(np.maximum(cardinalities, 1), size=numbers.shape)
        return np.where(cardinalities > 0, codes, numbers).astype(np.float32)

    def check_range(self, matrix: ArrayLike, name: str = "inputs") -> None:
        """Refuse a matrix that this format cannot have produced.

        Args:
            matrix: Encoded rows, of shape (row_count, feature_count).
            name: The name of the matrix in the message.

        Raises:
            InputError: It has another shape, or an infinite value or invalid category code.
        """
        values = np.asarray(matrix)
        hint = "Encode a DataFrame with load_best(run).encode_table(frame)."
        if values.dtype.kind not in "biuf" or values.shape[1:] != self.shape:
            raise InputError(
                f"{name}: expected numbers of shape (rows, {self.shape[0]}), got {values.dtype} "
                f"{values.shape}. {hint}"
            )
        cardinalities = np.array(self.cardinalities)
        is_invalid, is_categorical = np.isinf(values), cardinalities > 0
        codes = values[:, is_categorical]
        is_invalid[:, is_categorical] = ~(
            (codes >= 0) & (codes < cardinalities[is_categorical]) & (codes == np.trunc(codes))
        )
        if is_invalid.any():
            row, index = np.argwhere(is_invalid)[0]
            expected = (
                f"a category code from 0 to {cardinalities[index] - 1}"
                if is_categorical[index]
                else "a finite number or NaN"
            )
            raise InputError(
                f"{name}[{row}]: '{self.feature_names[index]}' is {values[row, index]:g}, "
                f"expected {expected}. {hint}"
            )
