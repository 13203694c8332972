"""Applies `search.max_parameters` and `search.max_latency_ms` to candidates, before they train."""

import math
from collections.abc import Iterator

from fbeta_tuner.data.profile import DatasetProfile
from fbeta_tuner.models.base import (
    BuiltModel,
    ModelFactory,
    attach_declared_params,
    remove_tensor_params,
)
from fbeta_tuner.spaces.parameters import Choice, Parameter, Params, Space
from fbeta_tuner.training import backends
from fbeta_tuner.training.messages import TrainingContext
from fbeta_tuner.utils.errors import InputError

MAX_PROBED_CANDIDATES = 60


def enforce_limits(
    context: TrainingContext, built_model: BuiltModel, latency_ms: float | None = None
) -> None:
    """Raise ConstraintViolationError if a saved model of this network alone exceeds a limit."""
    count = int(built_model.model.count_params())
    with attach_declared_params(lambda: (built_model.params, built_model.declared)):
        if violation := context.find_violation(built_model.params, [count], [latency_ms]):
            raise violation


def check_smallest_candidate(
    model: ModelFactory, profile: DatasetProfile, space: Space, max_parameters: int
) -> None:
    """Refuse a `max_parameters` that is below every candidate.

    Starting from the factory's minimal parameters, one parameter at a time moves to the value that
    gives the fewest weights, until a candidate fits or none is smaller.

    Args:
        model: Builds the candidates.
        profile: Statistics of the training rows.
        space: The search space. A build(hp) function adds the parameters that it declares.
        max_parameters: The limit on the number of weights.

    Raises:
        InputError: If the smallest candidate exceeds the limit, or the model's code is wrong.
    """
    parameters, counts = dict(space), {}
    backbone_count: int | None = None

    def count_weights(values: Params) -> tuple[float, Params]:
        nonlocal backbone_count
        params = Space(parameters).fill_defaults(values)
        if (key := repr(sorted(params.items()))) not in counts:
            try:
                built_model = backends.get_backend().build_model(
                    lambda: model.build_model(params, profile)
                )
                count, declared = built_model.model.count_params(), built_model.declared
            except InputError:
                raise
            except Exception as error:  # the search records such a candidate as failed
                count, declared = math.inf, getattr(error, "declared_parameters", ({}, {}))[1]
            if model.uses_features(params):
                backbone_count = backbone_count or model.build_backbone(profile).count_params()
                count += backbone_count
            parameters.update({k: v for k, v in declared.items() if k not in parameters})
            counts[key] = count
        return counts[key], params

    count, smallest = count_weights(model.get_minimal_params())
    has_improved = True
    while has_improved:
        has_improved = False
        for name, value in _iterate_changes(dict(parameters)):
            if count <= max_parameters or len(counts) >= MAX_PROBED_CANDIDATES:
                return
            other_count, other = count_weights(smallest | {name: value})
            if other_count < count:
                count, smallest, has_improved = other_count, other, True
    if max_parameters < count < math.inf:
        smallest = remove_tensor_params(Space(parameters).fill_defaults(smallest))
        values = ", ".join(f"{k}={v}" for k, v in smallest.items() if not parameters[k].is_fixed)
        raise InputError(
            f"search.max_parameters: {max_parameters:,} is below every candidate. The smallest"
            f"{f' ({values})' if values else ''} has {count:,} weights. Raise the limit, or allow "
            "smaller models in space."
        )


def _iterate_changes(parameters: dict[str, Parameter]) -> Iterator[tuple[str, object]]:
    """Yield the bounds of each numeric parameter that may shape the model, and all other values."""
    for name, parameter in remove_tensor_params(parameters).items():
        domain = parameter.domain
        values = domain.values if isinstance(domain, Choice) else (domain.low, domain.high)
        if all(isinstance(value, int | float) for value in values):
            values = (min(values), max(values))
        yield from ((name, value) for value in values)
