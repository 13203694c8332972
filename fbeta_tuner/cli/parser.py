"""The commands and their arguments."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fbeta_tuner.cli import handlers

SOURCE_HELP = (
    "a directory or .zip of images, a .csv, .parquet or .npz file, or mnist, fashion_mnist, "
    "cifar10 or mnist-5k"
)
# The options of the arguments that several commands have.
SHARED_ARGUMENTS: dict[str, dict[str, Any]] = {
    "run": {"metavar": "RUN", "help": "a run directory"},
    "--data": {"metavar": "SOURCE", "help": "the run's data, if it has moved or came from Python"},
    "--code": {"metavar": "FILE", "help": "the Python file that defines any custom layers"},
    "--target": {
        "action": "append",
        "metavar": "COLUMN",
        "help": "a table's label column; repeat it for the 0/1 columns of multi-label data",
    },
    "--set": {
        "action": "append",
        "default": [],
        "metavar": "KEY=VALUE",
        "help": "override a config key, such as objective.beta=2; may be repeated",
    },
    "--overwrite": {
        "action": "store_true",
        "help": "replace the output even if it was edited, or not written by this command",
    },
}

type Handler = Callable[[argparse.Namespace], None]
type AddArgument = Callable[..., argparse.Action]
type AddCommand = Callable[..., AddArgument]


def build_parser() -> argparse.ArgumentParser:
    """Return the parser. It stores the selected command's function as `handler`."""
    parser = argparse.ArgumentParser(
        "fbeta-tuner",
        description="Pick a Keras classifier of images or table rows by F-beta.",
        epilog="Exit status: 0 done; 1 the run or its verification failed, the model learned "
        "nothing, or a floor was not met; 2 the input was refused.",
    )
    parser.add_argument(
        "--version",
        action="store_const",
        const=handlers.print_version,
        dest="handler",
        help="show the version",
    )
    parser.set_defaults(
        handler=lambda _: parser.error("choose a command, such as: tune --data photos/")
    )
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")

    def add_command(name: str, handler: Handler, description: str, *shared: str) -> AddArgument:
        command = subparsers.add_parser(name, help=description, description=description)
        command.set_defaults(handler=handler)
        for argument in shared:
            command.add_argument(argument, **SHARED_ARGUMENTS[argument])
        return command.add_argument

    _add_search_commands(add_command)
    _add_inspection_commands(add_command)
    _add_deployment_commands(add_command)
    return parser


def _add_search_commands(add_command: AddCommand) -> None:
    description = "search for the best model, or resume or extend a search"
    add = add_command("tune", handlers.run_tune, description, "--target", "--set")
    add("config", nargs="?", metavar="CONFIG.yaml", help="every key has a default but the data")
    add("--data", metavar="SOURCE", help=SOURCE_HELP)
    add("--output", metavar="RUN", help="the run directory (default: under results/)")
    add(
        "--dry-run", action="store_true", help="show the splits, space and budget, without training"
    )

    description = "write a commented config for your data"
    add = add_command("init", handlers.run_init, description, "--target", "--set")
    add("--data", metavar="SOURCE", required=True, help=SOURCE_HELP)
    _add_output_file(add, "tune.yaml")


def _add_inspection_commands(add_command: AddCommand) -> None:
    description = "score the saved model again, and compare with summary.json"
    add_command("verify", handlers.run_verify, description, "run", "--data", "--code")

    description = "write report.html, also for a run in progress"
    add = add_command("report", handlers.run_report, description, "run", "--data")
    add(
        "--embed-images",
        action="store_true",
        help="put example images and their file names in the report itself",
    )

    description = "score a run on new labelled data, or against another run"
    add = add_command("evaluate", handlers.run_evaluate, description, "run", "--code")
    add(
        "--data",
        metavar="SOURCE",
        required=True,
        help="labelled data; rows that a run trained or validated on are left out",
    )
    add("--baseline", metavar="OTHER_RUN", help="a run to compare with, on the same rows")
    _add_output_file(add, "evaluation.json", can_overwrite=True)

    description = "rank the labels that are probably wrong"
    add = add_command("audit", handlers.run_audit, description, "run")
    add("--data", metavar="SOURCE", help="the data to audit (default: the run's source)")
    add("--seconds", type=float, default=60, help="the wall-clock budget (default: %(default)s)")
    add(
        "--code",
        metavar="FILE",
        help="the file of the run's custom model, or FILE:FUNCTION (default: train the built-in "
        "model instead)",
    )
    _add_output_file(add, "label_issues.csv", can_overwrite=True)


def _add_deployment_commands(add_command: AddCommand) -> None:
    description = "keep the weights, and refit the rule for a beta or a floor"
    add = add_command("decide", handlers.run_decide, description, "run", "--code")
    add("--beta", type=float, help="the weight of recall against precision (default: the run's)")
    for metric in ("recall", "precision"):
        add(
            f"--min-{metric}",
            action="append",
            metavar="[CLASS=]VALUE",
            help=f"the {metric} to reach with 90%% confidence, such as 0.9 for pos_label; may be "
            "repeated for several classes",
        )
    add("--output", required=True, metavar="NEW_RUN", help="a new or empty directory")

    description = "write labels, scores and probabilities to a CSV file"
    add = add_command("predict", handlers.run_predict, description, "run", "--code")
    add(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="image files, directories or manifests; .csv or .parquet tables; .npy or .npz files",
    )
    _add_output_file(add, "predictions.csv", can_overwrite=True)

    description = "convert the model for another runtime, and check it there"
    add = add_command("export", handlers.run_export, description, "run", "--data", "--code")
    add(
        "--format",
        required=True,
        choices=["onnx", "litert", "saved_model"],
        help="the target format",
    )
    add("--output", metavar="PATH", help="a new path (default: in the run directory)")


def _add_output_file(add: AddArgument, default_name: str, can_overwrite: bool = False) -> None:
    text = "the file to write (default: %(default)s)"
    add("--output", type=Path, default=default_name, metavar="FILE", help=text)
    if can_overwrite:
        add("--overwrite", **SHARED_ARGUMENTS["--overwrite"])
