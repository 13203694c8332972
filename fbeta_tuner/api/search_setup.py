"""The scheduler's settings and the sampler for a run's data, model and device."""

import math
from dataclasses import replace

import numpy as np

from fbeta_tuner.api.context import RunContext
from fbeta_tuner.api.worker_data import WorkerData
from fbeta_tuner.data.source import TEST, VALIDATION
from fbeta_tuner.records import DeviceInfo
from fbeta_tuner.search.config import FINALIZATION_COSTS, SchedulerConfig
from fbeta_tuner.search.engines import EngineSpec
from fbeta_tuner.search.sampler import CandidateSampler, CandidateSpace
from fbeta_tuner.spaces.parameters import Params, Space


def create_scheduler_config(
    run_context: RunContext, worker_data: WorkerData, device: DeviceInfo
) -> SchedulerConfig:
    """Return the scheduler's settings, with the constants at their defaults."""
    search, split, context = run_context.config.search, run_context.split, worker_data.context
    config = SchedulerConfig(
        seconds=search.seconds,
        max_trials=search.trials,
        epochs=search.epochs,
        seed=search.seed,
        use_ensemble=search.ensemble,
        use_refit=run_context.use_refit,
        timeout=search.timeout,
        fold_count=split.fold_count,
        training_row_count=int((context.folds != 0).sum()),
        verification_row_count=int(np.isin(split.subsets, (VALIDATION, TEST)).sum()),
        values_per_example=context.profile.feature_count or math.prod(context.profile.shape),
        backbone_parameter_count=context.profile.backbone_parameter_count,
        backbone_seconds=worker_data.backbone_seconds,
        finalization=FINALIZATION_COSTS[device.backend],
        # Waiting for a background compilation would make a search depend on the clock.
        can_precompile=device.can_precompile and search.seconds is not None,
        is_default_trusted=_is_default_trusted(run_context),
        saved_model_count=2 if search.warm_start else 1,
    )
    model, profile = run_context.model, run_context.profile
    if (length := model.get_training_length(run_context.space.fill_defaults({}), profile)) is None:
        return config
    return replace(
        config,
        get_stated_epochs=lambda params: (
            (model.get_training_length(params, profile) or length).epochs
        ),
        max_ensemble_size=length.max_member_count,
        max_retained_trials=max(config.max_retained_trials, length.max_member_count),
    )


def create_sampler(run_context: RunContext, config: SchedulerConfig) -> CandidateSampler:
    """Return the sampler for the run's space and engine."""
    search, model = run_context.config.search, run_context.model

    def get_initial_design(space: Space) -> list[Params]:
        has_limit = search.max_parameters or search.max_latency_ms
        # The model's own design varies a default that is known to be good. A user's ranges have
        # no such default, so they get a design that spans them.
        return ([model.get_minimal_params()] if has_limit else []) + (
            space.get_initial_design(run_context.user_ranges)
            or model.get_initial_params(run_context.profile, space)
        )

    return CandidateSampler(
        CandidateSpace(
            run_context.space, get_initial_design, model.get_static_params, model.get_compile_key
        ),
        EngineSpec(
            search.engine, search.resolved_algorithm, search.pruner, len(config.rungs), search.seed
        ),
        config,
    )


def _is_default_trusted(run_context: RunContext) -> bool:
    """A built-in model's default is known to be good, and so is an earlier run's winner.

    A user who sets ranges expects something better than the default to lie in them.
    """
    if run_context.config.search.warm_start:
        return True
    return bool(run_context.base_space) and not run_context.user_ranges
