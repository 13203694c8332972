"""Optuna and keras-tuner behind one interface. Engines only propose values and receive scores."""

from dataclasses import dataclass
from typing import Protocol

from fbeta_tuner.spaces.parameters import Params, Space
from fbeta_tuner.utils.keras_import import import_keras

STARTUP_TRIAL_COUNT = 6  # below this, the engines' models of the scores sample at random


class Engine(Protocol):
    def ask(self, number: int, space: Space, fixed: Params) -> tuple[Params, int]:
        """Open a trial, and return its parameters and first rung.

        Args:
            number: The trial number.
            space: The parameters to sample.
            fixed: Values to use in place of sampling, for some or all of the parameters.
        """

    def tell(self, number: int, score: float) -> bool:
        """Report the open rung's score. Return whether the trial is pruned."""

    def close_trial(self, number: int, score: float | None) -> None:
        """End a trial that must not be promoted: a duplicate with its known score, or a failure.

        A failure counts as worse than any score. The libraries ignore failed trials, and so
        would keep proposing a region that fails.
        """

    def pop_promotion(self) -> tuple[int, int] | None:
        """Return a promoted trial's number and its next rung. Call until None before `ask`."""


@dataclass(frozen=True)
class EngineSpec:
    """The `search` settings that choose an engine."""

    name: str
    algorithm: str
    pruner: str | None
    rung_count: int
    seed: int

    @property
    def import_seconds(self) -> float:
        """The rough cost of creating the engine. keras-tuner imports Keras and its back end."""
        return 3.0 if self.name == "keras-tuner" else 0.3

    def create_engine(self, trial_count: int) -> Engine:
        """Import and create the engine for a search that already has `trial_count` trials."""
        seed = self.seed + 7919 * trial_count  # a resumed sampler must not repeat its first draws
        if self.name == "optuna":
            from fbeta_tuner.search.engines.optuna_engine import OptunaEngine

            return OptunaEngine(self.algorithm, self.pruner, self.rung_count, seed)
        import_keras()
        from fbeta_tuner.search.engines.keras_tuner_engine import KerasTunerEngine

        return KerasTunerEngine(self.algorithm, self.rung_count, seed)
