"""The Bayesian bootstrap of confusion counts.

Each row, or each group, gets a random exponential weight. Unlike sampling with replacement, that
never drops a rare class from a resample.
"""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from fbeta_tuner.metrics.formula import FBetaSpec

BLOCK_SIZE = 100  # resamples at a time; bounds the memory of the weight matrix
# More groups or multi-label rows than this are merged at random into this many clusters. That
# changes a standard error by about 2%, and makes the number of weights independent of the data.
MAX_CLUSTER_COUNT = 1000


def resample_counts(
    class_count: int,
    y_true: np.ndarray,
    predictions: Sequence[np.ndarray],
    groups: np.ndarray | None,
    resample_count: int,
) -> np.ndarray:
    """Return confusion counts of shape (len(predictions), resample_count, 3, class_count).

    All predictions get the same weights, so their scores are paired.

    Args:
        class_count: The number of classes.
        y_true: Class indices (row_count,), or multi-hot rows (row_count, class_count).
        predictions: Each model's predicted labels, encoded like `y_true`.
        groups: Group ids, shape (row_count,), or None if the rows are independent.
        resample_count: A multiple of `BLOCK_SIZE`.
    """
    if groups is None and y_true.ndim == 1:
        # Rows with equal outcomes form one cluster, whose weight is the sum of their weights.
        outcomes = y_true.astype(np.int64)
        for y_pred in predictions:
            outcomes = outcomes * class_count + y_pred
        _, clusters, sizes = np.unique(outcomes, return_inverse=True, return_counts=True)
    else:
        clusters, sizes = _assign_clusters(len(y_true), groups)

    def count_by_cluster(rows: np.ndarray, classes: np.ndarray) -> sparse.csr_array:
        cells = (classes, clusters[rows])
        return sparse.csr_array((1 / sizes[cells[1]], cells), (class_count, len(sizes)))

    def find_entries(labels: np.ndarray) -> tuple[np.ndarray, ...]:
        return np.nonzero(labels) if labels.ndim == 2 else (np.arange(len(labels)), labels)

    rows, classes = find_entries(y_true)
    support, matrices = count_by_cluster(rows, classes), []
    for y_pred in predictions:
        is_hit = y_pred[rows, classes] > 0 if y_pred.ndim == 2 else y_pred == y_true
        true_positives = count_by_cluster(rows[is_hit], classes[is_hit])
        matrices += [true_positives, support, count_by_cluster(*find_entries(y_pred))]
    sums = _resample_sums(sparse.vstack(matrices), sizes, resample_count)
    return sums.reshape(len(predictions), 3, class_count, -1).transpose(0, 3, 1, 2)


def resample_scores(
    fbeta_spec: FBetaSpec,
    class_count: int,
    y_true: np.ndarray,
    predictions: Sequence[np.ndarray],
    groups: np.ndarray | None,
    resample_count: int,
) -> np.ndarray:
    """Return paired scores of shape (len(predictions), resample_count). See `resample_counts`."""
    if fbeta_spec.average == "samples":
        row_scores = [fbeta_spec.score_rows(y_true, y_pred) for y_pred in predictions]
        sums = resample_row_sums([*row_scores, np.ones(len(y_true))], groups, resample_count)
        return sums[:-1] / sums[-1]
    if y_true.ndim == 2:
        fbeta_spec = fbeta_spec.fill_labels(class_count)
    return fbeta_spec.score_counts(
        resample_counts(class_count, y_true, predictions, groups, resample_count)
    )


def resample_row_sums(
    values: Sequence[np.ndarray], groups: np.ndarray | None, resample_count: int
) -> np.ndarray:
    """Return weighted sums of arrays of shape (row_count,): (len(values), resample_count)."""
    clusters, sizes = _assign_clusters(len(values[0]), groups)
    cluster_sums = np.array([np.bincount(clusters, row_values) for row_values in values])
    return _resample_sums(cluster_sums, sizes, resample_count)


def _assign_clusters(row_count: int, groups: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's cluster index, and the expected weight of each cluster, which is 1."""
    indices = np.arange(row_count) if groups is None else np.unique(groups, return_inverse=True)[1]
    group_count = int(indices.max()) + 1
    clusters = np.random.default_rng(0).permutation(group_count) % MAX_CLUSTER_COUNT
    return clusters[indices], np.ones(min(group_count, MAX_CLUSTER_COUNT))


def _resample_sums(
    matrix: np.ndarray | sparse.csr_array, sizes: np.ndarray, resample_count: int
) -> np.ndarray:
    rng, shape = np.random.default_rng(0), (len(sizes), BLOCK_SIZE)
    block_count = resample_count // BLOCK_SIZE
    return np.hstack([matrix @ rng.gamma(sizes[:, None], size=shape) for _ in range(block_count)])
