"""The parameters that the package itself reads, and the domain of each."""

import graphlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fbeta_tuner.spaces import serialization
from fbeta_tuner.spaces.parameters import Choice, Domain, Parameter, Range, Space
from fbeta_tuner.utils.errors import format_suggestion

FROM_PYTHON = "<from Python>"  # the config's `model` if the model was passed as an object

OPTIMIZATION: dict[str, Domain] = {
    "optimizer": Choice(("muon", "adamw", "adam", "sgd", "rmsprop")),
    "learning_rate": Range(0, 1e30),
    "momentum": Range(0, 1),
    "batch_size": Range(1, 65536, integer=True),
    "weight_decay": Range(0, 100),
    "schedule": Choice(("linear", "constant")),
    "smoothing": Range(0, 1),
    "balance": Choice(("none", "logit", "weights", "resample")),
    "balance_power": Range(0, 2),
}
TRAINING: dict[str, Domain] = OPTIMIZATION | {
    "shift": Range(0, 1),
    "rotation": Range(0, 180),
    "zoom": Range(0, 1),
    "contrast": Range(0, 1),
    "erase": Range(0, 1),
    "flip": Choice(("none", "horizontal", "both")),
}
HEAD: dict[str, Domain] = {"dense_units": Range(0, 65536, integer=True), "dropout": Range(0, 1)}
CNN: dict[str, Domain] = HEAD | {
    "depth": Range(1, 16, integer=True),
    "filters": Range(1, 4096, integer=True),
    "kernel_size": Range(1, 31, integer=True),
    "stride": Range(1, 8, integer=True),
    "residual_blocks": Range(0, 16, integer=True),
    "stem": Choice(("learned", "whitening")),
    "stage_convolutions": Range(1, 16, integer=True),
    "mix": Range(0, 1),
    "normalization": Choice(("batch", "none")),
    "pooling": Choice(("flatten", "average", "max")),
}
MLP: dict[str, Domain] = {
    "units": Range(1, 4096, integer=True),
    "depth": Range(1, 16, integer=True),
    "members": Range(1, 256, integer=True),
    "bins": Range(0, 128, integer=True),
    "dropout": Range(0, 1),
    "sparsity": Range(0, 10),
    "epochs": Range(0.001, 100_000),
}
BACKBONE: dict[str, Domain] = HEAD | {
    "finetune": Choice((False, True)),
    "intermediate_features": Choice((False, True)),
}


def is_custom_model(model: str) -> bool:
    """Return whether the config's `model` refers to the user's code."""
    return model == FROM_PYTHON or ".py:" in model or model.endswith(".py")


def get_builtin_domains(model: str) -> dict[str, Domain]:
    """Return the valid values of each parameter that the package reads for `model`."""
    if is_custom_model(model):
        # A model that compiles itself may give these any meaning.
        return {name: TRAINING[name] for name in TRAINING.keys() - {"optimizer", "schedule"}}
    if model == "mlp":
        return MLP | OPTIMIZATION
    return (CNN if model == "cnn" else BACKBONE) | TRAINING


def check_overrides(model: str, overrides: Mapping[str, Parameter]) -> None:
    """Raise ValueError, starting with the key, for the first invalid override."""
    allowed = get_builtin_domains(model)
    for name, parameter in overrides.items():
        if name in allowed:
            _check_values(name, parameter.domain, allowed[name])
        elif not is_custom_model(model):
            raise ValueError(
                f"space.{name} is not a parameter of {model}. {format_suggestion(name, allowed)}"
            )
        for parent, values in parameter.when.items():
            parents = [*overrides, *(() if is_custom_model(model) else allowed)]
            if parent not in parents:
                raise ValueError(
                    f"space.{name}.when: no parameter '{parent}'. "
                    f"{format_suggestion(parent, parents)}"
                )
            if parent in allowed:
                _check_values(f"{name}.when.{parent}", values, allowed[parent])
            elif not overrides[parent].is_fixed:
                _check_values(f"{name}.when.{parent}", values, overrides[parent].domain)
    try:
        Space(overrides)
    except graphlib.CycleError as error:
        raise ValueError(
            f"space: the conditions form a cycle: {' -> '.join(error.args[1])}"
        ) from None


def merge_spaces(
    model: str, base: Mapping[str, Parameter], overrides: Mapping[str, Parameter]
) -> Space:
    """Return the model's space `base` with `overrides`, which inherit conditions and defaults."""
    merged, allowed = dict(base), get_builtin_domains(model)
    for name, parameter in overrides.items():
        if isinstance(limits := allowed.get(name), Range) and not limits.integer:
            parameter = serialization.convert_to_real_range(parameter)
        if name in base:
            default = base[name].default if parameter.default is None else parameter.default
            parameter = replace(parameter, when=parameter.when or base[name].when, default=default)
        merged[name] = parameter
    return Space(merged)


def _check_values(key: str, domain: Domain, allowed: Domain) -> None:
    values: tuple[Any, ...] = (
        domain.values if isinstance(domain, Choice) else (domain.low, domain.high)
    )
    if isinstance(allowed, Range) and allowed.integer and isinstance(domain, Range):
        values += () if domain.integer else (domain.low + 0.5,)
    for value in values:
        if isinstance(allowed, Choice):
            if value not in allowed:
                choices = format_suggestion(str(value), map(str, allowed.values))
                raise ValueError(f"space.{key}: {value!r} is not a valid value. {choices}")
        elif (
            isinstance(value, bool)
            or value not in allowed
            or (allowed.integer and isinstance(value, float))
        ):
            kind = "integers" if allowed.integer else "numbers"
            raise ValueError(
                f"space.{key}: takes {kind} from {allowed.low:g} to {allowed.high:g}, not {value!r}"
            )
