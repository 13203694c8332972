"""`tune`: prepare, search, and save the verified result."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from fbeta_tuner.api.console import ConsoleReporter
from fbeta_tuner.api.context import RunContext, create_run_context
from fbeta_tuner.api.finalization import restore_outputs, validate_outputs
from fbeta_tuner.api.pipeline import RuntimeOverrides, run_pipeline
from fbeta_tuner.config.loader import load_config
from fbeta_tuner.config.schema import Config, SearchConfig
from fbeta_tuner.execution.local_executor import LocalExecutor
from fbeta_tuner.models.registry import create_model_factory
from fbeta_tuner.records import DeviceInfo
from fbeta_tuner.results.run import Run, open_run
from fbeta_tuner.results.summary import require_summary
from fbeta_tuner.results.verdict import raise_if_unusable
from fbeta_tuner.results.writer import preload_modules
from fbeta_tuner.search.runner import Clock
from fbeta_tuner.spaces.builtin import FROM_PYTHON
from fbeta_tuner.utils.errors import require_extra

CHECK_LIMIT_FUNCTION = "fbeta_tuner.training.constraints:check_smallest_candidate"


def tune(
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    *,
    data: Any = None,
    model: Any = None,
    output: str | os.PathLike[str] | None = None,
    cluster: Any = None,
    on_trial: Callable[[dict[str, Any]], object] | None = None,
    verbose: bool = True,
) -> Run:
    """Run a search, or resume or extend it, and return the verified result.

    Args:
        config: A YAML file or a mapping. The other arguments override it.
        data: A source's name or path, `(x, y)`, `((x, y), (x_test, y_test))`, a mapping with the
            keys of an .npz, or a DataFrame whose label column `data.target` names. `x` is a
            DataFrame, or has shape (N, features), (N, height, width) or (N, height, width,
            channels). For multi-label data, `y` has shape (N, labels).
        model: A model's name or path, a build function, or a HyperModel.
        output: The run directory.
        cluster: A `distributed.Client`, or the address of a Dask scheduler.
        on_trial: Called with a trial's row of trials.csv each time that it has a new result.
        verbose: Whether to print the plan, the progress and the result.

    Returns:
        The finished run.

    Raises:
        InputError: If the config, the data, the model's code or the output is refused.
        RunError: If no trial succeeds, the model has learned nothing, a recall or precision floor
            is not met, or verification fails.
    """
    clock = Clock()
    arguments = {"data.source": data, "model": model, "search.cluster": cluster, "output": output}
    settings: dict[str, Any] = {
        key: os.fspath(value)
        for key, value in arguments.items()
        if isinstance(value, str | os.PathLike)
    }
    objects = {key: None if key in settings else value for key, value in arguments.items()}
    overrides = RuntimeOverrides(
        objects["data.source"], objects["model"], objects["search.cluster"], on_trial
    )
    if overrides.model is not None:
        settings["model"] = FROM_PYTHON
    if overrides.data is not None:
        settings["data.source"] = None
    resolved = load_config(config, list(settings.items()))
    return run_search(resolved, overrides, ConsoleReporter(quiet=not verbose), clock)


def run_search(
    config: Config, overrides: RuntimeOverrides, reporter: ConsoleReporter, clock: Clock
) -> Run:
    """Run `tune` for a validated config. `clock` started when the command did."""
    search, model = config.search, create_model_factory(config, overrides.model)
    uses_cluster = bool(search.cluster or overrides.cluster)
    if uses_cluster:
        require_extra("cluster", "A cluster", "distributed")
    with _start_local_workers(search, uses_cluster) as executor:
        run_context = create_run_context(
            config,
            model,
            overrides.data,
            reporter.track_progress,
            lambda: _wait_for_device(executor),
        )
        directory, stored_run = run_context.directory, run_context.stored_run
        has_result = directory.summary.exists()
        if has_result and stored_run and stored_run.is_finished(run_context.config.search):
            restore_outputs(run_context, executor, reporter)
            reporter.print_message(
                "This search has finished. Raise search.seconds or search.trials to extend it."
            )
        else:
            validate_outputs(directory)
            _wait_for_device(executor)  # a refusal comes before the run is modified
            _check_parameter_limit(run_context, executor)
            with directory.open_for_writing() as storage:
                reporter.print_plan(run_context, executor, uses_cluster)
                run_pipeline(run_context, overrides, storage, executor, reporter, clock)
    run = open_run(directory.path)
    for note in directory.notes:
        reporter.print_note(note)
    reporter.print_result(run)
    reporter.print_hints(run_context)
    raise_if_unusable(require_summary(directory), directory.path)
    return run


def execute_dry_run(config: Config, reporter: ConsoleReporter) -> None:
    """Print the splits, the device, the space and the budget, without training or writing."""
    model, uses_cluster = create_model_factory(config), bool(config.search.cluster)
    with _start_local_workers(config.search, uses_cluster) as executor:
        run_context = create_run_context(
            config, model, None, reporter.track_progress, executor.get_device
        )
        _check_parameter_limit(run_context, executor)
        reporter.print_plan(run_context, executor, uses_cluster)
    reporter.print_space(run_context.space)


def _check_parameter_limit(run_context: RunContext, executor: LocalExecutor) -> None:
    """Raise `InputError` if `search.max_parameters` is below every candidate."""
    if (limit := run_context.config.search.max_parameters) and not run_context.stored_run:
        arguments = (run_context.model, run_context.profile, run_context.space, limit)
        list(executor.map(CHECK_LIMIT_FUNCTION, [arguments]))


def _wait_for_device(executor: LocalExecutor) -> DeviceInfo:
    """While the workers import Keras, import what verification and the report will need."""
    preload_modules(lambda: executor.workers[0].is_idle)
    return executor.get_device()


def _start_local_workers(search: SearchConfig, uses_cluster: bool) -> LocalExecutor:
    """They import Keras while the data loads. With a cluster, they only embed, save and verify."""
    device = "auto" if uses_cluster and search.device == "gpu" else search.device
    return LocalExecutor(None if search.workers == "auto" else search.workers, device)
