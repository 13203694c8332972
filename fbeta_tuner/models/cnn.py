"""The built-in CNN's search space, with defaults that follow the data, budget and device."""

import math
from dataclasses import replace

import numpy as np

from fbeta_tuner.data.flip_probe import FLIPS
from fbeta_tuner.data.profile import DatasetProfile
from fbeta_tuner.models.base import (
    BuiltModel,
    ModelFactory,
    create_choice,
    create_range,
    get_balance_space,
    remove_tensor_params,
)
from fbeta_tuner.models.cnn_network import build_network, count_training_operations
from fbeta_tuner.records import DeviceInfo, DeviceKind
from fbeta_tuner.spaces.parameters import Choice, Parameter, Params, Space

SMALL_DATASET_ROWS = 20_000
FINAL_TRAINING_FRACTION = 0.85  # of a budget in seconds
# Mixing slows learning, and pays only against many repeats. It grows between these epoch counts.
MIX_EPOCHS, MAX_DEFAULT_MIX = (10, 60), 0.6
MIN_FINE_STEM_EPOCHS = 20


class CnnFactory(ModelFactory):
    """The convolutional network for images, which `cnn_network` builds."""

    signature = "cnn"

    def get_search_space(
        self, profile: DatasetProfile, seconds: float | None, device: DeviceInfo
    ) -> dict[str, Parameter]:
        space = _create_cpu_space(profile)
        select_defaults = _select_cpu_defaults
        if device.kind == DeviceKind.GPU:
            space, select_defaults = _create_gpu_space(profile), _select_gpu_defaults
        if seconds is not None:
            defaults = select_defaults(space, profile, seconds * device.flops)
            space = _replace_defaults(space, defaults)
        return space | get_balance_space(profile)

    def get_static_params(self, params: Params) -> Params:
        return remove_tensor_params(params) | ({"mix": True} if params.get("mix") else {})

    def get_minimal_params(self) -> Params:
        return {"filters": 1, "depth": 1, "dense_units": 0, "pooling": "max"}

    def get_initial_params(self, profile: DatasetProfile, space: Space) -> list[Params]:
        if "residual_blocks" in space:  # on a GPU, avoid new compilations
            return [
                {"flip": "horizontal" if profile.flip == "none" else "none"},
                {"rotation": 10 if profile.fills_frame else 0},
                {"learning_rate": 0.005},
                {"learning_rate": 0.02},
                {"weight_decay": 0.06},
                {"weight_decay": 0.6},
            ]
        # Each differs from the default where data sets differ most: in the transforms that preserve
        # the label, and in whether position or fine detail tells the classes apart.
        return [
            {"flip": "horizontal" if profile.flip == "none" else "none"},
            {"rotation": 10, "zoom": 0.1},
            {"pooling": "flatten" if profile.fills_frame else "average"},
            {"stride": max(1, _compute_cpu_stride(profile) // 2), "kernel_size": 3},
        ]

    def build_model(self, params: Params, profile: DatasetProfile) -> BuiltModel:
        return build_network(params, profile)


def _compute_depth(profile: DatasetProfile, stride: int) -> int:
    """Return the depth that leaves feature maps with sides of about 3.5."""
    side = math.sqrt(profile.shape[0] * profile.shape[1])
    return min(max(round(math.log2(side / stride / 3.5)), 1), 5) + 1


def _compute_cpu_stride(profile: DatasetProfile) -> int:
    """Return the stride that leaves the first feature map a side of about 16."""
    side = math.sqrt(profile.shape[0] * profile.shape[1])
    return 1 if side < 20 else 2 if side < 56 else 4


def _create_cpu_space(profile: DatasetProfile) -> dict[str, Parameter]:
    """Format 1 runs are compared with these domains when extended: see `StoredRun`."""
    stride, batch_size = _compute_cpu_stride(profile), profile.batch_size
    depth = _compute_depth(profile, min(stride, 2))
    is_photo, is_small = profile.fills_frame, profile.row_count < SMALL_DATASET_ROWS
    return {
        "depth": create_choice(
            depth - 1, depth, depth + 1, default=_compute_depth(profile, stride)
        ),
        "filters": create_choice(16, 24, 32, 48, 64, default=16),
        "stem": create_choice("whitening", "learned", default="whitening"),
        "kernel_size": create_choice(3, 5, default=5 if stride > 2 else 3),
        "stride": create_choice(*(s for s in (1, 2, 4) if s <= stride), default=stride),
        "stage_convolutions": create_choice(1, 2, default=2),
        "normalization": create_choice("batch", "none", default="batch"),
        "pooling": create_choice(
            "flatten", "average", "max", default="average" if is_photo else "flatten"
        ),
        "dense_units": create_choice(0, 128, 256, default=0),
        "dropout": create_range(0.0, 0.5, 0.2 if is_small and not is_photo else 0.0),
        "optimizer": create_choice("muon", "adamw", default="muon"),
        "learning_rate": create_range(2e-3, 3e-2, 0.018, log=True),
        "batch_size": create_choice(
            batch_size // 2, batch_size, batch_size * 2, default=batch_size
        ),
        "weight_decay": create_range(0.01, 1.0, 0.16 if is_small else 0.06, log=True),
        "smoothing": create_range(0.0, 0.2, 0.1),
        "shift": create_range(0.0, 0.15, 0.1 if is_photo else 0.05),
        "rotation": create_choice(0, 10, 30, default=0),
        "zoom": create_choice(0, 0.1, 0.2, default=0.1 if is_photo else 0),
        "contrast": create_choice(0, 0.2, 0.4, default=0.2 if is_photo else 0),
        "erase": create_choice(0, 0.3, 0.45, default=0 if is_photo else 0.3),
        "mix": create_range(0.0, 1.0, 0.0),
        "flip": create_choice(*FLIPS, default=profile.flip),
    }


def _create_gpu_space(profile: DatasetProfile) -> dict[str, Parameter]:
    """Few architectures, since compiling one costs as much as dozens of trials.

    Training runs for many epochs, so the defaults regularize more than on a CPU.
    """
    stride = 1 if profile.shape[0] * profile.shape[1] <= 48**2 else 2
    is_photo, is_small = profile.fills_frame, profile.row_count < SMALL_DATASET_ROWS
    fixed = {
        "depth": _compute_depth(profile, stride),
        "stem": "learned",
        "stage_convolutions": 1,
        "kernel_size": 2 * stride + 1,
        "stride": stride,
        "normalization": "batch",
        "pooling": "average" if is_photo else "flatten",
        "dense_units": 0,
        "optimizer": "muon",
        "batch_size": profile.batch_size * (4 if profile.row_count >= 8000 else 2),
    }
    return (
        _create_cpu_space(profile)
        | {name: create_choice(value, default=value) for name, value in fixed.items()}
        | {
            "filters": create_choice(32, 48, 64, *(() if is_small else (96,)), default=32),
            "residual_blocks": create_choice(0, 1, default=1),
            "learning_rate": create_range(2e-3, 3e-2, 1e-2, log=True),
            "weight_decay": create_range(0.03, 1.0, 0.3 if is_small else 0.15, log=True),
            "shift": create_range(0.0, 0.15, 0.125 if is_photo else 0.07),
            "rotation": create_choice(0, 10, 30, default=10 * (is_small or not is_photo)),
            "zoom": create_choice(0, 0.1, 0.2, default=0.2 if is_photo and is_small else 0.1),
            "contrast": create_choice(0, 0.2, 0.4, default=(0.4 if is_small else 0.2) * is_photo),
            "erase": create_choice(0, 0.3, 0.45, default=0.3),
            "mix": create_range(0.0, 1.0, (0.7 if is_small else 0.3) * is_photo),
        }
    )


def _select_cpu_defaults(
    space: dict[str, Parameter], profile: DatasetProfile, operations: float
) -> Params:
    """Return the largest model that a budget of `operations` trains well."""
    operations *= FINAL_TRAINING_FRACTION
    defaults = _select_fine_stem(space, profile, operations)
    counts = _count_affordable_examples(_replace_defaults(space, defaults), profile, operations)
    narrowest, depth = min(counts), space["depth"].default
    if (
        not profile.fills_frame
        and depth > 2
        and counts[narrowest] < min(2 * profile.row_count, 1e5)
    ):
        # Until most rows have been seen, speed gains more than depth, and so do larger updates.
        shallow = {"depth": depth - 1, "stage_convolutions": 1, "dense_units": 128}
        return shallow | {"stem": "learned", "kernel_size": 5, "learning_rate": 2e-2}
    # The best use of more operations is both a wider model and more examples.
    examples_at_48 = min(max(40 * profile.row_count, 130_000), 450_000)
    widths = [w for w, count in counts.items() if count >= examples_at_48 * (w / 48) ** 1.5]
    width = max(widths, default=narrowest)
    mix = np.interp(counts[width] / profile.row_count, MIX_EPOCHS, (0, MAX_DEFAULT_MIX))
    return defaults | {"filters": width, "mix": round(float(mix), 1)}


def _select_fine_stem(
    space: dict[str, Parameter], profile: DatasetProfile, operations: float
) -> Params:
    """Return a learned stem of stride 2 for large images, if it can train for enough epochs.

    A fixed stem of stride 4 is several times faster, but it discards fine texture.
    """
    if space["stride"].default <= 2:
        return {}
    fine: Params = {"stem": "learned", "stride": 2, "depth": _compute_depth(profile, 2)}
    fine |= {"stage_convolutions": 1, "dense_units": 128}
    fine |= {"learning_rate": 0.01, "weight_decay": 0.25}
    counts = _count_affordable_examples(_replace_defaults(space, fine), profile, operations)
    return fine if max(counts.values()) >= MIN_FINE_STEM_EPOCHS * profile.row_count else {}


def _replace_defaults(space: dict[str, Parameter], defaults: Params) -> dict[str, Parameter]:
    return space | {name: replace(space[name], default=value) for name, value in defaults.items()}


def _select_gpu_defaults(
    space: dict[str, Parameter], profile: DatasetProfile, operations: float
) -> Params:
    """Return the widest model that trains fully in a fraction of `operations`."""
    fraction = 0.25 if profile.fills_frame else 0.1  # photos gain more from the width
    counts = _count_affordable_examples(space, profile, fraction * operations)
    required = min(200 * profile.row_count, 2_000_000)
    widths = [width for width, count in counts.items() if count >= required]
    return {"filters": max(widths)} if widths else {"residual_blocks": 0}


def _count_affordable_examples(
    space: dict[str, Parameter], profile: DatasetProfile, operations: float
) -> dict[int, float]:
    """Return the number of examples that `operations` train on, for each value of `filters`."""
    params = {name: parameter.default for name, parameter in space.items()}
    domain = space["filters"].domain
    assert isinstance(domain, Choice)
    return {
        width: operations / count_training_operations(params | {"filters": width}, profile.shape)
        for width in domain.values
    }
