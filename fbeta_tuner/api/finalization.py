"""The end of `tune`: save, verify and report the selected model, or repair a finished run."""

from collections.abc import Callable
from dataclasses import dataclass

from fbeta_tuner.api.console import ConsoleReporter
from fbeta_tuner.api.context import RunContext
from fbeta_tuner.api.worker_data import WorkerData, prepare_worker_data
from fbeta_tuner.execution.local_executor import LocalExecutor
from fbeta_tuner.records import DeviceInfo, SearchState, StopReason
from fbeta_tuner.results import artifacts
from fbeta_tuner.results.run_directory import RunDirectory
from fbeta_tuner.results.summary import (
    SearchSummary,
    WarmStartComparison,
    load_summary,
    require_summary,
    save_summary,
)
from fbeta_tuner.results.writer import ResultWriter
from fbeta_tuner.search.selection import Selection
from fbeta_tuner.storage.sqlite import SQLiteStorage
from fbeta_tuner.utils.errors import InputError, RunError


@dataclass(frozen=True)
class SearchOutcome:
    """How a search ended. `clock` returns the seconds since the start of the run."""

    state: SearchState
    stop_reason: StopReason
    selection: Selection
    device: DeviceInfo
    clock: Callable[[], float]


def validate_outputs(directory: RunDirectory) -> None:
    """Refuse, before training, to continue a run whose outputs the user has changed.

    Raises:
        InputError: report.html was edited, or summary.json is damaged.
        RunError: best.keras is an intact model, but not the verified one.
    """
    _validate_model_unchanged(directory)
    artifacts.check_report_replaceable(directory)


def finalize_run(
    run_context: RunContext,
    storage: SQLiteStorage,
    executor: LocalExecutor,
    worker_data: WorkerData,
    outcome: SearchOutcome,
) -> None:
    """Write best.keras, summary.json and the reports, and mark the run as finished.

    Raises:
        RunError: Verification failed.
    """
    writer = _create_writer(run_context, storage, executor, worker_data, outcome.state)
    search = _describe_search(run_context, outcome)
    summary = writer.write_results(outcome.selection, search, outcome.device)
    if run_context.config.search.warm_start and summary.verified and not summary.warm_start:
        comparison = _compare_with_warm_start(run_context, executor)
        save_summary(run_context.directory, summary.model_copy(update={"warm_start": comparison}))
    # The report is written last, so a finished run without one was interrupted at this point.
    artifacts.check_report_replaceable(run_context.directory)
    run_context.directory.report.unlink(missing_ok=True)
    if outcome.stop_reason != StopReason.SIGNAL:
        storage.update_metadata(stop_reason=outcome.stop_reason)
    _write_reports(run_context, outcome.state)


def restore_outputs(
    run_context: RunContext, executor: LocalExecutor, reporter: ConsoleReporter
) -> None:
    """Rebuild a finished run's model files and report if they are damaged or missing.

    Raises:
        RunError: best.keras was changed, or is damaged and its weights are no longer stored.
    """
    assert run_context.stored_run
    directory, state = run_context.directory, run_context.stored_run.state
    _validate_model_unchanged(directory)
    summary = require_summary(directory)
    damages = [
        (path, damage)
        for path in artifacts.list_model_files(directory, summary)
        if (damage := artifacts.find_model_damage(path))
    ]
    if damages:
        with directory.open_for_writing() as storage:
            worker_data = prepare_worker_data(run_context, executor, reporter.track_progress)
            writer = _create_writer(run_context, storage, executor, worker_data, state)
            if not writer.restore_model(summary):
                path, damage = damages[0]
                raise RunError(
                    f"{path} {damage}. Its weights are no longer stored. Restore it from a "
                    "copy, or raise search.seconds or search.trials to save a new model."
                )
    for path, damage in damages:
        reporter.print_message(
            f"{path.name} {damage}. It has been rebuilt from the stored weights.", "yellow"
        )
    directory.update_trials(state.trials)
    if not directory.report.exists() or (damages and artifacts.is_report_replaceable(directory)):
        _write_reports(run_context, state)


def _validate_model_unchanged(directory: RunDirectory) -> None:
    summary = load_summary(directory)
    for path, model in artifacts.list_model_files(directory, summary).items() if summary else ():
        if not artifacts.is_verified_file(path, model) and not artifacts.find_model_damage(path):
            raise RunError(
                f"{path} has changed since it was verified, and will not be replaced. Move it "
                "elsewhere, and run the same command to rebuild the verified model."
            )


def _compare_with_warm_start(
    run_context: RunContext, executor: LocalExecutor
) -> WarmStartComparison:
    """A failed comparison is only reported, because the new model is saved and verified."""
    from fbeta_tuner.results.new_data_evaluation import compare_runs

    path = str(run_context.config.search.warm_start)
    try:
        result = compare_runs(
            run_context.directory.path, path, run_context.python_data, executor, run_context.model
        )
    except (InputError, RunError):  # the message may name image files, so it is not stored
        conclusion = "The two runs could not be compared. evaluate with --baseline shows why."
        return WarmStartComparison(run=path, conclusion=conclusion)
    return WarmStartComparison(
        run=path,
        conclusion=result.conclusion,
        difference=result.difference,
        difference_interval=result.difference_interval,
        row_count=result.row_count,
    )


def _create_writer(
    run_context: RunContext,
    storage: SQLiteStorage,
    executor: LocalExecutor,
    worker_data: WorkerData,
    state: SearchState,
) -> ResultWriter:
    return ResultWriter(
        run_context.directory,
        storage,
        run_context.config,
        run_context.data,
        run_context.split,
        run_context.validation.evaluator,
        state.trials,
        worker_data.inputs,
        worker_data.context,
        executor,
        worker_data.backbone_seconds,
    )


def _write_reports(run_context: RunContext, state: SearchState) -> None:
    from fbeta_tuner.results.report import html, optuna_study

    directory, space = run_context.directory, state.extend_space(run_context.space)
    optuna_study.write_journal(directory.path / "optuna.journal", state.trials, space)
    html.render_report(directory, data=run_context.data)


def _describe_search(run_context: RunContext, outcome: SearchOutcome) -> SearchSummary:
    search, usage = run_context.config.search, outcome.state.progress.usage
    return SearchSummary(
        engine=search.engine,
        algorithm=search.resolved_algorithm,
        workers=len(outcome.state.workers),
        ended_by=outcome.stop_reason.value,
        trials=len(outcome.state.finished_trials),
        seconds=round(outcome.clock(), 2),
        usage={
            "coordinating": round(usage.coordinator_seconds, 2),
            "stepping": round(usage.step_seconds, 2),
            "working": round(usage.job_seconds, 2),
        },
        gain=outcome.selection.gain,
    )
