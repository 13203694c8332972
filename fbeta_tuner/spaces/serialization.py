"""Convert parameters from and to their config syntax."""

import math
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

from fbeta_tuner.spaces.parameters import Choice, Domain, Parameter, Range
from fbeta_tuner.utils.errors import format_suggestion
from fbeta_tuner.utils.yaml_parser import PlainScalar

_SPEC_PROPERTIES: dict[str, dict[str, Any]] = {
    "min": {"type": "number"},
    "max": {"type": "number"},
    "log": {"type": "boolean"},
    "step": {"type": "number"},
    "type": {"enum": ["int", "float"]},
    "values": {"type": "array"},
    "value": {},
    "default": {},
    "when": {"type": "object"},
}
PARAMETER_SCHEMA = {
    "anyOf": [
        {"type": ["string", "number", "boolean", "null", "array"]},
        {"type": "object", "properties": _SPEC_PROPERTIES, "additionalProperties": False},
    ]
}


def parse_parameter(spec: Any) -> Parameter:
    """Parse one entry of `space`.

    Args:
        spec: A fixed value, a list of choices, or a mapping with a range, `values` or `value`.

    Raises:
        ValueError: `spec` is invalid. The message is a suffix for the parameter's key.
    """
    if isinstance(spec, Parameter):
        return spec
    spec = _convert_to_json(spec)
    if not isinstance(spec, dict):
        return Parameter(_parse_domain(spec))
    for key in spec.keys() - _SPEC_PROPERTIES.keys():
        raise ValueError(
            f".{key} is not a setting. {format_suggestion(str(key), _SPEC_PROPERTIES)}"
        )
    when, default = spec.pop("when", {}), spec.pop("default", None)
    if not isinstance(when, dict):
        raise ValueError(
            f"when must be {{parameter: value}} or {{parameter: [values]}}, not {when!r}"
        )
    domain = _parse_domain(spec)
    if default is not None and default not in domain:
        raise ValueError(f"the default, {default!r}, is not one of its values")
    return Parameter(
        domain, {name: _parse_domain(values) for name, values in when.items()}, default
    )


def serialize_parameter(parameter: Parameter) -> Any:
    """Return the shortest JSON-compatible spec that `parse_parameter` reads as `parameter`."""
    spec = _serialize_domain(parameter.domain)
    if parameter.when:
        spec["when"] = {
            name: _shorten_spec(_serialize_domain(d)) for name, d in parameter.when.items()
        }
    if parameter.default is not None:
        spec["default"] = parameter.default_value
    return _shorten_spec(spec)


def unquote_scalars(spec: Any) -> Any:
    """Return `spec` with its strings, except conditions, marked for type inference."""
    if isinstance(spec, list):
        return [unquote_scalars(item) for item in spec]
    if isinstance(spec, Mapping):
        return {key: item if key == "when" else unquote_scalars(item) for key, item in spec.items()}
    return PlainScalar(spec) if isinstance(spec, str) else spec


def convert_to_real_range(parameter: Parameter) -> Parameter:
    """Return `parameter` with a real-valued range, even if its bounds were written as integers."""
    if isinstance(parameter.domain, Range):
        return replace(parameter, domain=replace(parameter.domain, integer=False))
    return parameter


def _convert_to_json(value: Any) -> Any:
    """Convert to JSON types, since values are stored and sent as JSON."""
    if isinstance(value, PlainScalar):
        return value.infer_value()
    if isinstance(value, Mapping):
        return {key: _convert_to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_convert_to_json(item) for item in value]
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, Real) and math.isfinite(value):
        return int(value) if isinstance(value, Integral) else float(value)
    raise ValueError(f"values must be finite numbers, text, true, false or lists, not {value!r}")


def _parse_domain(spec: Any) -> Domain:
    if isinstance(spec, dict) and spec.keys() == {"value"}:
        return Choice((spec["value"],))
    if isinstance(spec, dict) and spec.keys() == {"values"} and isinstance(spec["values"], list):
        spec = spec["values"]
    if isinstance(spec, dict):
        return _parse_range(spec)
    values = spec if isinstance(spec, list) else [spec]
    if not values or len(values) > 1000:
        raise ValueError(f"expected 1 to 1,000 choices, not {len(values)}")
    return Choice(tuple(value for i, value in enumerate(values) if value not in values[:i]))


def _parse_range(spec: dict[str, Any]) -> Domain:
    if not {"min", "max"} <= spec.keys() <= {"min", "max", "log", "step", "type"}:
        raise ValueError(f"expected min and max, or values, or value, not the keys {list(spec)}")
    spec = _convert_to_json(unquote_scalars(spec))
    low, high, step, log = spec["min"], spec["max"], spec.get("step"), spec.get("log", False)
    bounds = {key: spec[key] for key in ("min", "max", "step") if spec.get(key) is not None}
    for key in ("min", "max", *bounds):
        if type(spec[key]) not in (int, float):
            raise ValueError(f"{key} must be a number, not {spec[key]!r}")
    if not isinstance(log, bool):
        raise ValueError(f"log must be true or false, not {log!r}")
    if spec.get("type") not in (None, "int", "float"):
        raise ValueError(f"type must be int or float, not {spec['type']!r}")
    if low > high:
        raise ValueError(f"min ({low}) is above max ({high})")
    if log and low <= 0:
        raise ValueError(f"a log range needs min above 0, not {low}")
    if log and step is not None:
        raise ValueError(f"a log range takes no step. Remove step ({step}) or log")
    if step is not None and (step <= 0 or abs(math.remainder((high - low) / step, 1)) > 1e-6):
        raise ValueError(f"step ({step}) must be positive and divide max ({high}) - min ({low})")
    has_integer_bounds = all(isinstance(number, int) for number in bounds.values())
    if spec.get("type") == "int" and not has_integer_bounds:
        raise ValueError(f"type: int needs integers for min, max and step, not {bounds}")
    # 0 to 1 is a rate or a fraction. The two integers are written [0, 1].
    integer = (
        spec["type"] == "int"
        if spec.get("type")
        else has_integer_bounds and (low, high, step) != (0, 1, None)
    )
    return Choice((low,)) if low == high else Range(low, high, log, step, integer)


def _serialize_domain(domain: Domain) -> dict[str, Any]:
    if isinstance(domain, Choice):
        return {"values": list(domain.values)}
    number_type = int if domain.integer else float
    spec: dict[str, Any] = {"min": number_type(domain.low), "max": number_type(domain.high)}
    if domain.log:
        spec["log"] = True
    if domain.step or (domain.integer and (domain.low, domain.high) == (0, 1)):
        spec["step"] = number_type(domain.step or 1)
    return spec


def _shorten_spec(spec: dict[str, Any]) -> Any:
    if spec.keys() != {"values"}:
        return spec
    values = spec["values"]
    return values[0] if len(values) == 1 and not isinstance(values[0], list | dict) else values
