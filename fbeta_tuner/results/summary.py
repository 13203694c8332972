"""The schema of summary.json. A field that has a default is absent in some older runs."""

from typing import Annotated, Any

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    computed_field,
)

from fbeta_tuner.config.schema import ObjectiveConfig
from fbeta_tuner.data.input_format import InputFormat, parse_input_format
from fbeta_tuner.metrics.calibration import Calibrator
from fbeta_tuner.metrics.floors import FloorResult
from fbeta_tuner.metrics.signal import SignalStatus, SignalTest
from fbeta_tuner.records import SearchGain
from fbeta_tuner.results.run_directory import SUMMARY_REPAIR_HINT, RunDirectory
from fbeta_tuner.results.tensor_format import TensorFormat
from fbeta_tuner.tasks import create_task
from fbeta_tuner.tasks.base import Task
from fbeta_tuner.tasks.evaluator import Evaluator, create_evaluator
from fbeta_tuner.tasks.objective import serialize_objective
from fbeta_tuner.utils.errors import InputError

type ClassName = str | int
type Interval = tuple[float, float]
Objective = Annotated[ObjectiveConfig, PlainSerializer(serialize_objective)]
_OMITTED_IF_NONE = Field(default=None, exclude_if=lambda value: value is None)


def _parse_model_input(value: Any) -> InputFormat | TensorFormat:
    if hasattr(value, "is_table"):
        return value
    if not isinstance(value, dict):
        raise ValueError("not an input format")
    if value.get("kind") == TensorFormat.kind:
        return TypeAdapter(TensorFormat).validate_python(value)
    return parse_input_format(value)


ModelInput = Annotated[
    InputFormat | TensorFormat,
    PlainValidator(_parse_model_input),
    PlainSerializer(lambda value: value.serialize()),
]


class Record(BaseModel):
    model_config = ConfigDict(
        frozen=True, validate_by_name=True, serialize_by_alias=True, allow_inf_nan=False
    )


class BestTrial(Record):
    trial: int
    params: dict[str, Any]
    epochs: float | None = None


class RuleSummary(Record):
    """The decision rule, and its cross-fitted score on held-out validation predictions.

    Attributes:
        threshold: The cut on the probability of `threshold_class`, before the rule.
        thresholds: That cut for each class, unless more than two classes exclude one another.
        floors: What the validation predictions show about each recall or precision floor.
    """

    kind: str
    offsets: tuple[float, ...]
    val_fbeta: float
    val_argmax_fbeta: float
    threshold: float | None = _OMITTED_IF_NONE
    threshold_class: ClassName | None = _OMITTED_IF_NONE
    thresholds: tuple[float, ...] | None = _OMITTED_IF_NONE
    floors: tuple[FloorResult, ...] = ()


class ModelSummary(Record):
    """A .keras file.

    Attributes:
        members: The trial number of each network that the model averages.
        refit_count: How many of them, the last ones, have trained on the validation rows too.
        seconds_per_image: The time for one image or row, in a batch.
        sha256: The digest of the file. `weights_sha256` is that of its weights.
    """

    input: ModelInput
    members: list[int]
    refit_count: int = 0
    parameters: int
    bytes: int
    seconds_per_image: float
    weights_sha256: str
    sha256: str | None = None

    @computed_field
    def trained_on(self) -> list[str]:
        """The subsets whose rows a network has trained on. state.db has each row's subset."""
        return ["train", "validation"] if self.refit_count else ["train"]


class SearchSummary(Record):
    """`kept_previous_model` is true if the latest extension found no better model."""

    engine: str
    algorithm: str
    workers: int
    ended_by: str
    trials: int
    seconds: float
    usage: dict[str, float]
    kept_previous_model: bool = False
    gain: SearchGain | None = None


class WarmStartComparison(Record):
    """This run beside the run `search.warm_start`, on the test rows that neither has seen.

    Attributes:
        conclusion: A sentence that says which is better, or why they could not be compared.
        difference: This run's F-beta minus the other's.
    """

    run: str
    conclusion: str
    difference: float | None = None
    difference_interval: Interval | None = None
    row_count: int = 0


class DataSummary(Record):
    """`scored_folds` and `saved_folds` are present only if best.keras lacks a fold's network.

    Attributes:
        scored_folds: The number of folds that the validation scores cover.
        saved_folds: How many of those have a network in best.keras.
    """

    name: str
    fingerprint: str
    folds: int
    scored_folds: int | None = _OMITTED_IF_NONE
    saved_folds: int | None = _OMITTED_IF_NONE
    path_column: str | None = _OMITTED_IF_NONE


class BaselineSummary(Record):
    """The best input-independent rule on each subset.

    On the test set that rule always predicts `constant_class`, or always the labels
    `constant_labels`. If both are None, it guesses by class frequency.
    """

    val_fbeta: float
    test_fbeta: float | None
    constant_class: ClassName | None
    constant_labels: list[ClassName] | None = _OMITTED_IF_NONE


class ClassScores(Record):
    name: ClassName = Field(validation_alias="class", serialization_alias="class")
    support: int
    precision: float
    recall: float
    fbeta: float
    interval: Interval


class ScoreSummary(Record):
    """F-beta with its 95% interval. Precision and recall are averaged like it."""

    fbeta: float
    interval: Interval
    precision: float | None = None
    precision_interval: Interval | None = None
    recall: float | None = None
    recall_interval: Interval | None = None
    classes: list[ClassScores]


class HeldOutScores(ScoreSummary):
    """Scores of the saved file on the test set.

    Attributes:
        evaluations: How often the test set has been scored.
        argmax_fbeta: The score without the decision rule.
        calibration_error: The expected calibration error of the calibrated probabilities.
    """

    evaluations: int
    sklearn_fbeta: float
    argmax_fbeta: float
    calibration_error: float | None = None
    row_count: int = Field(validation_alias="images", serialization_alias="images")


class Provenance(Record):
    """The fields that describe the weights and how they were found, whatever the decision rule.

    Attributes:
        val_fbeta: The winner's cross-fitted score on rows that it did not train on.
        held_out_model: Describes held_out.keras, which a run has if best.keras lacks the networks
            that made the validation predictions.
        latency_ms: The time of best.keras for one input, in `latency_runtime`.
        max_latency_ms: The limit that the search was given.
    """

    classes: list[ClassName]
    is_multilabel: bool = False
    best: BestTrial
    val_fbeta: float
    default_val_fbeta: float | None
    searched_for: Objective | None = _OMITTED_IF_NONE
    signal: SignalTest | None = None
    model: ModelSummary
    held_out_model: ModelSummary | None = _OMITTED_IF_NONE
    latency_ms: float | None = None
    latency_runtime: str | None = None
    max_latency_ms: float | None = _OMITTED_IF_NONE
    device: str | None = None
    device_name: str | None = None
    backend: str | None = None
    search: SearchSummary
    data: DataSummary
    versions: dict[str, str]

    @property
    def task(self) -> Task:
        return create_task(len(self.classes), self.is_multilabel)

    @property
    def is_refitted(self) -> bool:
        """Whether best.keras has trained on validation rows."""
        return self.model.refit_count > 0

    @property
    def is_external(self) -> bool:
        """Whether the model came from the user's own script, so that no data source is known."""
        return isinstance(self.model.input, TensorFormat)

    @property
    def lacks_signal(self) -> bool:
        """Whether validation showed that the model has learned nothing."""
        return self.signal is not None and self.signal.status == SignalStatus.ABSENT


class Summary(Provenance):
    """The contents of summary.json. `evaluation.build_summary` creates it.

    Attributes:
        saved_val_fbeta: The score of best.keras on the validation set. It is None if a network
            in it has trained on any of those rows.
        held_out_val_fbeta: In a refitted run without folds, that score of the other networks.
        calibrator: Maps the scores of best.keras to probabilities.
        test: None if `save_run` was given no test data.
    """

    format: int
    objective: Objective
    verified: bool
    saved_val_fbeta: float | None
    held_out_val_fbeta: float | None = _OMITTED_IF_NONE
    rule: RuleSummary
    calibrator: Calibrator | None = None
    baseline: BaselineSummary | None = None
    test: HeldOutScores | None
    warm_start: WarmStartComparison | None = _OMITTED_IF_NONE

    @property
    def candidate_count(self) -> int | None:
        """The number of models that the winner was selected from, if the trials were all."""
        return None if self.warm_start or self.is_external else self.search.trials

    @property
    def evaluator(self) -> Evaluator:
        return create_evaluator(
            self.objective, self.classes, self.is_multilabel, self.candidate_count
        )

    @property
    def fitted_val_fbeta(self) -> float | None:
        """The held-out networks' score on the validation set that the rule was fitted on."""
        return self.held_out_val_fbeta if self.is_refitted else self.saved_val_fbeta


def load_summary(directory: RunDirectory) -> Summary | None:
    """Return the summary of a run of any supported format, or None if it has no saved model.

    Raises:
        InputError: summary.json is damaged, or has a newer format.
    """
    if (fields := directory.read_summary()) is None:
        return None
    try:
        return Summary.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        location = ".".join(map(str, first["loc"]))
        raise InputError(
            f"{directory.summary} is damaged: {location}: {first['msg']}. {SUMMARY_REPAIR_HINT}"
        ) from None


def require_summary(directory: RunDirectory) -> Summary:
    """Like `load_summary`, but raise InputError if the run has no saved model."""
    if (summary := load_summary(directory)) is None:
        raise InputError(
            f"{directory.path} is not a finished run: it has no summary.json. If its search was "
            "interrupted, run the same tune command to finish it."
        )
    return summary


def save_summary(directory: RunDirectory, summary: Summary) -> None:
    """Write summary.json atomically."""
    directory.write_summary(summary.model_dump(mode="json"))
