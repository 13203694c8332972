"""Convert a batch of labels and scores, in any accepted layout, to counts. Runs in a graph."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from fbeta_tuner.metrics import keras_compat
from fbeta_tuner.metrics.formula import FBetaSpec

type Tensor = Any
type Shape = tuple[int | None, ...]

MULTI_HOT_MESSAGE = (
    "FBeta: a row of y_true has several positive labels, but multilabel is False. "
    "Pass multilabel=True to score each output as its own binary decision."
)


@dataclass(frozen=True)
class ConfusionCounter:
    """Counts a batch. The attributes after `fbeta_spec` are the arguments of `FBeta`.

    Counts have shape (5, class_count) and add up over batches. The rows are true positives,
    support, predicted positives, unweighted occurrences, and error flags: column 0 is positive
    after any invalid entry, and the other columns after one that is not due to a NaN score.
    """

    fbeta_spec: FBetaSpec
    multilabel: bool = False
    threshold: float | None = None
    from_logits: bool = False
    ignore_class: int | None = None

    def __post_init__(self) -> None:
        if self.fbeta_spec.average == "samples" and not self.multilabel:
            raise ValueError(
                "average='samples' needs multilabel=True. With one label per sample, each sample "
                "scores 0 or 1, so the mean is accuracy, which average='micro' gives."
            )
        if self.fbeta_spec.average == "binary" and self.multilabel:
            raise ValueError("average='binary' needs multilabel=False. Use 'macro' with labels.")
        if self.threshold is not None and not 0 <= self.threshold <= 1:
            raise ValueError(f"threshold must be a probability from 0 to 1, not {self.threshold}.")

    def use_binary_average(self) -> Self:
        """Return a counter that scores `pos_label` only."""
        return replace(self, fbeta_spec=replace(self.fbeta_spec, average="binary"))

    def count_batch(
        self,
        y_true: Tensor,
        y_pred: Tensor,
        sample_weight: Tensor | None = None,
        reject_multi_hot: bool = True,
    ) -> Tensor:
        """Return the counts of one batch, of shape (5, class_count).

        Args:
            y_true: Class ids, a column of ids, or one-hot rows; multi-hot rows if `multilabel`.
            y_pred: Scores of shape (..., output_count), or (row_count,) for one output.
            sample_weight: Weights that broadcast over the leading axes of `y_pred`.
            reject_multi_hot: Whether unexpected multi-hot rows raise, besides being flagged.

        Raises:
            ValueError: The shapes or the labels do not match the options. In a compiled graph,
                multi-hot rows raise the back end's runtime error instead.
        """
        keras_mask = keras_compat.get_mask(y_pred)
        labels, scores = _convert_to_float(y_true), _convert_to_float(y_pred)
        if len(scores.shape) == 1:
            scores = scores[:, None]
        if scores.shape[-1] is None:
            raise ValueError("The last axis of y_pred, which holds the classes, has no fixed size.")
        mask = ops.ones_like(scores[..., 0], dtype="bool")
        if keras_mask is not None:
            mask = _broadcast_trailing_axes(ops.cast(keras_mask, "bool"), mask)
        weights = None
        if sample_weight is not None:
            weights = ops.cast(_convert_to_float(sample_weight), "float32")
        if self.multilabel:
            return self._count_multilabel(labels, scores, mask, weights)
        return self._count_single_label(labels, scores, mask, weights, reject_multi_hot)

    def score_counts(self, counts: Tensor) -> Tensor:
        """Return the score of summed counts, or NaN if any entry was invalid."""
        score = self.fbeta_spec.score_counts(counts[:3], counts[3] > 0, ops)
        return ops.where(ops.any(counts[4] > 0), math.nan, score)

    def _count_single_label(
        self,
        labels: Tensor,
        scores: Tensor,
        mask: Tensor,
        weights: Tensor | None,
        reject_multi_hot: bool,
    ) -> Tensor:
        class_count = max(scores.shape[-1], 2)
        self.fbeta_spec.validate_class_count(class_count)
        y_true, is_valid_label, is_multi_hot = self._decode_labels(labels, scores)
        if self.ignore_class is not None:
            mask = mask & ops.not_equal(y_true, self.ignore_class)
        y_pred, is_valid_score = self._predict_classes(scores)
        is_valid = is_valid_label & is_valid_score & (y_true >= 0) & (y_true < class_count)
        weights, mask, is_invalid = _mask_invalid_entries(weights, mask, is_valid)
        rows = [(y_true, mask & ops.equal(y_true, y_pred)), (y_true, mask), (y_pred, mask)]
        counts = _sum_by_class(rows, None, class_count)
        occurrences = counts[1] + counts[2]
        if weights is not None:
            counts = _sum_by_class(rows, weights, class_count)
        counts = _stack_counts(counts, occurrences, is_invalid, ops.any(ops.isnan(scores), axis=-1))
        if is_multi_hot is None or not reject_multi_hot:
            return counts
        return keras_compat.raise_if(ops.any(is_multi_hot & is_invalid), MULTI_HOT_MESSAGE, counts)

    def _count_multilabel(
        self, labels: Tensor, scores: Tensor, mask: Tensor, weights: Tensor | None
    ) -> Tensor:
        class_count = scores.shape[-1]
        self.fbeta_spec.validate_class_count(class_count)
        if class_count == 1 and len(labels.shape) < len(scores.shape):
            labels = labels[..., None]
        _check_label_shape(labels.shape, scores.shape, "a 0 or 1 for each score")
        mask = _broadcast_trailing_axes(mask, scores)
        if self.ignore_class is not None:
            mask = mask & ops.not_equal(labels, self.ignore_class)
        y_pred, is_valid_score = self._apply_threshold(scores)
        is_valid = is_valid_score & (labels >= 0) & (labels <= 1)
        weights, mask, is_invalid = _mask_invalid_entries(weights, mask, is_valid)
        y_true, y_pred = mask & (labels > 0.5), mask & y_pred
        flags = [y_true & y_pred, y_true, y_pred]
        if self.fbeta_spec.average == "samples":
            flags, weights = [mask] * 3, self._compute_sample_weights(flags, mask, weights)
        class_ids = ops.broadcast_to(ops.arange(class_count, dtype="int32"), ops.shape(scores))
        counts = _sum_by_class([(class_ids, flag) for flag in flags], weights, class_count)
        return _stack_counts(counts, ops.ones((class_count,)), is_invalid, ops.isnan(scores))

    def _compute_sample_weights(
        self, flags: list[Tensor], mask: Tensor, weights: Tensor | None
    ) -> list[Tensor]:
        """Return a weight tensor for each row of counts, whose micro score is the sample mean."""
        columns = np.array(self.fbeta_spec.labels or range(mask.shape[-1]), np.int32)
        true_positives, support, predicted_positives, entry_count = (
            ops.sum(ops.take(ops.cast(flag, "float32"), columns, axis=-1), axis=-1, keepdims=True)
            for flag in (*flags, mask)
        )
        score = self.fbeta_spec.score_per_class(true_positives, support, predicted_positives, ops)
        fraction = ops.where(ops.isnan(score), 0.0, 1 / ops.maximum(entry_count, 1.0))
        fraction = _broadcast_trailing_axes(fraction, mask) * (1.0 if weights is None else weights)
        return [fraction * ops.nan_to_num(score), fraction, fraction]

    def _decode_labels(
        self, labels: Tensor, scores: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return each entry's class id, its validity and, for rows, whether it is multi-hot."""
        output_count = scores.shape[-1]
        layouts = "class ids, a column of ids, or one-hot rows"
        if len(labels.shape) == len(scores.shape):
            if labels.shape[-1] == 1 or (labels.shape[-1] is None and output_count == 1):
                labels = labels[..., 0]
            else:
                _check_label_shape(
                    labels.shape, (*scores.shape[:-1], max(output_count, 2)), layouts
                )
                total = ops.sum(labels, axis=-1)
                is_valid = (ops.abs(total - 1) < 0.05) & (ops.min(labels, axis=-1) >= 0)
                is_multi_hot = ops.sum(ops.cast(labels > 0.5, "int32"), axis=-1) > 1
                return _compute_stable_argmax(labels), is_valid, is_multi_hot & ~is_valid
        _check_label_shape(labels.shape, scores.shape[:-1], layouts)
        rounded = ops.round(labels)
        is_valid = ops.equal(rounded, labels)
        if output_count == 1:
            is_valid = is_valid | ((labels >= 0) & (labels <= 1))  # smoothed labels
        return ops.cast(ops.clip(rounded, -(2.0**30), 2.0**30), "int32"), is_valid, None

    def _predict_classes(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Return each entry's predicted class id, and whether its scores are valid."""
        if scores.shape[-1] == 1:
            positive_scores = scores[..., 0]
        elif self.threshold is None:
            return _compute_stable_argmax(scores), ~ops.any(ops.isnan(scores), axis=-1)
        elif scores.shape[-1] == 2:
            positive_scores = scores[..., 1] - (scores[..., 0] if self.from_logits else 0)
        else:
            raise ValueError(
                f"threshold needs two classes or multilabel=True, but y_pred has "
                f"{scores.shape[-1]} columns."
            )
        is_positive, is_valid = self._apply_threshold(positive_scores)
        return ops.cast(is_positive, "int32"), is_valid

    def _apply_threshold(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Return whether each score is above the threshold, and whether it is valid."""
        threshold = 0.5 if self.threshold is None else self.threshold
        if not self.from_logits:
            # Any other value is a logit, and a threshold of 0.5 would give a plausible wrong score.
            return scores > threshold, (scores >= 0) & (scores <= 1)
        with np.errstate(divide="ignore"):
            logit = float(np.log(threshold) - np.log(1 - threshold))
        return scores > logit, ~ops.isnan(scores)


def has_malformed_input(counts: Tensor) -> bool:
    """Return whether concrete counts flag an invalid entry that is not due to a NaN score."""
    return bool(ops.convert_to_numpy(counts)[4, 1:].any())


def _convert_to_float(values: Tensor) -> Tensor:
    """Convert to float32, but keep float64, since rounding it could create ties."""
    tensor = ops.convert_to_tensor(values, sparse=False)
    is_double = keras.backend.standardize_dtype(tensor.dtype) == "float64"
    return tensor if is_double else ops.cast(tensor, "float32")


def _check_label_shape(actual: Shape, expected: Shape, layouts: str) -> None:
    sizes = zip(actual, expected, strict=False)
    if len(actual) != len(expected) or any(None not in (a, b) and a != b for a, b in sizes):
        raise ValueError(
            f"y_true must be {layouts}. Expected shape {tuple(expected)}, got {tuple(actual)}."
        )


def _compute_stable_argmax(values: Tensor) -> Tensor:
    # ops.argmax on floats ranks -0.0 below 0.0, unlike NumPy.
    is_maximum = values >= ops.max(values, axis=-1, keepdims=True)
    return ops.cast(ops.argmax(ops.cast(is_maximum, "int32"), axis=-1), "int32")


def _broadcast_trailing_axes(values: Tensor, reference: Tensor) -> Tensor:
    """Broadcast to the shape of `reference`, so that an image's weight applies to each pixel."""
    if len(values.shape) > len(reference.shape):
        values = ops.squeeze(values, axis=-1)
    while len(values.shape) < len(reference.shape):
        values = ops.expand_dims(values, -1)
    return ops.broadcast_to(values, ops.shape(reference))


def _mask_invalid_entries(
    weights: Tensor | None, mask: Tensor, is_valid: Tensor
) -> tuple[Tensor | None, Tensor, Tensor]:
    """Return the broadcast weights, the mask of valid entries, and the invalid weighted ones."""
    is_invalid = mask & ~is_valid
    if weights is not None:
        weights = _broadcast_trailing_axes(weights, mask)
        is_invalid = (is_invalid & ops.not_equal(weights, 0)) | (mask & ~ops.isfinite(weights))
    return weights, mask & is_valid & ~is_invalid, is_invalid


def _stack_counts(
    counts: Tensor, occurrences: Tensor, is_invalid: Tensor, has_nan_score: Tensor
) -> Tensor:
    is_first_column = ops.equal(ops.arange(counts.shape[-1]), 0)
    flags = ops.where(is_first_column, ops.any(is_invalid), ops.any(is_invalid & ~has_nan_score))
    return ops.concatenate([counts, ops.stack([occurrences, ops.cast(flags, "float32")])])


def _sum_by_class(
    rows: list[tuple[Tensor, Tensor]], weights: Tensor | list[Tensor] | None, class_count: int
) -> Tensor:
    """For each pair of class ids and a mask, sum the weights of the unmasked entries by class."""
    discard_bin = len(rows) * class_count
    bins = _concatenate_flat(
        [ops.where(mask, i * class_count + ids, discard_bin) for i, (ids, mask) in enumerate(rows)]
    )
    if weights is None:
        totals = ops.cast(ops.segment_sum(ops.ones_like(bins), bins, discard_bin + 1), "float32")
    else:
        row_weights = weights if isinstance(weights, list) else [weights] * len(rows)
        values = ops.where(bins < discard_bin, _concatenate_flat(row_weights), 0.0)
        totals = _sum_segments_exactly(values, bins, discard_bin + 1)
    return ops.reshape(totals[:discard_bin], (len(rows), class_count))


def _concatenate_flat(tensors: list[Tensor]) -> Tensor:
    return ops.concatenate([ops.reshape(tensor, (-1,)) for tensor in tensors])


def _sum_segments_exactly(values: Tensor, bins: Tensor, bin_count: int) -> Tensor:
    """Sum by bin to float32 precision.

    Adding a million float32 weights one by one drifts by 1%, and JAX has no float64 by default.
    So each value is split into an integer multiple of 2^-28 of its bin's approximate total, which
    sums exactly, and a remainder, which is split in the same way once more.
    """
    total = 0.0
    for _ in range(2):
        approximate_total = ops.segment_sum(ops.abs(values), bins, bin_count)
        bin_units = ops.maximum(approximate_total * 2.0**-28, 1e-37)
        units = ops.take(bin_units, bins)
        multiples = ops.round(values / units)
        integer_total = ops.segment_sum(ops.cast(multiples, "int32"), bins, bin_count)
        total += ops.cast(integer_total, "float32") * bin_units
        values = values - multiples * units
    return total + ops.segment_sum(values, bins, bin_count)
