"""Search spaces. Both engines read these objects, so a space means the same under each."""

import graphlib
import itertools
import math
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Params = dict[str, Any]


@dataclass(frozen=True)
class Choice:
    """One of `values`. A single value is a fixed parameter."""

    values: tuple[Any, ...]

    def __contains__(self, value: Any) -> bool:
        return value in self.values

    def get_value_at(self, position: float) -> Any:
        """Return the value at `position`, from 0 to 1. Each value has an equal interval."""
        return self.values[min(int(position * len(self.values)), len(self.values) - 1)]

    def get_position(self, value: Any) -> float:
        """Return the center of the interval that `get_value_at` maps to `value`."""
        return (self.values.index(value) + 0.5) / len(self.values)

    def get_nearest(self, value: Any) -> Any:
        """Return `value` if it is a choice, else the closest number, else the first choice."""
        if value in self.values:
            return self.values[self.values.index(value)]
        if all(isinstance(other, int | float) for other in (value, *self.values)):
            return min(self.values, key=lambda other: abs(other - value))
        return self.values[0]


@dataclass(frozen=True)
class Range:
    """Numbers from `low` to `high`, both included."""

    low: float
    high: float
    log: bool = False
    step: float | None = None
    integer: bool = False

    def __contains__(self, value: Any) -> bool:
        return isinstance(value, int | float) and math.isclose(self.get_nearest(value), value)

    @property
    def spacing(self) -> float | None:
        """The distance between adjacent values, or None for a continuous range."""
        return self.step or (1 if self.integer else None)

    @property
    def values(self) -> Sequence[float] | None:
        """Every value, or None if the range is continuous or has over 10,000 steps."""
        if (
            not self.spacing
            or (step_count := round((self.high - self.low) / self.spacing)) > 10_000
        ):
            return None
        return [self.get_nearest(self.low + i * self.spacing) for i in range(step_count + 1)]

    def get_value_at(self, position: float) -> float:
        """Return the value at `position`, from 0 to 1, on the linear or logarithmic scale."""
        low, high = self._get_scaled_bounds()
        value = low + position * (high - low)
        return self.get_nearest(math.exp(value) if self.log else value)

    def get_position(self, value: float) -> float:
        """Return the position of `value`, from 0 to 1: the inverse of `get_value_at`."""
        low, high = self._get_scaled_bounds()
        return ((math.log(value) if self.log else value) - low) / (high - low)

    def get_nearest(self, value: float) -> float:
        """Return `value` clipped to the bounds and rounded to the step."""
        value = min(max(value, self.low), self.high)
        if self.spacing:
            value = round(self.low + round((value - self.low) / self.spacing) * self.spacing, 12)
        return round(value) if self.integer else float(value)

    def _get_scaled_bounds(self) -> tuple[float, float]:
        margin = (self.spacing or 0) / 2  # so that the end values get a full interval
        low, high = self.low - margin, self.high + margin
        return (math.log(low), math.log(high)) if self.log else (low, high)


Domain = Choice | Range


@dataclass(frozen=True)
class Parameter:
    """A hyperparameter.

    Attributes:
        domain: Its possible values.
        when: Its conditions. It is active only if each named parameter's value is in that domain.
        default: Its value in the first trial. None selects the first choice or a range's midpoint.
    """

    domain: Domain
    when: Mapping[str, Domain] = field(default_factory=dict)
    default: Any = None

    @property
    def is_fixed(self) -> bool:
        return isinstance(self.domain, Choice) and len(self.domain.values) == 1

    @property
    def default_value(self) -> Any:
        if self.default is not None:
            return self.domain.get_nearest(self.default)
        return self.domain.get_value_at(0.5 if isinstance(self.domain, Range) else 0)

    def is_active(self, params: Params) -> bool:
        """Return whether `params` satisfies every condition."""
        return all(name in params and params[name] in values for name, values in self.when.items())


class Space(Mapping[str, Parameter]):
    """Parameters by name, ordered so that each follows those in its conditions.

    Raises:
        graphlib.CycleError: The conditions are circular.
    """

    def __init__(self, parameters: Mapping[str, Parameter]) -> None:
        self._parameters: dict[str, Parameter] = {}
        graphlib.TopologicalSorter({n: p.when for n, p in parameters.items()}).prepare()
        for name in parameters:
            self._add_in_dependency_order(name, parameters)

    def _add_in_dependency_order(self, name: str, parameters: Mapping[str, Parameter]) -> None:
        if name in parameters and name not in self._parameters:
            for parent in parameters[name].when:
                self._add_in_dependency_order(parent, parameters)
            self._parameters[name] = parameters[name]

    def __getitem__(self, name: str) -> Parameter:
        return self._parameters[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._parameters)

    def __len__(self) -> int:
        return len(self._parameters)

    def fill_defaults(self, values: Params) -> Params:
        """Return the active parameters, each at its value nearest to `values`, or its default."""
        params: Params = {}
        for name, parameter in self.items():
            if parameter.is_active(params):
                has_value = name in values
                params[name] = (
                    parameter.domain.get_nearest(values[name])
                    if has_value
                    else parameter.default_value
                )
        return params

    def sample(self, rng: random.Random) -> Params:
        """Return a uniformly random candidate."""
        return self.fill_defaults(
            {name: p.domain.get_value_at(rng.random()) for name, p in self.items()}
        )

    def sample_neighbor(self, params: Params, rng: random.Random) -> Params:
        """Return `params` with up to two tunable parameters changed to nearby values."""
        tunable_names = [name for name in params if name in self and not self[name].is_fixed]
        neighbor = dict(params)
        for name in rng.sample(tunable_names, min(2, len(tunable_names))):
            domain = self[name].domain
            values = domain.values
            current = domain.get_nearest(params[name])
            if values is not None and len(values) <= 8:
                index = values.index(current)
                is_ordered = all(type(value) in (int, float) for value in values)
                adjacent = values[max(index - 1, 0) : index + 2] if is_ordered else values
                neighbor[name] = rng.choice(
                    [value for value in adjacent if value != current] or adjacent
                )
            else:
                position = domain.get_position(current) + rng.choice((-1, 1)) * rng.uniform(
                    0.1, 0.35
                )
                neighbor[name] = domain.get_value_at(1 - abs(1 - abs(position)))
        return self.fill_defaults(neighbor)

    def get_initial_design(self, names: Iterable[str]) -> list[Params]:
        """Return three points that give each tunable name a high, a middle and a low value."""
        tunable_names = [name for name in names if not self[name].is_fixed]
        positions = (0.8, 0.5, 0.2)
        points = [
            {
                name: self[name].domain.get_value_at(positions[(i + rotation) % 3])
                for i, name in enumerate(tunable_names)
            }
            for rotation in range(3)
        ]
        return points if tunable_names else []

    def iterate_candidates(self, rng: random.Random) -> Iterator[Params]:
        """Yield random points, then the grid in order, so that a small space is covered in full."""
        yield from (self.sample(rng) for _ in range(50))
        axes = [p.domain.values or [p.domain.get_value_at(rng.random())] for p in self.values()]
        for point in itertools.islice(itertools.product(*axes), 5000):
            yield self.fill_defaults(dict(zip(self, point, strict=True)))
