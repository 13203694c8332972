"""The console output of a search: a live status on a terminal, and plain lines elsewhere."""

import json
import os
import textwrap
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from rich import progress
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from fbeta_tuner.api.context import RunContext
from fbeta_tuner.api.result_display import Line, describe_result
from fbeta_tuner.config.schema import SearchConfig
from fbeta_tuner.data.input_format import InputFormat
from fbeta_tuner.data.pixels import PixelFormat
from fbeta_tuner.data.source import SUBSET_NAMES, Note
from fbeta_tuner.data.tables.format import TableFormat
from fbeta_tuner.execution.local_executor import LocalExecutor
from fbeta_tuner.records import SearchState, StopReason
from fbeta_tuner.results.run import Run
from fbeta_tuner.results.source_data import count_classes
from fbeta_tuner.search.config import SchedulerConfig
from fbeta_tuner.search.events import JobFailed
from fbeta_tuner.search.ranking import (
    count_trained_examples,
    find_last_job,
    has_full_length_result,
    rank_trials,
)
from fbeta_tuner.search.runner import JobOutcome
from fbeta_tuner.spaces.builtin import TRAINING
from fbeta_tuner.spaces.parameters import Space
from fbeta_tuner.spaces.serialization import serialize_parameter
from fbeta_tuner.tasks.objective import format_objective
from fbeta_tuner.utils.errors import escape_control_characters, format_count, format_suggestion
from fbeta_tuner.utils.files import format_relative_path

LABEL_WIDTH = 9
MIN_TEXT_WIDTH = 40
MAX_LISTED_CLASSES = 20  # of more classes, only the rarest are listed
MAX_LISTED_COLUMNS = 40  # of each type
MAX_ROWS_FOR_BACKBONE_HINT = 20_000


class ConsoleReporter:
    """Prints to standard output, unless `quiet`. User text is never interpreted as markup."""

    def __init__(self, quiet: bool = False) -> None:
        self._console = Console(
            quiet=quiet, markup=False, highlight=False, emoji=False, force_jupyter=False
        )
        self._is_live = self._console.is_terminal and not quiet

    def print_message(self, text: str, style: str | None = None) -> None:
        """Print `text` with control characters escaped. On a terminal it wraps between words."""
        for row in text.split("\n"):
            if self._is_live and len(row) > self._console.width:
                self._print_wrapped("", row, 2, style)
            else:
                self._print_unwrapped(row, style)

    def track_progress[T](self, items: Iterable[T], total: int, description: str) -> Iterable[T]:
        """Return `items`, showing a progress bar on a terminal."""
        if self._is_live:
            return progress.track(items, description, total, console=self._console, transient=True)
        self.print_message(f"{description}...")
        return items

    def print_plan(
        self, run_context: RunContext, executor: LocalExecutor, uses_cluster: bool
    ) -> None:
        """Print the data, the search settings, the device, the budget and the output path."""
        self._print_data(run_context)
        config, search = run_context.config, run_context.config.search
        self.print_line(
            Line(
                "Search",
                f"{os.path.basename(config.model)} for {format_objective(config.objective)}, "
                f"by {search.engine} ({search.resolved_algorithm})",
            )
        )
        if uses_cluster:
            self.print_line(Line("Device", "a Dask cluster"))
        else:
            device = executor.get_device()
            workers = format_count(executor.worker_count, "worker")
            self.print_line(Line("Device", f"{device.name}, {device.backend}, {workers}"))
        if executor.device_note:
            self._print_warning(executor.device_note)
        limits = [f"{search.seconds:g} s"] if search.seconds else []
        limits += [format_count(search.trials, "trial")] if search.trials else []
        self.print_line(Line("Budget", " or ".join(limits)))
        path = format_relative_path(run_context.directory.path)
        self.print_line(Line("Output", path, can_wrap=False))

    def print_warm_start(self, path: Path, state: SearchState) -> None:
        """Say what a new search takes from the earlier run at `path`."""
        taken = "parameters and weights" if state.progress.initial_weights else "parameters"
        self.print_line(Line("Start", f"the splits, {taken} of {format_relative_path(path)}"))

    def print_space(self, space: Space) -> None:
        """Print each parameter in config syntax."""
        self.print_line(Line("Space", "" if space else "whatever the model's function declares"))
        for name, parameter in space.items():
            text = json.dumps(serialize_parameter(parameter)).replace('"', "")
            self._print_wrapped(f"  {name}: ", text, indent=4)

    @contextmanager
    def show_live_status(
        self, search: SearchConfig, clock: Callable[[], float], get_state: Callable[[], SearchState]
    ) -> Iterator[None]:
        """Keep a status line at the bottom of a terminal while the context is open."""

        def render_status() -> Text:
            state, now = get_state(), clock()
            trial_count = len(state.finished_trials)
            parts = [
                "training the finalists" if state.progress.slots else "searching",
                f"{max(search.seconds - now, 0):.0f} s left" if search.seconds else f"{now:.0f} s",
                f"{trial_count} of {format_count(search.trials, 'trial')}"
                if search.trials
                else format_count(trial_count, "trial"),
                *(f"best {t.score:.4f} (trial {t.number})" for t in rank_trials(state.trials)[:1]),
            ]
            return Text(" · ".join(parts), "bold cyan")

        with (
            Live(console=self._console, get_renderable=render_status, transient=True)
            if self._is_live
            else nullcontext()
        ):
            yield

    def print_outcome(self, outcome: JobOutcome, state: SearchState, now: float) -> None:
        """Print a job's result, or why it failed."""
        trial = state.trials[outcome.job.trial_number]
        prefix = f"{now:6.1f} s  trial {trial.number:<3}"
        if isinstance(outcome, JobFailed):
            verb = "rejected" if outcome.is_rejection else "failed"
            subject = "its training on all rows " if outcome.job.is_refit else ""
            self.print_message(f"{prefix} {subject}{verb}: {outcome.reason}", "red")
            return
        if outcome.job.is_refit:
            if outcome.job.span[1] >= 1:
                self.print_message(f"{prefix} trained on the validation rows too", "dim")
            return
        job = trial.history[-1]
        example_count = count_trained_examples(trial, job)
        is_best = rank_trials(state.trials)[0].number == trial.number and job.score == trial.score
        parts = [f"after {format_count(example_count, 'example')}"]
        parts += [f"fold {job.fold + 1}"] if trial.fold_count > 1 else []
        parts += ["final"] if job.rung is None else []
        # A negative score is the shortfall from a recall or precision floor.
        score = f"val_fbeta {job.score:.4f}" if job.score >= 0 else f"{-job.score:.3f} below floor"
        self.print_message(
            f"{prefix} {score} {', '.join(parts)}{'  best' if is_best else ''}",
            None if is_best else "dim",
        )

    def print_stop_reason(
        self, stop_reason: StopReason, state: SearchState, space: Space, config: SchedulerConfig
    ) -> None:
        """Explain an unusual end of the search, and name overrides that had no effect."""
        declared = state.declared.keys()
        for name in sorted(space.keys() - declared - TRAINING.keys()) if declared else ():
            self._print_warning(
                f"space.{name} had no effect: the model never declared it. "
                f"{format_suggestion(name, declared)}"
            )
        has_final_training = any(
            has_full_length_result(trial, config) or find_last_job(trial, None)
            for trial in state.trials
        )
        if stop_reason == StopReason.SIGNAL:
            self._print_warning(
                "Stopping, and saving the best model so far. Press Ctrl-C again to quit at once. "
                "The same command resumes."
            )
        elif stop_reason == StopReason.SPACE:
            combinations = format_count(len(state.trials), "combination")
            self._print_warning(f"The search ended early: it has tried the space's {combinations}.")
        elif stop_reason == StopReason.SECONDS and not has_final_training:
            self._print_warning(
                f"{config.seconds:g} s is too little for a search and a final training. "
                "Raise search.seconds."
            )

    def print_hints(self, run_context: RunContext) -> None:
        """Suggest settings that usually score higher on this kind of data."""
        profile = run_context.profile
        is_photos = bool(run_context.data.paths) and profile.fills_frame
        is_small = profile.row_count < MAX_ROWS_FOR_BACKBONE_HINT
        if is_photos and is_small and run_context.config.model == "cnn":
            text = "On a small set of photos, a pretrained backbone usually scores far higher:"
            self.print_line(Line("Hint", text))
            self.print_line(Line("", "--set model=facebook/dinov2-small"))

    def print_result(self, run: Run) -> None:
        """Print the winner, its scores beside the baseline, and how to load it."""
        if not self._console.quiet:
            self.print_message("")
            for line in describe_result(run.directory):
                self.print_line(line)

    def print_note(self, note: str) -> None:
        """Print a note about the data, with the file names that the run directory omits."""
        self._print_warning(note)
        for detail in note.details if isinstance(note, Note) else ():
            self.print_line(Line("", f"  {detail}", "yellow", can_wrap=False))

    def _print_data(self, run_context: RunContext) -> None:
        data, split = run_context.data, run_context.split
        counts = count_classes(data, split)
        sizes = [
            f"{len(rows):,} {name}"
            for subset, name in enumerate(SUBSET_NAMES)
            if len(rows := split.get_rows(subset))
        ]
        sizes += [f"{split.fold_count} folds"] if split.fold_count > 1 else []
        self.print_line(Line("Data", f"{data.name}: {', '.join(sizes)}"))
        for text in _describe_inputs(data.input_format, run_context.profile.shape):
            self.print_line(Line("", text))
        by_rarity = sorted(range(len(data.classes)), key=counts["train"].__getitem__)
        noun, plural = ("label", "labels") if data.is_multilabel else ("class", "classes")
        table = Table(noun, *counts, box=None, padding=(0, 0, 0, 2), header_style="dim")
        for column in table.columns[1:]:
            column.justify = "right"
        for index in sorted(by_rarity[:MAX_LISTED_CLASSES]):
            name = escape_control_characters(str(data.classes[index]))
            table.add_row(name, *(f"{column[index]:,}" for column in counts.values()))
        self._console.print(table)
        if len(data.classes) > MAX_LISTED_CLASSES:
            self.print_message(
                f"  These are the {MAX_LISTED_CLASSES} rarest of {len(data.classes):,} {plural}."
            )
        for note in (*data.notes, *split.notes):
            self.print_note(note)

    def _print_warning(self, text: str) -> None:
        """In a log file a note stays on one line, so that it can be searched for."""
        self.print_line(Line("Note", text, "yellow", can_wrap=self._is_live))

    def print_line(self, line: Line) -> None:
        """Print a labelled line, wrapped between words."""
        label = f"{line.label:<{LABEL_WIDTH}}"
        if line.can_wrap:
            self._print_wrapped(label, line.text, LABEL_WIDTH, line.style)
        else:
            self._print_unwrapped(f"{label}{line.text}".rstrip(), line.style)

    def _print_wrapped(self, prefix: str, text: str, indent: int, style: str | None = None) -> None:
        rows = textwrap.wrap(
            escape_control_characters(text),
            max(self._console.width, indent + MIN_TEXT_WIDTH),
            initial_indent=prefix,
            subsequent_indent=" " * indent,
            break_long_words=False,
            break_on_hyphens=False,
        )
        self._print_unwrapped("\n".join(rows) or prefix.rstrip(), style)

    def _print_unwrapped(self, text: str, style: str | None) -> None:
        self._console.print(escape_control_characters(text), style=style, soft_wrap=True)


def _describe_inputs(input_format: InputFormat, shape: tuple[int, ...]) -> Iterator[str]:
    """Yield a table's columns by inferred type, or the size and range of the images."""
    if isinstance(input_format, TableFormat):
        for kind, names in input_format.describe_columns().items():
            omitted_count = len(names) - MAX_LISTED_COLUMNS
            suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
            yield f"{kind}: {', '.join(names[:MAX_LISTED_COLUMNS])}{suffix}"
    elif isinstance(input_format, PixelFormat):
        height, width, channel_count = input_format.shape
        resizing = "" if shape == input_format.shape else f", trained at {shape[0]}x{shape[1]}"
        yield (
            f"{height}x{width}, {format_count(channel_count, 'channel')}, "
            f"values from {input_format.format_range()}{resizing}"
        )
