"""What best.keras takes as input, for images and tables alike."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import PlainSerializer, PlainValidator

from fbeta_tuner.data.pixels import PixelFormat
from fbeta_tuner.data.tables.format import TableFormat


class InputFormat(Protocol):
    """The input contract of a saved model. `PixelFormat` and `TableFormat` implement it."""

    noun: ClassVar[str]  # for one input in messages: "image" or "row"
    is_table: ClassVar[bool]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one input."""

    def recover_raw(self, inputs: ArrayLike, /) -> NDArray[np.float32]:
        """Return the float32 values that best.keras takes for rows of `Dataset.inputs`."""

    def check_range(self, raw: ArrayLike, name: str = ..., /) -> None:
        """Raise InputError, naming the batch `name`, if best.keras cannot take `raw`."""

    def format_contract(self) -> str:
        """Return the shape and the valid values as one line of text."""

    def serialize(self) -> dict[str, Any]:
        """Return the JSON form: `model.input` in summary.json."""


def parse_input_format(values: Mapping[str, Any]) -> InputFormat:
    """Return the format whose `serialize` gave `values`, in any run format.

    Raises:
        ValueError: The keys are not those of a format.
    """
    if values.get("kind") == "table":
        return TableFormat.deserialize(dict(values))
    try:
        return PixelFormat(**values)
    except TypeError as error:
        raise ValueError(f"not an input format: {error}") from None


# The type of a pydantic field that holds an input format.
SerializedInputFormat = Annotated[
    InputFormat,
    PlainValidator(
        lambda value: value if hasattr(value, "is_table") else parse_input_format(value)
    ),
    PlainSerializer(lambda value: value.serialize()),
]
