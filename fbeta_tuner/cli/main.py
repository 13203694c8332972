"""The entry point of the command line, and its exit status."""

import argparse
import gc
import io
import sys
import time
from collections.abc import Sequence
from typing import NoReturn

from fbeta_tuner.cli.parser import build_parser
from fbeta_tuner.utils.errors import InputError, RunError, escape_control_characters


def run_program() -> NoReturn:
    """The entry point of the command."""
    status = main()
    gc.freeze()  # skips the collection of every imported library's objects at exit
    sys.exit(status)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, or in `sys.argv`, and return its exit status."""
    args = build_parser().parse_args(argv, argparse.Namespace(start_time=time.monotonic()))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # class names may be in any script
    try:
        args.handler(args)
    except (InputError, RunError, OSError) as error:
        print(escape_control_characters(str(error)), file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    return 0
