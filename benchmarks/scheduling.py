"""Compare scheduling policies on learning curves, with the real scheduler on a virtual clock.

With a file from `benchmarks.curves` it replays recorded curves, and otherwise modelled ones. Each
figure is the true error of the selected candidate, relative to training the default alone.
"""

import argparse
import json
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks.simulation import print_table
from fbeta_tuner.models.cnn import CnnFactory
from fbeta_tuner.search.config import SchedulerConfig
from fbeta_tuner.search.ranking import rank_trials
from fbeta_tuner.search.sampler import CandidateSpace
from fbeta_tuner.search.simulation import SimulatedMachine, SimulatedWeights, simulate_search
from fbeta_tuner.spaces.parameters import Choice, Space
from fbeta_tuner.spaces.serialization import parse_parameter

SECONDS = 240
POLICIES = {
    "as shipped": {},
    "no trust in the default": {"is_default_trusted": False},
    "rungs get 30%": {"unbeaten_search_fraction": 0.3},
    "rungs get 5%": {"unbeaten_search_fraction": 0.05},
    "displace at any lead": {"min_displacement_lead": 0.0},
    "promote at any lead": {"min_promotion_lead": -math.inf},
    "promote at 1 standard error": {"min_promotion_lead": 1.0},
    "no deferred promotions": {"defers_early_promotions": False},
    "no engine steps": {"use_engine_steps": False},
}


@dataclass(frozen=True)
class Task:
    """`get_true_score` gives a held-out score, as the machine's curve gives a validation score."""

    candidates: CandidateSpace
    machine: SimulatedMachine
    get_true_score: Callable
    is_default_trusted: bool = True


def create_recorded_task(recorded, seed):
    """A candidate gets the curve of the nearest recorded one. Ties are broken by `seed`.

    The machine's speed is scaled so that the budget affords the longest recorded training.
    """
    space = Space({name: parse_parameter(spec) for name, spec in recorded["space"].items()})
    entries = random.Random(seed).sample(recorded["candidates"], len(recorded["candidates"]))
    lengths, model, nearest = np.log(recorded["example_counts"]), CnnFactory(), {}
    default_rate = recorded["candidates"][0]["example_rate"]
    speed = recorded["example_counts"][-1] / SECONDS / default_rate

    def find_entry(params):
        if (key := repr(params)) not in nearest:
            nearest[key] = min(entries, key=lambda e: measure_distance(space, params, e["params"]))
        return nearest[key]

    def interpolate(column):
        return lambda params, count: np.interp(math.log(count), lengths, find_entry(params)[column])

    machine = SimulatedMachine(
        interpolate("validation"),
        lambda params: speed * find_entry(params)["example_rate"],
        score_deviation=0,  # the recorded scores have their own noise
        standard_error=recorded["paired_standard_error"] / math.sqrt(2),
    )
    design = recorded["design"]
    candidates = CandidateSpace(
        space, lambda _: design, model.get_static_params, model.get_compile_key
    )
    return Task(candidates, machine, interpolate("held_out"))


def measure_distance(space, first, second):
    distance = 0.0
    for name in first.keys() | second.keys():
        domain = space[name].domain
        if isinstance(domain, Choice) or name not in first or name not in second:
            distance += first.get(name) != second.get(name)
        else:
            distance += 2 * abs(
                domain.get_position(first[name]) - domain.get_position(second[name])
            )
    return distance


@dataclass(frozen=True)
class CurveModel:
    """The log of the error is quadratic in the parameters, and falls with the log of the length.

    Attributes:
        error: The error of the optimum at full length.
        curvature: The expected increase in the log of the error at a random point.
        default_offset: The deviation of the default's parameters from the optimum, from 0 to 1.
        drift: How far the optimum moves at 1/27 of the length, which misleads the rungs.
        exponent: The error falls as this power of the length.
        noise: The standard deviation of a validation score.
    """

    error: float
    curvature: float
    default_offset: float
    drift: float
    exponent: float
    noise: float
    parameter_count: int = 12
    is_default_trusted: bool = True

    def create_task(self, seed):
        rng, count = np.random.default_rng(seed), self.parameter_count
        weights = rng.dirichlet(np.ones(count)) * 12 * self.curvature
        optimum = 0.5 + rng.normal(0, self.default_offset, count)
        drift = rng.normal(0, self.drift, count)
        spec = {"min": 0.0, "max": 1.0, "default": 0.5}
        space = Space({f"x{index}": parse_parameter(spec) for index in range(count)})

        def get_score(params, example_count):
            shortness = math.log(SECONDS * 5000 / example_count)
            offsets = np.array(list(params.values())) - optimum - drift * shortness / math.log(27)
            return 1 - self.error * math.exp(weights @ offsets**2 + self.exponent * shortness)

        candidates = CandidateSpace(space, lambda _: [], lambda _: {}, lambda _: "one graph")
        machine = SimulatedMachine(get_score, score_deviation=self.noise)
        return Task(candidates, machine, get_score, self.is_default_trusted)


CURVE_MODELS = {
    "good default, predictive rungs": CurveModel(0.10, 0.25, 0.12, 0.08, 0.06, 0.005),
    "good default, misleading rungs": CurveModel(0.11, 0.10, 0.4, 0.5, 0.12, 0.012),
    "fair default": CurveModel(0.15, 0.25, 0.25, 0.15, 0.12, 0.005),
    "poor default": CurveModel(0.09, 0.25, 0.35, 0.15, 0.08, 0.003, 4, is_default_trusted=False),
}


def measure_error(task, seed, settings):
    """Return the true error of the network that has the best validation score."""
    config = SchedulerConfig(
        SECONDS, seed=seed, use_refit=True, is_default_trusted=task.is_default_trusted
    )
    result = simulate_search(replace(config, **settings), task.candidates, task.machine)
    winner = rank_trials(result.state.trials)[0]
    example_count = max(
        SimulatedWeights.parse(job.outcome.weights).example_count
        for job in result.jobs
        if job.request.params == winner.params and not job.request.is_refit
    )
    return 1 - task.get_true_score(winner.params, example_count)


def compare_policies(create_task, policies, seed_count):
    """Return each policy's mean relative error, and its standard error."""
    ratios = {name: [] for name in policies}
    for seed in range(seed_count):
        task = create_task(seed)
        space = task.candidates.space
        default = {name: parse_parameter([p.default_value]) for name, p in space.items()}
        alone = replace(task, candidates=replace(task.candidates, space=Space(default)))
        baseline = measure_error(alone, seed, {})
        for name, settings in policies.items():
            ratios[name].append(measure_error(task, seed, settings) / baseline)
    return {name: (np.mean(r), np.std(r) / math.sqrt(len(r))) for name, r in ratios.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("curves", nargs="?", type=Path)
    parser.add_argument("--seeds", type=int, default=12)
    args = parser.parse_args()
    factories = {name: model.create_task for name, model in CURVE_MODELS.items()}
    if args.curves:
        factories = {
            name: lambda seed, recorded=recorded: create_recorded_task(recorded, seed)
            for name, recorded in json.loads(args.curves.read_text()).items()
        }
    results = {name: compare_policies(f, POLICIES, args.seeds) for name, f in factories.items()}
    rows = [
        [policy, *("{:.3f} ± {:.3f}".format(*result[policy]) for result in results.values())]
        for policy in POLICIES
    ]
    if len(results) > 1:
        cells = []
        for name, result in results.items():
            others = [other for key, other in results.items() if key != name]
            policy = min(POLICIES, key=lambda policy: sum(other[policy][0] for other in others))
            cells.append(f"{result[policy][0]:.3f} ({policy})")
        rows.append(["best on the other columns", *cells])
    print_table(["Policy", *results], rows)


if __name__ == "__main__":
    main()
