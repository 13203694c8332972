"""The built-in network for tables, and its search space."""

import math

from fbeta_tuner.data.profile import DatasetProfile
from fbeta_tuner.models.base import (
    BuiltModel,
    ModelFactory,
    create_choice,
    create_range,
    remove_tensor_params,
)
from fbeta_tuner.records import DeviceInfo, TrainingLength
from fbeta_tuner.spaces.parameters import Parameter, Params, Space

MAX_SAVED_NETWORKS = 15
MEMBER_COUNT = 4
UNIT_COUNTS = (32, 64, 128, 256)
ROWS_PER_BIN, BIN_COUNT_RANGE = 120, (4, 128)
MAX_BIN_FEATURES = 640  # of all columns; the first layer's cost is proportional to it
MAX_BATCH_SIZE = 512
# The defaults for a table of REFERENCE_ROW_COUNT rows. Larger ones need less regularization.
REFERENCE_ROW_COUNT = 2000
EPOCHS, LEARNING_RATE, DROPOUT, SPARSITY = 25, 0.03, 0.2, 0.005
MIN_LEARNING_RATE = 0.005
# Learning rate x weight decay x steps, whose best value varies little with the table's size.
TOTAL_DECAY = 11
TRIAL_BUDGET_FRACTION = 0.05  # of the operations, for one training of the default candidate
# The candidates that follow the default, as factors on its values. Tables differ most in how much
# label noise they have, and so in how much regularization they need.
PORTFOLIO_NAMES = ("epochs", "learning_rate", "weight_decay", "dropout", "sparsity")
PORTFOLIO = (
    (1.3, 1.7, 1.7, 1.5, 1.0),  # large steps under strong decay
    (0.4, 0.7, 1.0, 1.5, 0.2),  # stops early, for noisy labels
    (1.0, 1.0, 0.8, 0.7, 4.0),  # few columns matter
    (1.3, 0.7, 3.0, 1.5, 0.06),  # many columns matter a little
    (2.0, 0.7, 0.6, 0.7, 1.0),  # clean labels
)


class MlpFactory(ModelFactory):
    """A small weight-sharing ensemble on gated, piecewise-linear features.

    The regularization and the length matter far more than the architecture. They are tensors, so
    most trials share one compiled function.
    """

    signature = "mlp"

    def get_search_space(
        self, profile: DatasetProfile, seconds: float | None, device: DeviceInfo
    ) -> dict[str, Parameter]:
        row_count = profile.row_count
        size_ratio = row_count / REFERENCE_ROW_COUNT
        batch_size = min(2 ** int(math.log2(3.2 * math.sqrt(row_count))), MAX_BATCH_SIZE)
        bin_count, epochs = _select_bin_count(profile), EPOCHS * size_ratio**-0.25
        relaxation = max(size_ratio, 1)
        learning_rate = max(LEARNING_RATE * relaxation**-0.4, MIN_LEARNING_RATE)
        weight_decay = TOTAL_DECAY * batch_size / (learning_rate * epochs * row_count)
        unit_counts = UNIT_COUNTS if size_ratio > 10 else UNIT_COUNTS[:-1]
        units = UNIT_COUNTS[1]
        if seconds is not None:
            operations = TRIAL_BUDGET_FRACTION * seconds * device.flops / (epochs * row_count)
            supported = [n for n in unit_counts if n <= units * relaxation ** (1 / 3)]
            affordable = [n for n in supported if _count_operations(profile, n) <= operations]
            units = max([units, *affordable])
        return {
            "units": create_choice(*unit_counts, default=units),
            "depth": create_choice(2, 3, default=2),
            "members": create_choice(MEMBER_COUNT, default=MEMBER_COUNT),
            "bins": create_choice(*sorted({0, bin_count}), default=bin_count),
            "optimizer": create_choice("adamw", default="adamw"),
            "batch_size": create_choice(batch_size, default=batch_size),
            "epochs": _create_log_range(epochs, 1 / 4, 3),
            "learning_rate": _create_log_range(learning_rate, 1 / 3, 2.5),
            "weight_decay": _create_log_range(weight_decay, 1 / 5, 4),
            "dropout": create_range(0.0, 0.5, round(DROPOUT * relaxation**-0.15, 2)),
            "sparsity": _create_log_range(SPARSITY * relaxation**-0.6, 1 / 30, 6),
        }

    def get_initial_params(self, profile: DatasetProfile, space: Space) -> list[Params]:
        """Return complementary amounts of regularization, as multiples of the defaults."""
        return [
            {
                name: float(f"{factor * space[name].default_value:.2g}")
                for name, factor in zip(PORTFOLIO_NAMES, factors, strict=True)
            }
            for factors in PORTFOLIO
        ]

    def get_static_params(self, params: Params) -> Params:
        return {k: v for k, v in remove_tensor_params(params).items() if k != "epochs"}

    def get_training_length(self, params: Params, profile: DatasetProfile) -> TrainingLength:
        return TrainingLength(params["epochs"], MAX_SAVED_NETWORKS)

    def get_minimal_params(self) -> Params:
        return {"units": 1, "depth": 1, "members": 1, "bins": 0}

    def build_model(self, params: Params, profile: DatasetProfile) -> BuiltModel:
        from fbeta_tuner.models.mlp_network import build_network

        return build_network(params, profile)


def _create_log_range(default: float, low_factor: float, high_factor: float) -> Parameter:
    low, high, default = (float(f"{default * k:.2g}") for k in (low_factor, high_factor, 1))
    return create_range(low, high, default, log=True)


def _count_binned_columns(profile: DatasetProfile) -> int:
    return sum(len(column.distinct_quantiles) > 2 for column in profile.columns)


def _select_bin_count(profile: DatasetProfile) -> int:
    """Return the number of bins that the rows support and that the table's width affords."""
    low, high = BIN_COUNT_RANGE
    if not (column_count := _count_binned_columns(profile)):
        return 0
    affordable = MAX_BIN_FEATURES // column_count
    supported = min(max(profile.row_count // ROWS_PER_BIN, low), high)
    return min(supported, affordable) if affordable >= low else 0


def _count_operations(profile: DatasetProfile, units: int) -> int:
    """Estimate the operations of training a network of depth 2 on one example."""
    feature_count = len(profile.columns)
    feature_count += _count_binned_columns(profile) * _select_bin_count(profile)
    return 6 * units * (feature_count + MEMBER_COUNT * (units + profile.class_count))
