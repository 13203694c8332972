"""The config schema. Validation imports neither Keras nor NumPy."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from fbeta_tuner.config.field_types import (
    Count,
    Fraction,
    FractionOrPath,
    Names,
    ParameterSpec,
    Seconds,
    Size,
    Text,
    coerce_infinity,
    coerce_list,
    coerce_number,
)
from fbeta_tuner.spaces import builtin, serialization
from fbeta_tuner.spaces.parameters import Range
from fbeta_tuner.utils.errors import InputError, format_suggestion

BUILTIN_DATASETS = ("mnist", "fashion_mnist", "cifar10", "mnist-5k")
DISABLED = "none"  # the value of a column setting that turns its detection off
IMAGE_MODEL, TABLE_MODEL = "cnn", "mlp"  # the defaults
ALGORITHMS = {"optuna": ("tpe", "random"), "keras-tuner": ("hyperband", "bayesian", "random")}


class ConfigSection(BaseModel):
    """An immutable mapping of settings that rejects unknown keys and treats null as unset."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            example = next(iter(cls.model_fields))
            raise ValueError(f"expected settings such as '{example}: ...', not {values!r:.60}")
        for key in values.keys() - cls.model_fields.keys():
            raise ValueError(
                f".{key} is not a setting. {format_suggestion(str(key), cls.model_fields)}"
            )
        return {key: value for key, value in values.items() if value is not None}


class DataConfig(ConfigSection):
    """The data source, its splits and the input format."""

    source: Text | None = None
    """mnist, fashion_mnist, cifar10, mnist-5k, or a directory, .zip, .csv, .parquet or .npz."""
    validation: FractionOrPath | None = None
    """The fraction held out for validation, or the path of a validation set."""
    test: FractionOrPath | None = None
    """The fraction held out for testing if the source has none, or the path of a test set."""
    folds: Annotated[int, Field(ge=2, le=20)] | None = None
    """Cross-validate with this many folds instead of one validation split."""
    groups: Text | None = None
    """The .npz key or CSV column of group ids, such as patients. none disables grouping."""
    target: Text | Annotated[tuple[Text, ...], Field(min_length=1)] | None = None
    """The label column of a table of features. A list of 0/1 columns is multi-label."""
    exclude: Names | None = None
    """The columns of a table that are not features."""
    types: dict[Text, Literal["numeric", "categorical"]] | None = None
    """Makes these columns of a table features of the given type, whatever would be inferred."""
    time: Text | None = None
    """The column of a table in whose order the rows are split, the oldest for training."""
    decimal: Literal[".", ","] | None = None
    """The decimal separator of a table, if 1.234 or 1,234 is ambiguous."""
    date_order: Literal["day_first", "month_first"] | None = None
    """The order of a table's dates, if 01/02/2024 is ambiguous."""
    label_separator: Annotated[str, Field(min_length=1)] | None = None
    """Separates the names in a label cell that holds several, such as "|". none keeps it whole."""
    path_column: Text | None = None
    """The CSV column of image paths, if its header is not recognized."""
    label_column: Text | None = None
    """The CSV column of class labels, if its header is not recognized."""
    split_column: Text | None = None
    """The CSV column that assigns rows to train, validation or test. none ignores it."""
    size: Size | None = None
    """The side, or [height, width], to which images are resized."""
    channels: Annotated[Literal[1, 3], BeforeValidator(coerce_number)] | None = None
    """Read image files as grayscale (1) or RGB (3)."""
    input_max: Annotated[Literal[1, 255], BeforeValidator(coerce_number)] = 1
    """A custom model receives floats from 0 to this value."""

    @model_validator(mode="after")
    def _check_validation_method(self) -> Self:
        if self.folds and self.validation:
            raise ValueError(
                f"set either folds ({self.folds}) or validation ({self.validation}), not both"
            )
        if self.folds and self.time:
            raise ValueError(
                f"set either folds ({self.folds}) or time ({self.time}), not both: a fold would "
                "train on rows that are newer than those it is scored on"
            )
        return self

    @model_validator(mode="after")
    def _check_label_columns(self) -> Self:
        columns = self.target_columns
        if columns and self.label_column:
            raise ValueError(
                f"set either target ({', '.join(columns)}) or label_column "
                f"({self.label_column}), not both. target is for a table of features or several "
                "0/1 columns, and label_column for a manifest of images"
            )
        if len(columns) > 1 and self.separator:
            raise ValueError(".label_separator applies to one label column, not to a target list")
        if len(set(columns)) < len(columns):
            raise ValueError(f".target names a column twice: {list(columns)}")
        return self

    @property
    def target_columns(self) -> tuple[str, ...]:
        """The columns that `target` names."""
        return (self.target,) if isinstance(self.target, str) else self.target or ()

    @property
    def separator(self) -> str | None:
        """`label_separator`, unless it is unset or none."""
        return None if str(self.label_separator).lower() == DISABLED else self.label_separator

    @property
    def suggests_table(self) -> bool:
        """Whether the settings point to a table. Only reading the source can confirm that."""
        is_parquet = str(self.source).lower().endswith((".parquet", ".pq"))
        return bool((self.target or is_parquet) and not self.path_column)


class ObjectiveConfig(ConfigSection):
    """The F-beta score that the search maximizes."""

    beta: Annotated[float, Field(ge=0), BeforeValidator(coerce_infinity)] = 1.0
    """Recall counts beta times as much as precision."""
    average: Literal["macro", "weighted", "micro", "samples", "binary"] = "macro"
    """How the per-class scores are averaged."""
    pos_label: Text | None = None
    """The positive class, for average: binary."""
    labels: (
        Annotated[tuple[Text, ...], Field(min_length=1), BeforeValidator(coerce_list)] | None
    ) = None
    """Average over these classes only."""
    min_recall: Fraction | dict[Text, Fraction] | None = None
    """The required recall of pos_label, or a mapping of class to required recall."""
    min_precision: Fraction | dict[Text, Fraction] | None = None
    """The required precision of pos_label, or a mapping of class to required precision."""
    decision_rule: bool = True
    """Fit a decision rule that maximizes F-beta. With false, the model predicts by argmax."""

    @model_validator(mode="after")
    def _check_label_options(self) -> Self:
        if self.pos_label is not None and self.average != "binary":
            raise ValueError(f"pos_label needs average: binary. With {self.average}, use labels")
        if self.labels and self.average == "binary":
            raise ValueError("average: binary takes pos_label, not labels")
        return self


class SearchConfig(ConfigSection):
    """The search engine, its budget and its resources."""

    engine: Literal["optuna", "keras-tuner"] = "optuna"
    """The library that proposes candidates."""
    algorithm: Literal["tpe", "random", "hyperband", "bayesian"] | None = None
    """Optuna: tpe (default) or random. keras-tuner: hyperband (default), bayesian or random."""
    pruner: Literal["successive_halving", "median", "hyperband", "none"] | None = None
    """Optuna's pruner, successive_halving by default."""
    seconds: Seconds | None = None
    """The wall-clock budget of the whole command, summed over resumes."""
    trials: Count | None = None
    """The number of candidates. With both limits, the first reached ends the search."""
    epochs: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """The maximum number of epochs of the final training. Shorter rungs are fractions of it."""
    workers: Annotated[Count | Literal["auto"], Field(union_mode="left_to_right")] = "auto"
    """The number of training processes on this machine."""
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    """Seeds the splits, the engine and the training."""
    device: Literal["auto", "cpu", "gpu"] = "auto"
    """Where to train. auto uses a GPU if the Keras back end can."""
    precision: Literal["auto", "float32"] = "auto"
    """auto trains in bfloat16 where the device supports it. The saved model is always float32."""
    ensemble: bool = True
    """Let the saved model average several trials, if that improves the validation score."""
    max_parameters: Count | None = None
    """The maximum parameter count of the saved model."""
    max_latency_ms: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """The maximum time of the saved model for one input on one CPU thread."""
    refit: bool | None = None
    """Train on the validation rows too. By default true, unless you supplied the validation set."""
    warm_start: Text | None = None
    """An earlier run, whose splits are kept and whose best candidate is the starting point."""
    timeout: Seconds | None = None
    """Seconds after which one training job is terminated."""
    cluster: str | None = None
    """The address of a Dask scheduler."""
    tensorboard: bool = False
    """Write curves to the run's tensorboard directory."""

    @model_validator(mode="after")
    def _check_engine_options(self) -> Self:
        if self.algorithm not in (None, *ALGORITHMS[self.engine]):
            choices = format_suggestion("", ALGORITHMS[self.engine])
            raise ValueError(f".algorithm: {self.engine} has no '{self.algorithm}'. {choices}")
        if self.pruner and self.engine != "optuna":
            raise ValueError(".pruner is for Optuna. Under keras-tuner, use algorithm: hyperband")
        return self

    @property
    def resolved_algorithm(self) -> str:
        """The configured algorithm, or the engine's default."""
        return self.algorithm or ALGORITHMS[self.engine][0]


class Config(ConfigSection):
    """The config of one fbeta-tuner search."""

    data: DataConfig = Field(default_factory=DataConfig)
    objective: ObjectiveConfig = Field(default_factory=ObjectiveConfig)
    model: Text = Field(default_factory=lambda values: _guess_model(values.get("data")))
    """cnn (for images), mlp (for tables), a backbone's name or directory, or my_models.py:build."""
    search: SearchConfig = Field(default_factory=SearchConfig)
    space: dict[str, ParameterSpec] = {}
    """Overrides the model's default space, key by key."""
    output: Text | None = None
    """The run directory. By default results/<data name>-<hash of the settings and data>."""

    @field_validator("space", mode="before")
    @classmethod
    def _unquote_numbers(cls, space: Any, info: ValidationInfo) -> Any:
        """Read numeric parameters given as text: quoted, or 1e-4 as PyYAML loads it."""
        if not isinstance(space, Mapping):
            return space
        model = info.data.get("model", IMAGE_MODEL)
        builtin_domains = builtin.get_builtin_domains(model)
        if model in (IMAGE_MODEL, TABLE_MODEL):  # the data may yet replace a default
            builtin_domains = builtin.get_builtin_domains(_get_other_model(model)) | builtin_domains
        return {
            k: serialization.unquote_scalars(v) if isinstance(builtin_domains.get(k), Range) else v
            for k, v in space.items()
        }

    @model_validator(mode="after")
    def _check_space(self) -> Self:
        try:
            builtin.check_overrides(self.model, self.space)
        except ValueError as error:
            if "model" in self.model_fields_set:
                raise
            try:  # `resolve_model` checks again, when the kind of data is known
                builtin.check_overrides(_get_other_model(self.model), self.space)
            except ValueError:
                raise error from None
        return self

    def resolve_model(self, is_table: bool) -> Self:
        """Return the config with the default model for the data, unless `model` was set.

        Args:
            is_table: Whether the data is a table of features, not images.

        Raises:
            InputError: The model or the space does not apply to that kind of data.
        """
        default_model = TABLE_MODEL if is_table else IMAGE_MODEL
        model = self.model if "model" in self.model_fields_set else default_model
        if not builtin.is_custom_model(model) and (model == TABLE_MODEL) != is_table:
            hint = (
                "Give image arrays the shape (N, height, width), and name a manifest's files with "
                "data.path_column."
                if is_table
                else "For a table of features, set data.target."
            )
            actual, expected = ("a table", "images") if is_table else ("images", "a table")
            raise InputError(
                f"model: {model} takes {expected}, but the data is {actual}. Remove the setting "
                f"to use {default_model}. {hint}"
            )
        try:
            builtin.check_overrides(model, self.space)
        except ValueError as error:
            raise InputError(str(error)) from None
        return self.model_copy(update={"model": model})


def _guess_model(data: DataConfig | None) -> str:
    return TABLE_MODEL if data and data.suggests_table else IMAGE_MODEL


def _get_other_model(model: str) -> str:
    return IMAGE_MODEL if model == TABLE_MODEL else TABLE_MODEL
