"""The scheduler's settings and tuning constants, resolved once for a run."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from fbeta_tuner.spaces.parameters import Params

REDUCTION_FACTOR = 3  # each rung gets this many times the resources of the rung below


@dataclass(frozen=True)
class Rung:
    """A rung trains `fold_count` folds, each for `length_factor` times as long as rung 0."""

    fold_count: int
    length_factor: int


@dataclass(frozen=True)
class FinalizationCosts:
    """The time to build, save, load and trace the final model, without its predictions.

    That work scales with the machine as compilation does, so it is given in multiples of the
    compilation time that the run has measured.
    """

    compilations: float = 1.0
    member_compilations: float = 0.15
    min_seconds: float = 1.0


# Most of JAX's compilation is for the backward pass, and its disk cache can make that time small.
FINALIZATION_COSTS = {
    "tensorflow": FinalizationCosts(),
    "jax": FinalizationCosts(0.25, 0.04, 2.5),
    "torch": FinalizationCosts(min_seconds=2.0),
}


@dataclass(frozen=True)
class SchedulerConfig:
    """Times are in seconds. A holdout split is one fold."""

    # The user's settings, as in the `search` section of a config.
    seconds: float | None = None
    max_trials: int | None = None
    epochs: float | None = None
    seed: int = 0
    use_ensemble: bool = True
    use_refit: bool = False  # never with folds, whose networks cover all rows between them
    timeout: float | None = None

    # The data, the model and the device.
    fold_count: int = 1
    training_row_count: int = 50_000  # of one fold
    verification_row_count: int = 10_000  # rows that the saved model predicts after the search
    values_per_example: int = 784  # pixels or features
    backbone_parameter_count: int = 0
    backbone_seconds: float = 0.0  # to embed one image
    can_precompile: bool = False
    is_default_trusted: bool = False  # the first candidate is known to be good on most data
    get_stated_epochs: Callable[[Params], float] | None = None  # see `records.TrainingLength`
    saved_model_count: int = 1  # that are loaded and scored; a warm start adds the earlier run's

    # The division of time.
    search_fraction: float = 0.3  # for the rungs; the final training gets the rest
    unbeaten_search_fraction: float = 0.1  # while no candidate has displaced a trusted default
    full_length_search_fraction: float = 0.6  # if each rung result is a fully trained network
    min_final_seconds: float = 14.0  # below this, more training gains more than a search does
    max_compile_fraction: float = 0.15  # of the rungs' time, for compiling further architectures
    default_timed_epochs: float = 300.0  # the limit on the final training under `seconds`
    default_final_examples: int = 400_000  # without `seconds`, within `default_epoch_range`
    default_epoch_range: tuple[float, float] = (6.0, 45.0)

    # Rungs.
    min_rung_seconds: float = 0.4
    min_rung_steps: int = 30  # fewer say little about a candidate
    max_first_rung_examples: int = 50_000  # on a fast device, more trials beat longer ones
    rung_seconds_per_worker: float = 0.15  # so that results do not queue at the coordinator
    rung_slowdown_tolerance: float = 1.4  # a slower candidate sees fewer examples than the first
    min_first_result_seconds: float = 1.0  # of training, even if start-up used the whole budget
    full_length_rung_fraction: float = 0.12  # of `seconds`, the most for a stated length
    min_full_length_fraction: float = 0.5  # of that length, for a rung to need no final training
    max_cost_ratio: float = 3.0  # without `seconds`, of a rung's operations to the first one's
    min_operations_per_example: float = 1e7  # below this, a step's cost is mostly overhead
    defers_early_promotions: bool = True  # see `is_early_promotion`
    use_engine_steps: bool = True  # the engine proposes the new values of every other local step

    # Comparisons with a trusted default, in paired standard errors at equal training.
    min_promotion_lead: float = 0.0
    min_displacement_lead: float = 2.0

    # The final stage.
    max_ensemble_size: int = 4  # networks, folds and refits included
    min_finalist_count: int = 1  # with fewer workers, they train one after another
    max_held_out_finalists: int = 1  # with `use_refit`; the others train on all rows
    continuation_fraction: float = 0.25  # a continuation's length, relative to its held-out slot's
    continuation_start: float = 0.7  # the fraction of the schedule at which it resumes
    continues_every_finalist: bool = False  # otherwise only if no finalist is a refit
    max_full_length_candidates: int = 3  # that share the finalists, if rungs are full trainings
    max_gap_standard_errors: float = 2.5  # a candidate further behind the best is no finalist
    min_slot_seconds: float = 0.4  # a shorter schedule would undo more than it adds
    min_segment_seconds: float = 0.2
    checkpoint_seconds: float = 30.0
    checkpoint_values: float = 4e8  # input values between checkpoints, without `seconds`
    max_retained_trials: int = 6  # whose checkpoints stay stored, beside those still training

    # Saving, verifying and reporting.
    finalization: FinalizationCosts = FinalizationCosts()
    min_ensemble_training_ratio: float = 4.0  # to its extra cost; below it, training gains more
    seconds_per_parameter: float = 3e-7
    safety_factor: float = 1.2  # on measured rates

    # Faults.
    max_initial_failures: int = 30
    max_worker_losses: int = 3  # under one trial, before the trial is recorded as failed
    min_timeout_grace: float = 10.0
    min_compile_timeout_grace: float = 30.0
    min_untimed_timeout: float = 300.0
    max_untimed_timeout: float = 1800.0
    min_deadline_grace: float = 3.0  # abandoning a job costs a worker restart, which is as long
    deadline_grace_fraction: float = 0.04

    @property
    def first_rung_seconds(self) -> float:
        """Grows with the root of the budget, so both the length and the number of trials grow."""
        return max(self.min_rung_seconds, math.sqrt(self.search_fraction * (self.seconds or 0)) / 4)

    @cached_property
    def rungs(self) -> tuple[Rung, ...]:
        """Higher rungs add folds if there are several, and otherwise train for longer."""
        if self.fold_count > 1:
            top = math.ceil(math.log(self.fold_count, REDUCTION_FACTOR) - 1e-9)
            return tuple(Rung(min(self.fold_count, REDUCTION_FACTOR**i), 1) for i in range(top + 1))
        if self.get_stated_epochs:
            return (Rung(1, 1),)
        # The top rung may take a fifth of the rungs' time.
        max_factor: float = REDUCTION_FACTOR
        if self.seconds is not None:
            max_factor = max(1, self.search_fraction * self.seconds / 5 / self.first_rung_seconds)
        factors = (REDUCTION_FACTOR**i for i in range(3))
        return tuple(Rung(1, factor) for factor in factors if factor <= max_factor)

    @property
    def final_example_count(self) -> int:
        """The most examples for a final training."""
        low, high = self.default_epoch_range
        untimed_epochs = min(max(self.default_final_examples / self.training_row_count, low), high)
        epochs = self.epochs or (self.default_timed_epochs if self.seconds else untimed_epochs)
        return math.ceil(epochs * self.training_row_count)

    @property
    def max_member_count(self) -> int:
        """The most networks in the saved model. The winner's folds are always saved together."""
        return max(self.max_ensemble_size if self.use_ensemble else 1, self.fold_count)

    def get_example_count(self, params: Params) -> int:
        """Return the most examples for a final training of the candidate `params`."""
        if self.epochs or not self.get_stated_epochs:
            return self.final_example_count
        return math.ceil(self.get_stated_epochs(params) * self.training_row_count)

    def get_finalist_count(self, worker_count: int) -> int:
        """Return how many replicas get a final training: as many as can train at once."""
        max_slot_count = self.max_ensemble_size if self.use_ensemble else 2
        slot_count = min(max(worker_count, self.min_finalist_count), max_slot_count)
        return max(1, slot_count // self.fold_count)

    def get_slot_count(self, worker_count: int) -> int:
        """Return the number of final trainings: one for each fold of each finalist."""
        return self.get_finalist_count(worker_count) * self.fold_count
