"""Runs one job: trains a candidate for one segment of its schedule, and validates it."""

import gc
import math
import time
from dataclasses import replace

import numpy as np

from fbeta_tuner.models.base import DivergenceError, TrialError, attach_declared_params
from fbeta_tuner.records import JobTimings, TrainingLimits
from fbeta_tuner.training import backends
from fbeta_tuner.training.batches import RowSampler
from fbeta_tuner.training.compiled_model import CompiledModel
from fbeta_tuner.training.config import TrainingConfig
from fbeta_tuner.training.constraints import enforce_limits
from fbeta_tuner.training.messages import JobResult, TrainingContext, TrainingRequest
from fbeta_tuner.training.model_cache import get_model_cache
from fbeta_tuner.training.pacing import Pacer
from fbeta_tuner.utils.error_classification import is_out_of_memory

LOSS_CURVE_POINTS = 10
# Augmentation helps only against repeated examples, so a shorter training gets less of it.
FULL_AUGMENTATION_EPOCHS = 12


def train(context: TrainingContext, request: TrainingRequest) -> JobResult:
    """Train and validate one candidate. If memory runs out, retry at half the batch size.

    Args:
        context: The search.
        request: The job.

    Returns:
        The result. Its `params` have the batch size that was used.

    Raises:
        TrialError: If the candidate diverges, violates a constraint or does not fit in memory.
        InputError: If the user's model or configuration is wrong.
    """
    start_time = time.monotonic()
    while True:
        try:
            return _run_job(context, request, start_time)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            used_params = getattr(error, "declared_parameters", (request.params,))[0]
            batch_size = used_params.get("batch_size", context.profile.batch_size)
            if batch_size <= 1:
                failure = TrialError(f"out of memory at a batch size of 1: {error!s:.300}")
                vars(failure).update(vars(error))
                raise failure from error
        get_model_cache(context).clear_models()
        gc.collect()
        request = replace(request, params={**request.params, "batch_size": batch_size // 2})


def _run_job(context: TrainingContext, request: TrainingRequest, start_time: float) -> JobResult:
    cache = get_model_cache(context)
    model, built_model, is_cached = cache.get_model(request)
    compile_seconds = 0.0 if is_cached else time.monotonic() - start_time
    cache.precompile_models(request.precompile)
    with attach_declared_params(lambda: (built_model.params, built_model.declared)):
        config = TrainingConfig.from_params(built_model, context.profile)
        validation_rows = np.flatnonzero(context.folds == request.fold)
        has_flip, latency_ms = model.has_flip(config), model.get_latency_ms(config)
        enforce_limits(context, built_model, latency_ms)  # a cached model may gain a mirrored view
        has_loaded_weights = model.reset_state(request.seed, request.weights, request.optimizer)
        loop_start_time = time.monotonic()
        max_seconds = math.inf if request.limits.max_seconds is None else request.limits.max_seconds
        available_seconds = max_seconds - (loop_start_time - start_time)
        available_seconds -= model.estimate_prediction_seconds(len(validation_rows), has_flip)
        losses, step_seconds = _train_segment(context, request, model, config, available_seconds)
        training_seconds = time.monotonic() - loop_start_time
        weights, optimizer = model.save_state(is_final=request.span[1] >= 1)
        probabilities = model.predict(validation_rows, has_flip)
        if not np.isfinite(probabilities).all():
            raise DivergenceError("diverged: its validation probabilities are not finite")
    timings = JobTimings(
        example_count=len(losses) * model.batch_size,
        training_seconds=training_seconds,
        total_seconds=time.monotonic() - start_time,
        prediction_seconds=model.prediction_seconds * (1 + has_flip),
        step_seconds=step_seconds,
        compile_seconds=compile_seconds,
        operations_per_example=model.operation_count,
    )
    curve = np.array_split(losses, min(LOSS_CURVE_POINTS, len(losses)))
    return JobResult(
        params=built_model.params,
        probabilities=probabilities,
        weights=weights,
        parameter_count=model.parameter_count,
        timings=timings,
        losses=[round(float(part.mean()), 4) for part in curve],
        optimizer=optimizer,
        declared=built_model.declared,
        compiled_keys=cache.get_compile_keys(),
        latency_ms=latency_ms,
        has_loaded_weights=has_loaded_weights,
    )


def _train_segment(
    context: TrainingContext,
    request: TrainingRequest,
    model: CompiledModel,
    config: TrainingConfig,
    available_seconds: float,
) -> tuple[np.ndarray, float]:
    """Train until `request.limits`. Return each step's loss and the time in compiled calls."""
    rows = np.flatnonzero((context.folds != request.fold) | request.is_refit)
    task, labels = context.task, context.labels[rows]
    params = backends.get_backend().copy_to_device(config.create_runtime_params(task, labels))
    rates = config.compute_sampling_rates(task, labels)
    sampler = RowSampler(rows, rates, np.random.default_rng(request.seed))
    limits = _apply_operation_limit(request.limits, model)
    pacer = Pacer(limits, model.batch_size, model.max_steps, available_seconds, model.step_seconds)
    begin, length = request.span[0], request.span[1] - request.span[0]
    losses, step_seconds, previous_time = [], 0.0, time.monotonic()
    while plan := pacer.plan_call():
        epochs = plan.total_steps * model.batch_size / len(rows) / max(length, 1e-9)
        strength = min(1.0, math.sqrt(max(epochs - 1, 0) / (FULL_AUGMENTATION_EPOCHS - 1)))
        augmentation = config.augmentation.scale_magnitudes(strength)
        schedule = (plan.first_step, begin + plan.offset * length, plan.slope * length)
        batch_rows = sampler.draw_rows(plan.step_count * model.batch_size)
        call_start_time = time.monotonic()
        losses.append(
            model.train_steps(
                batch_rows, context.labels[batch_rows], schedule, augmentation, params
            )
        )
        now = time.monotonic()
        if not (is_finite := np.isfinite(losses[-1])).all():
            index = int(is_finite.argmin())
            step = plan.first_step + index + 1
            raise DivergenceError(f"diverged: its loss was {losses[-1][index]} at step {step}")
        pacer.record_call(plan, now - previous_time)
        step_seconds, previous_time = step_seconds + now - call_start_time, now
    model.step_seconds = pacer.step_seconds
    return np.concatenate(losses), step_seconds


def _apply_operation_limit(limits: TrainingLimits, model: CompiledModel) -> TrainingLimits:
    """Lower `example_count` to what `max_operations` affords, but not below `min_steps`."""
    if limits.max_operations is None or not model.operation_count:
        return limits
    affordable = max(
        limits.max_operations // model.operation_count, limits.min_steps * model.batch_size
    )
    return replace(limits, example_count=min(limits.example_count, int(affordable)))
