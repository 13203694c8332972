"""The gallery's page, and the report's link to it or its embedded images."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fbeta_tuner.config.schema import DataConfig
from fbeta_tuner.data.dataset import Dataset
from fbeta_tuner.data.pixels import PixelFormat
from fbeta_tuner.results import gallery as galleries
from fbeta_tuner.results.evaluation import load_predictions
from fbeta_tuner.results.gallery import DISPLAYED_COUNT, Disagreement, Gallery
from fbeta_tuner.results.report.environment import create_environment
from fbeta_tuner.results.run_directory import RunDirectory
from fbeta_tuner.results.source_data import DataArgument, load_run_dataset
from fbeta_tuner.results.summary import ClassName, Summary
from fbeta_tuner.storage.metadata import RunMetadata
from fbeta_tuner.storage.sqlite import ArrayKey
from fbeta_tuner.tasks.base import Predictions
from fbeta_tuner.tasks.objective import format_objective
from fbeta_tuner.utils.errors import InputError, escape_control_characters

type TemplateContext = dict[str, Any]


@dataclass(frozen=True)
class GalleryResult:
    """A saved model's summary, its test predictions, and the rules that `decide` may fit later.

    Attributes:
        other_rules: The beta and the offsets of each such rule.
    """

    summary: Summary
    test: Predictions
    other_rules: Collection[tuple[float, tuple[float, ...]]] = ()

    def rank_errors(self, beta: float, offsets: tuple[float, ...]) -> list[int]:
        """Return the test indices of a rule's errors, costliest first."""
        scores = self.summary.task.apply_rule(self.test.probabilities, offsets)
        evaluator = self.summary.evaluator.replace_beta(beta)
        return evaluator.rank_errors(self.test.labels, scores).tolist()


def describe_gallery(
    metadata: RunMetadata,
    subsets: np.ndarray,
    result: GalleryResult | None,
    data: Dataset | DataArgument,
    embed_images: bool,
) -> TemplateContext:
    """Write the gallery's page to the cache, and return the report's template variables."""
    context: TemplateContext = {}
    if gallery := _get_gallery(metadata, subsets, result, data, is_required=embed_images):
        fields = _describe_images(gallery, result)
        if result:
            page_path = _write_page(result.summary, fields)
            context["gallery_uri"] = page_path and page_path.as_uri()
        if embed_images:
            context |= fields
        elif galleries.is_public_data(DataConfig(**metadata.data.settings)):
            context |= fields | {"suspects": []}  # an audit may have been of other, private data
    return context


def show_suspects(
    directory: RunDirectory,
    summary: Summary,
    data: Dataset,
    suspects: Sequence[tuple[int, list[int], float]],
) -> Path | None:
    """Add the first suspects of an audit to the gallery.

    Args:
        directory: The run.
        summary: Its summary.
        data: The audited data, which may differ from the run's.
        suspects: The row in `data`, the suggested class indices and their probability.

    Returns:
        The gallery's page, or None if the run has no images or the cache is unusable.
    """
    if not isinstance(summary.model.input, PixelFormat):
        return None
    images = [
        Disagreement(
            image=galleries.create_thumbnail(data, row),
            label=_format_labels(data.classes, indices),
            score=probability,
        )
        for row, indices, probability in suspects[:DISPLAYED_COUNT]
    ]
    galleries.save_suspects(summary, images)
    with directory.open_for_reading() as storage:
        metadata, subsets = storage.load_metadata(), storage.load_arrays(ArrayKey.SPLIT)["parts"]
        result = GalleryResult(summary, load_predictions(storage, ArrayKey.TEST))
    gallery = galleries.load_gallery(summary)
    if gallery is None and data.fingerprint == summary.data.fingerprint:
        gallery = _get_gallery(metadata, subsets, result, data, is_required=False)
    return _write_page(
        summary, _describe_images(gallery, result) if gallery else {"suspects": images}
    )


def _write_page(summary: Summary, fields: TemplateContext) -> Path | None:
    title = {"name": summary.data.name, "objective": format_objective(summary.objective)}
    page = create_environment().get_template("gallery.html").render(title | fields)
    return galleries.save_gallery_page(summary, page)


def _get_gallery(
    metadata: RunMetadata,
    subsets: np.ndarray,
    result: GalleryResult | None,
    data: Dataset | DataArgument,
    is_required: bool,
) -> Gallery | None:
    """Return the cached gallery, or build it from `data` or the recorded source, if possible."""
    if data is None and not result and not is_required:
        return None  # do not compete with a running search for the processor
    cached, test_indices = None, set[int]()
    if result:
        summary = result.summary
        cached = galleries.load_gallery(summary) if data is None else None
        errors = result.rank_errors(summary.objective.beta, summary.rule.offsets)
        test_indices.update(errors[:DISPLAYED_COUNT])
        if cached and test_indices <= cached.test_images.keys():
            return cached
    if not isinstance(data, Dataset):
        fingerprint = result.summary.data.fingerprint if result else None
        try:
            data = load_run_dataset(metadata.data, fingerprint, data)
        except InputError:
            if data is not None or (is_required and not cached):
                raise
            return cached  # if there is none, the report says how to rebuild it
    if result is None:
        return galleries.create_gallery(data, subsets, ())
    for beta, offsets in result.other_rules:  # which `decide` may apply later, without the data
        test_indices.update(result.rank_errors(beta, offsets)[:DISPLAYED_COUNT])
    gallery = galleries.create_gallery(data, subsets, test_indices)
    galleries.save_gallery(result.summary, gallery)
    return gallery


def _describe_images(gallery: Gallery, result: GalleryResult | None) -> TemplateContext:
    if result is None:
        return {"samples": gallery.samples, "errors": []}
    summary, task = result.summary, result.summary.task
    ranked = result.rank_errors(summary.objective.beta, summary.rule.offsets)
    indices = [index for index in ranked if index in gallery.test_images][:DISPLAYED_COUNT]
    scores = task.apply_rule(result.test.probabilities[indices], summary.rule.offsets)
    y_pred = task.predict_labels(scores)
    decisions = zip(
        indices,
        task.list_class_indices(y_pred),
        task.get_decision_probabilities(scores, y_pred).tolist(),
        strict=True,
    )
    errors = [
        Disagreement(
            image=gallery.test_images[index],
            label=_format_labels(summary.classes, class_indices),
            score=score,
        )
        for index, class_indices, score in decisions
    ]
    suspects = galleries.load_suspects(summary)
    return {"samples": gallery.samples, "errors": errors, "suspects": suspects}


def _format_labels(classes: Sequence[ClassName], indices: Sequence[int]) -> str:
    return escape_control_characters(", ".join(str(classes[i]) for i in indices)) or "no label"
