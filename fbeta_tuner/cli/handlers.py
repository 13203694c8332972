"""One function for each command. Each imports what it needs, so that help is instant."""

import argparse
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from fbeta_tuner.utils.errors import InputError

if TYPE_CHECKING:
    from fbeta_tuner.api.console import ConsoleReporter
    from fbeta_tuner.api.result_display import Line


def run_tune(args: argparse.Namespace) -> None:
    from fbeta_tuner.config.loader import load_config

    output = [("output", args.output)] if args.output else []
    config = load_config(args.config, [*_list_overrides(args), *output])
    if config.data.source is None:
        raise InputError(
            f"{args.config or 'fbeta-tuner'}: data.source is not set. Try --data "
            "photos/ or --data mnist-5k."
        )

    _preload_libraries(config.search.device)
    from fbeta_tuner.api import tuning

    if args.dry_run:
        tuning.execute_dry_run(config, _create_reporter())
    else:
        clock = tuning.Clock(args.start_time)
        tuning.run_search(config, tuning.RuntimeOverrides(), _create_reporter(), clock)


def run_init(args: argparse.Namespace) -> None:
    from fbeta_tuner.config.loader import load_config

    config = load_config(None, _list_overrides(args))
    from fbeta_tuner.api.context import create_run_context
    from fbeta_tuner.cli.config_template import check_template_path, write_config_template
    from fbeta_tuner.models.registry import create_model_factory

    check_template_path(args.output)
    reporter = _create_reporter()
    context = create_run_context(
        config, create_model_factory(config), None, reporter.track_progress
    )
    write_config_template(context, config, args.output)
    reporter.print_message(
        f"Wrote {args.output}. Choose beta there, then run: fbeta-tuner tune {args.output}"
    )


def run_verify(args: argparse.Namespace) -> None:
    _preload_libraries("auto")
    from fbeta_tuner.results.verification import verify

    scores = verify(args.run, args.data, args.code)
    rows = "".join(f"\n  {key} {score:.6f}" for key, score in scores.items())
    _create_reporter().print_message(f"Verified:{rows}")
    _print_verdict(args.run)


def run_report(args: argparse.Namespace) -> None:
    from fbeta_tuner.results.report.html import write_report
    from fbeta_tuner.utils.files import format_relative_path

    path = format_relative_path(write_report(args.run, args.embed_images, args.data))
    notice = ", with any images and their file names" if args.embed_images else ""
    _create_reporter().print_message(f"Wrote {path}{notice}")


def run_evaluate(args: argparse.Namespace) -> None:
    _preload_libraries("auto")
    from fbeta_tuner.cli.display import describe_evaluation
    from fbeta_tuner.results.new_data_evaluation import run_evaluation

    track = _create_reporter().track_progress
    result = run_evaluation(
        args.run, args.data, args.baseline, args.output, args.code, args.overwrite, track
    )
    _print_lines(describe_evaluation(result, args.output))


def run_audit(args: argparse.Namespace) -> None:
    _preload_libraries("auto")
    from fbeta_tuner.api.label_audit import command
    from fbeta_tuner.cli.display import describe_audit

    request = command.AuditRequest(
        args.run, args.output, args.data, args.seconds, args.code, args.overwrite
    )
    result = command.run_audit(request, args.start_time, _create_reporter().track_progress)
    _print_lines(describe_audit(result, args.output))


def run_decide(args: argparse.Namespace) -> None:
    flags = {"min_recall": args.min_recall, "min_precision": args.min_precision}
    floors = {key: _parse_floor(key, values) for key, values in flags.items() if values}
    _preload_libraries("cpu")
    from fbeta_tuner.results.decide import decide

    _create_reporter().print_result(decide(args.run, args.beta, args.output, args.code, **floors))


def run_predict(args: argparse.Namespace) -> None:
    from fbeta_tuner.models.custom import create_custom_object_loader
    from fbeta_tuner.results.run import open_run
    from fbeta_tuner.utils.errors import format_count
    from fbeta_tuner.utils.keras_import import import_keras

    run, reporter = open_run(args.run), _create_reporter()
    if custom_objects := create_custom_object_loader(args.code):
        import_keras()
        custom_objects.register_custom_objects()
    row_count = run.predictor.write_predictions(
        args.inputs,
        args.output,
        overwrite=args.overwrite,
        report_note=reporter.print_note,
        track=reporter.track_progress,
    )
    reporter.print_message(f"Wrote {format_count(row_count, 'prediction')} to {args.output}.")
    _print_verdict(args.run)


def run_export(args: argparse.Namespace) -> None:
    from fbeta_tuner.cli.display import describe_export
    from fbeta_tuner.results.export import export

    _print_lines(describe_export(export(args.run, args.format, args.output, args.code, args.data)))
    _print_verdict(args.run)


def print_version(args: argparse.Namespace) -> None:
    import importlib.metadata

    print(importlib.metadata.version("fbeta-tuner"))


def _list_overrides(args: argparse.Namespace) -> list[tuple[str, Any]]:
    """Return the config keys that --set, --data and --target give."""
    from fbeta_tuner.config.loader import parse_override

    target = args.target[0] if args.target and len(args.target) == 1 else args.target
    flags = {"data.source": args.data, "data.target": target}
    return [*map(parse_override, args.set), *(item for item in flags.items() if item[1])]


def _parse_floor(key: str, values: Sequence[str]) -> float | dict[str, float]:
    """Parse one value, or any number of CLASS=VALUE pairs."""
    flag, floors = f"--{key.replace('_', '-')}", {}
    for text in values:
        name, separator, number = text.rpartition("=")
        if name in floors or (len(values) > 1 and not separator):
            raise InputError(f"{flag} {text}: give one value, or CLASS=VALUE once for each class.")
        try:
            floors[name] = float(number)
        except ValueError:
            raise InputError(
                f"{flag} {text}: expected a fraction, such as 0.9 or defect=0.9."
            ) from None
    return floors if separator else floors[""]


def _create_reporter() -> "ConsoleReporter":
    from fbeta_tuner.api.console import ConsoleReporter

    return ConsoleReporter()


def _preload_libraries(device: str) -> None:
    """Start the workers' Keras import, so that it overlaps with the command's own imports."""
    from fbeta_tuner.execution.processes import preload_libraries

    preload_libraries(device)


def _print_lines(lines: Iterable["Line"]) -> None:
    reporter = _create_reporter()
    for line in lines:
        reporter.print_line(line)


def _print_verdict(run: str) -> None:
    """Repeat any warning about the run's model, such as that it does not beat the baseline."""
    from fbeta_tuner.api.result_display import Line
    from fbeta_tuner.results.run_directory import RunDirectory
    from fbeta_tuner.results.summary import require_summary
    from fbeta_tuner.results.verdict import get_verdict

    explanations = get_verdict(require_summary(RunDirectory(run))).explanations
    _print_lines(Line("Warning", text, "yellow") for text in explanations)
