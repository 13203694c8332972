"""The types of config values, and their coercion from the text that people write."""

import os
import re
from numbers import Real
from typing import Annotated, Any

from pydantic import (
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    WithJsonSchema,
)

from fbeta_tuner.spaces import serialization
from fbeta_tuner.spaces.parameters import Parameter
from fbeta_tuner.utils import yaml_parser


def _coerce_text(value: Any) -> Any:
    return str(value) if isinstance(value, int | os.PathLike) else value


def _coerce_size(value: Any) -> Any:
    """Accept 28 and "28x32" as well as [height, width]."""
    if isinstance(value, str) and "x" in value.lower():
        return value.lower().split("x")
    return [value, value] if isinstance(value, int | str) else value


def coerce_number(value: Any) -> Any:
    """Read text as a number if it is one, whether or not it was quoted."""
    return yaml_parser.PlainScalar(value.strip()).infer_value() if isinstance(value, str) else value


def coerce_infinity(value: Any) -> Any:
    return "inf" if str(value).lower() == ".inf" else value


def coerce_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


def is_numeric_text(value: object) -> bool:
    """Return whether `value` is a string that holds a number or a percentage, not a path."""
    return isinstance(value, str) and bool(
        re.fullmatch(r"\s*[-+]?[.,]?\d[\d.,]*(e-?\d+)?\s*%?\s*", value, re.I)
    )


def _coerce_percentage(value: Any) -> Any:
    """Read text such as "0.2" or "20%" as a number."""
    if not is_numeric_text(value):
        return value
    number = coerce_number(value.strip().removesuffix("%"))
    return number / 100 if "%" in value and isinstance(number, int | float) else number


def _parse_fraction_or_path(value: Any) -> float | str:
    if isinstance(value, str | os.PathLike) and not is_numeric_text(value):
        return str(value)
    fraction = _coerce_percentage(value)
    if not isinstance(fraction, Real) or not 0 < float(fraction) < 1:
        raise ValueError(
            f"expected a fraction between 0 and 1, such as 0.2, or a path, not {value}"
        )
    return float(fraction)


Text = Annotated[
    str, BeforeValidator(_coerce_text), WithJsonSchema({"type": ["string", "integer"]})
]
Count = Annotated[int, Field(ge=1), BeforeValidator(coerce_number)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Names = Annotated[tuple[Text, ...], BeforeValidator(coerce_list)]
Fraction = Annotated[float, Field(gt=0, lt=1), BeforeValidator(_coerce_percentage)]
Size = Annotated[
    tuple[Annotated[int, Field(ge=1, le=2048)], Annotated[int, Field(ge=1, le=2048)]],
    BeforeValidator(_coerce_size),
    WithJsonSchema({"type": ["integer", "array"], "items": {"type": "integer"}}),
]
FractionOrPath = Annotated[
    float | str,
    PlainValidator(_parse_fraction_or_path),
    WithJsonSchema({"type": ["number", "string"]}),
]
ParameterSpec = Annotated[
    Parameter,
    PlainValidator(serialization.parse_parameter),
    PlainSerializer(serialization.serialize_parameter),
    WithJsonSchema(serialization.PARAMETER_SCHEMA),
]
