"""Simulated searches. A candidate's score approaches its `quality`, and a negative one diverges."""

from fbeta_tuner.execution.base import JobFailedError
from fbeta_tuner.search.config import SchedulerConfig
from fbeta_tuner.search.sampler import CandidateSpace
from fbeta_tuner.search.simulation import SimulatedMachine, simulate_search
from fbeta_tuner.spaces.parameters import Space
from fbeta_tuner.spaces.serialization import parse_parameter

SPACE = {"quality": {"min": 0, "max": 1, "default": 0.2}, "width": [1, 2, 3, 4, 5, 6]}


def get_score(params, example_count):
    return params["quality"] * (1 - 0.2 / (1 + example_count / 20_000))


def get_divergence(request):
    return JobFailedError("diverged") if request.params["quality"] < 0 else None


def create_candidates(specs):
    """`width` is the only parameter that needs recompilation."""
    return CandidateSpace(
        Space({name: parse_parameter(spec) for name, spec in specs.items()}),
        get_static_params=lambda params: {"width": params["width"]} if "width" in params else {},
        get_compile_key=lambda params: f"width {params.get('width')}",
    )


def run_simulation(
    specs=SPACE,
    machine=None,
    engine=("optuna", "random", None),
    storage=None,
    stop_after=None,
    **config,
):
    machine = SimulatedMachine(
        **{"get_score": get_score, "get_failure": get_divergence} | (machine or {})
    )
    return simulate_search(
        SchedulerConfig(**config), create_candidates(specs), machine, engine, storage, stop_after
    )


def list_stages(trial):
    return [(job.rung, job.replica_index, job.fold) for job in trial.history]
