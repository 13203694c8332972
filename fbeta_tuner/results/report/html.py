"""report.html: one self-contained page, which by default holds no images or file names."""

import os
from pathlib import Path

from fbeta_tuner.config.schema import ObjectiveConfig
from fbeta_tuner.data.dataset import Dataset
from fbeta_tuner.data.input_format import parse_input_format
from fbeta_tuner.records import SearchState
from fbeta_tuner.results import artifacts
from fbeta_tuner.results.evaluation import load_predictions, upgrade_summary
from fbeta_tuner.results.report import charts, optuna_study
from fbeta_tuner.results.report.environment import create_environment
from fbeta_tuner.results.report.gallery_section import GalleryResult, describe_gallery
from fbeta_tuner.results.report.model_sections import (
    TemplateContext,
    describe_model,
    fit_beta_rules,
)
from fbeta_tuner.results.run_directory import RunDirectory
from fbeta_tuner.results.source_data import DataArgument
from fbeta_tuner.results.summary import Summary, load_summary
from fbeta_tuner.results.tables import build_trial_table
from fbeta_tuner.search.ranking import rank_trials
from fbeta_tuner.spaces.parameters import Space
from fbeta_tuner.spaces.serialization import parse_parameter
from fbeta_tuner.storage.metadata import RunMetadata
from fbeta_tuner.storage.sqlite import ArrayKey
from fbeta_tuner.tasks.objective import format_objective

MAX_TRIAL_ROWS, MAX_FAILURE_ROWS = 2000, 200


def write_report(
    run: str | os.PathLike[str], embed_images: bool = False, data: DataArgument = None
) -> Path:
    """Write report.html, also for a run in progress.

    For images, the page links to a gallery of samples and test errors in the user's private cache.

    Args:
        run: A run directory, or a `Run`.
        embed_images: Whether to put the gallery, with its file names, in the page itself. A
            built-in public data set is always embedded.
        data: The data's current location, or the arrays, from which to rebuild the gallery.

    Returns:
        The path of the page.

    Raises:
        InputError: `run` is not a run directory, its report.html is the user's own or edited
            file, or `embed_images` needs data that is unavailable.
        RunError: best.keras is damaged. The page is written first, and says so.
    """
    directory = RunDirectory(run)
    render_report(directory, embed_images, data)
    if (summary := load_summary(directory)) and directory.model.exists():
        artifacts.check_model_file(directory, summary)
    return directory.report


def render_report(
    directory: RunDirectory, embed_images: bool = False, data: Dataset | DataArgument = None
) -> None:
    """Write the report and the gallery. See `write_report`; `data` may also be loaded already."""
    model_context, gallery_result = {}, None
    with directory.open_for_reading() as storage:
        metadata, state = storage.load_metadata(), storage.load_state()
        subsets = storage.load_arrays(ArrayKey.SPLIT)["parts"]
        if summary := load_summary(directory):
            summary = upgrade_summary(summary, storage)
            validation = load_predictions(storage, ArrayKey.VALIDATION)
            test = load_predictions(storage, ArrayKey.TEST) if summary.test else None
            rules = fit_beta_rules(summary, validation)
            model_context = describe_model(directory, summary, validation, test, rules)
            if test:
                gallery_result = GalleryResult(
                    summary, test, [(beta, rule.offsets) for beta, rule in rules.items()]
                )
    artifacts.check_report_replaceable(directory)
    objective = summary.objective if summary else ObjectiveConfig(**metadata.config["objective"])
    input_format = summary.model.input if summary else parse_input_format(metadata.data.pixels)
    context = {
        "name": directory.path.name,
        "objective": format_objective(objective),
        "summary": summary,
        "searched_for": summary and summary.searched_for and format_objective(summary.searched_for),
        "is_finished": metadata.stop_reason is not None,
        "data": metadata.data,
        "input_format": input_format,
        "has_images": input_format.noun == "image",
        **_describe_search(metadata, state, summary),
        **model_context,
    }
    if context["has_images"]:
        context |= describe_gallery(metadata, subsets, gallery_result, data, embed_images)
    artifacts.save_report(
        directory, create_environment().get_template("report.html").render(context)
    )


def _describe_search(
    metadata: RunMetadata, state: SearchState, summary: Summary | None
) -> TemplateContext:
    trials = state.finished_trials
    space = Space({name: parse_parameter(spec) for name, spec in metadata.config["space"].items()})
    ranked = rank_trials(trials)
    unscored = [trial for trial in trials if trial.score is None]
    header, rows = build_trial_table([*ranked, *unscored][:MAX_TRIAL_ROWS])
    failures = [(trial.number, trial.failure_reason) for trial in trials if trial.failure_reason]
    context: TemplateContext = {
        "trial_count": len(trials),
        "best_score": ranked[0].score if ranked else None,
        "trial_header": header[:-1],  # the failure reasons have their own table
        "trial_rows": [row[:-1] for row in rows],
        "failures": failures[:MAX_FAILURE_ROWS],
        "importances": optuna_study.compute_importances(trials, state.extend_space(space)),
    }
    if ranked:
        context["progress_chart"] = charts.build_progress_chart(trials)
        x_label = "epochs" if summary and summary.is_external else "training examples"
        context["loss_chart"] = charts.build_learning_chart(
            ranked, "loss", x_label, "training loss"
        )
        context["score_chart"] = charts.build_learning_chart(
            ranked, "val_fbeta", x_label, "validation score"
        )
        context["latency_chart"] = summary and charts.build_latency_chart(ranked, summary)
    return context
