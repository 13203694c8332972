"""The checks that every saved model passes, whichever command or script saved it."""

import pkgutil
from collections.abc import Mapping

import numpy as np

from fbeta_tuner.data.source import SUBSET_NAMES
from fbeta_tuner.execution.local_executor import LocalExecutor
from fbeta_tuner.results.evaluation import ScoredSubset
from fbeta_tuner.tasks.evaluator import Evaluator
from fbeta_tuner.utils.errors import RunError

KERAS_METRIC_FUNCTION = "fbeta_tuner.results.keras_scoring:compute_keras_fbetas"
SCORE_TOLERANCE = 1e-6  # between two computations of one F-beta
OUTPUT_TOLERANCE = 0.005  # between the search's validation scores and the saved file's


def score_subsets(
    executor: LocalExecutor | None,
    evaluator: Evaluator,
    subsets: Mapping[int, tuple[np.ndarray, np.ndarray]],
) -> dict[int, ScoredSubset]:
    """Score each subset with `FBeta` and with scikit-learn.

    Args:
        executor: Runs the Keras metric. If it is None, this process does.
        evaluator: Gives the objective and the task.
        subsets: The encoded labels and the saved model's output, for VALIDATION or TEST.

    Raises:
        RunError: The output contains NaN or infinity.
    """
    pairs = list(subsets.values())
    if not all(np.isfinite(scores).all() for _, scores in pairs):
        raise_verification_error(["the saved model gives NaN scores"])
    arguments = evaluator.task.get_metric_arguments(evaluator.fbeta_spec)
    pending = executor and executor.submit(KERAS_METRIC_FUNCTION, arguments, pairs)
    sklearn_fbetas = [evaluator.compute_sklearn_fbeta(*pair) for pair in pairs]
    keras_fbetas = (
        pending.result()
        if pending
        else pkgutil.resolve_name(KERAS_METRIC_FUNCTION)(arguments, pairs)
    )
    results = zip(subsets.items(), keras_fbetas, sklearn_fbetas, strict=True)
    return {subset: ScoredSubset(*pair, *fbetas) for (subset, pair), *fbetas in results}


def find_metric_discrepancies(scored: Mapping[int, ScoredSubset]) -> list[str]:
    """Describe each subset on which `FBeta` and scikit-learn disagree."""
    return [
        f"{SUBSET_NAMES[subset]} score: {result.fbeta:.7f} by FBeta, but "
        f"{result.sklearn_fbeta:.7f} by scikit-learn"
        for subset, result in scored.items()
        if not abs(result.fbeta - result.sklearn_fbeta) <= SCORE_TOLERANCE
    ]


def find_output_discrepancies(actual: np.ndarray, expected: np.ndarray) -> list[str]:
    """Compare the reloaded file's validation scores with those that the search saw."""
    if actual.shape != expected.shape:
        return [f"the validation scores have shape {actual.shape}, not {expected.shape}"]
    if (difference := np.abs(actual - expected).max()) <= OUTPUT_TOLERANCE:
        return []
    return [f"the reloaded model's validation scores are up to {difference:.3f} from the search's"]


def check_weights(actual_sha256: str, expected_sha256: str) -> None:
    """Raise RunError if a reloaded file does not have the weights that were saved in it."""
    if actual_sha256 != expected_sha256:
        raise_verification_error(["the reloaded weights differ from the saved ones"])


def raise_verification_error(discrepancies: list[str]) -> None:
    """Raise a RunError that lists `discrepancies`, if there are any."""
    if discrepancies:
        raise RunError("Verification failed:" + "".join(f"\n  {line}" for line in discrepancies))
