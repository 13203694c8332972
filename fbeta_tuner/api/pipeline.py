"""A prepared search, from its first trial to its report."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from fbeta_tuner.api.console import ConsoleReporter
from fbeta_tuner.api.context import RunContext
from fbeta_tuner.api.finalization import SearchOutcome, finalize_run
from fbeta_tuner.api.initialization import initialize_run
from fbeta_tuner.api.search_setup import create_sampler, create_scheduler_config
from fbeta_tuner.api.worker_data import prepare_worker_data
from fbeta_tuner.execution.base import JobExecutor
from fbeta_tuner.execution.local_executor import LocalExecutor
from fbeta_tuner.records import Trial
from fbeta_tuner.results.report import curves
from fbeta_tuner.search.finalization import plan_finalization
from fbeta_tuner.search.runner import Clock, JobOutcome, SearchRunner
from fbeta_tuner.search.selection import select_model
from fbeta_tuner.search.transitions import update_progress
from fbeta_tuner.storage.sqlite import SQLiteStorage
from fbeta_tuner.training.messages import TrainingContext
from fbeta_tuner.utils.errors import RunError, format_count
from fbeta_tuner.utils.signals import catch_stop_signals


@dataclass(frozen=True)
class RuntimeOverrides:
    """The arguments of `tune` that a config cannot hold."""

    data: Any = None
    model: Any = None
    cluster: Any = None
    on_trial: Callable[[dict[str, Any]], object] | None = None


def run_pipeline(
    run_context: RunContext,
    overrides: RuntimeOverrides,
    storage: SQLiteStorage,
    executor: LocalExecutor,
    reporter: ConsoleReporter,
    clock: Clock,
) -> None:
    """Search, then save, verify and report the best model.

    Raises:
        RunError: If no trial succeeds, or verification fails.
    """
    search, directory = run_context.config.search, run_context.directory
    run_id, state = initialize_run(run_context, storage)
    clock.earlier_seconds = state.progress.elapsed_seconds
    if state.trials:
        reporter.print_message(
            f"Resuming after {format_count(len(state.trials), 'trial')} and "
            f"{clock.earlier_seconds:.0f} s."
        )
    elif run_context.warm_start:
        reporter.print_warm_start(run_context.warm_start.directory.path, state)
    directory.write_trials(state.trials)
    worker_data = prepare_worker_data(run_context, executor, reporter.track_progress)
    context, validation = worker_data.context, run_context.validation
    config = create_scheduler_config(run_context, worker_data, executor.get_device())

    def on_outcome(outcome: JobOutcome) -> None:
        trial = runner.state.trials[outcome.job.trial_number]
        directory.write_trials(runner.state.trials)
        reporter.print_outcome(outcome, runner.state, clock())
        if outcome.job.is_refit:
            return
        if search.tensorboard:
            curves.log_to_tensorboard(directory.path / "tensorboard", trial)
        if overrides.on_trial:
            overrides.on_trial(trial.to_row())

    def is_within_limits(trials: Sequence[Trial]) -> bool:
        # The saved model's latency is measured again, so an ensemble needs a margin for noise.
        margin = config.safety_factor if len(trials) > 1 else 1.0
        latencies = [margin * (trial.latency_ms or 0.0) for trial in trials]
        counts = [trial.parameter_count for trial in trials]
        # The shared backbone counts if any member needs it.
        return all(context.is_within_limits(t.params, counts, latencies) for t in trials)

    with catch_stop_signals() as stop:
        cluster = overrides.cluster or search.cluster
        with _open_job_executor(cluster, executor, context, run_id, search.device) as job_executor:
            if cluster:
                reporter.print_message("Waiting for the cluster's workers.")
            sampler = create_sampler(run_context, config)
            runner = SearchRunner(config, state, storage, sampler, job_executor, validation, clock)
            try:
                with reporter.show_live_status(search, clock, lambda: runner.state):
                    stop_reason = runner.run(stop.is_set, on_outcome)
                executor.abandon_jobs()
                state = runner.state
                reporter.print_stop_reason(stop_reason, state, run_context.space, config)
                directory.write_trials(state.trials)
                selection = select_model(
                    state.trials,
                    config,
                    validation,
                    storage.load_probabilities,
                    is_within_limits,
                    plan_finalization(state, config).member_count,
                )
            except RunError:
                storage.update_metadata(has_failed=True)
                raise
        outcome = SearchOutcome(state, stop_reason, selection, executor.get_device(), clock)
        try:
            finalize_run(run_context, storage, executor, worker_data, outcome)
        finally:
            storage.commit_state(update_progress(state, elapsed_seconds=clock()))


def _open_job_executor(
    cluster: Any, executor: LocalExecutor, context: TrainingContext, run_id: str, device: str
) -> AbstractContextManager[JobExecutor]:
    if not cluster:
        return nullcontext(executor)
    from fbeta_tuner.execution.dask_executor import DaskExecutor

    return DaskExecutor(cluster, context, run_id, device)
