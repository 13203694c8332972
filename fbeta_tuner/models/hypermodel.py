"""keras-tuner's build(hp) functions and HyperModels, which declare parameters as they run."""

from __future__ import annotations

import inspect
import random
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fbeta_tuner.models.base import DeclaredParameters, attach_declared_params
from fbeta_tuner.models.param_tracking import ParamTracker
from fbeta_tuner.spaces.parameters import Choice, Domain, Parameter, Params, Range
from fbeta_tuner.utils.errors import InputError

if TYPE_CHECKING:
    import keras_tuner

type BuildFunction = Callable[[keras_tuner.HyperParameters], object]


def get_build_function(code: Any) -> BuildFunction | None:
    """Return the function of `hp` that `code` is or has.

    Returns:
        None if `code` is a function of (params, input_shape, classes).

    Raises:
        InputError: `code` has neither signature, or is a HyperModel that cannot be used.
    """
    if hasattr(code, "build"):
        hypermodel = _create_hypermodel(code)

        def build(hp: keras_tuner.HyperParameters) -> object:
            hypermodel.declare_hyperparameters(hp)
            return hypermodel.build(hp)

        return build
    if not callable(code):
        raise InputError(f"model: expected a function or a HyperModel, not {code!r:.60}.")
    if _accepts_arguments(code, 3) and next(iter(inspect.signature(code).parameters)) != "hp":
        return None
    if _accepts_arguments(code, 1):
        return code
    raise InputError(
        "model: the function must take (params, input_shape, classes) or (hp), "
        f"not {inspect.signature(code)}."
    )


def build_model(
    build: BuildFunction, params: Params, overridden_names: frozenset[str], tracker: ParamTracker
) -> tuple[object, Params, dict[str, Parameter]]:
    """Call `build` with the values in `params`.

    Args:
        build: The result of `get_build_function`.
        params: The candidate. A parameter that it lacks takes its declared default.
        overridden_names: The parameters that the config sets, whose values may be outside the
            declared domains.
        tracker: Records the values that `build` reads.

    Returns:
        What `build` returned, the active parameters' values, and every declared parameter.
    """
    import keras_tuner

    def get_declared() -> DeclaredParameters:
        names = overridden_names | {p.name for p in hp.space if hp.is_active(p)}
        declared = {p.name: Parameter(_get_domain(p), default=p.default) for p in hp.space[::-1]}
        items = dict.items(hp.values)  # not a read by the user's function
        return {name: value for name, value in items if name in names}, declared

    values = dict(params)
    while True:
        hp = keras_tuner.HyperParameters()
        hp.values = tracker.track_params(values)
        with attach_declared_params(get_declared):
            model = build(hp)
        domains = {p.name: _get_domain(p) for p in hp.space if hp.is_active(p)}
        # A name may have another domain in this branch than in the one that first declared it.
        out_of_range_names = [
            name
            for name in domains.keys() - overridden_names
            if hp.values[name] not in domains[name]
        ]
        if not out_of_range_names:
            return model, *get_declared()
        for name in out_of_range_names:
            values[name] = domains[name].get_value_at(random.Random(repr(params)).random())


def _accepts_arguments(function: Callable[..., object], argument_count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(argument_count))
    except TypeError:
        return False
    return True


def _create_hypermodel(code: Any) -> keras_tuner.HyperModel:
    """Validate a HyperModel class or instance, and return an instance."""
    import keras_tuner

    cls: Any = code if inspect.isclass(code) else type(code)
    if not issubclass(cls, keras_tuner.HyperModel):
        raise InputError(f"model: pass the function that builds the model, not a {cls.__name__}.")
    if cls.fit is not keras_tuner.HyperModel.fit:
        raise InputError(
            f"model: {cls.__name__}.fit is overridden, but fbeta-tuner uses its own training loop "
            "and would never call it. Remove it, and set parameters such as batch_size in space."
        )
    if inspect.isclass(code) and not _accepts_arguments(code, 0):
        raise InputError(f"model: {cls.__name__} needs arguments. Name an instance of it instead.")
    return code() if inspect.isclass(code) else code


def _get_domain(hyperparameter: Any) -> Domain:
    """Convert a keras-tuner Boolean, Choice, Fixed, Float or Int."""
    type_name = type(hyperparameter).__name__
    if type_name not in ("Int", "Float") or hyperparameter.min_value == hyperparameter.max_value:
        values = {"Boolean": (False, True), "Choice": getattr(hyperparameter, "values", ())}
        return Choice(tuple(values.get(type_name, (hyperparameter.default,))))
    is_integer = type_name == "Int"
    if hyperparameter.step is not None and not (is_integer and hyperparameter.step == 1):
        # keras-tuner's steps multiply on a log scale, and may end below the maximum.
        steps = map(round if is_integer else float, hyperparameter.values)
        return Choice(tuple(dict.fromkeys([*steps, hyperparameter.default])))
    is_log = hyperparameter.sampling == "log"
    return Range(hyperparameter.min_value, hyperparameter.max_value, is_log, None, is_integer)
