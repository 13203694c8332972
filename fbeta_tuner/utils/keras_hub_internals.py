"""Every use of a private KerasHub interface. tests/models/test_pretrained.py checks each one.

Importing this module does not import KerasHub.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import keras


def get_backbone_class(preset: str) -> Any:
    """Return the class of a preset's backbone, without downloading its weights."""
    from keras_hub.src.utils import preset_utils

    return preset_utils.get_preset_loader(preset).check_backbone_class()


def read_preset_json(preset: str, file_name: str) -> dict[str, Any] | None:
    """Return the contents of a JSON file of a preset, or None if it has no such file."""
    from keras_hub.src.utils import preset_utils

    if not preset_utils.check_file_exists(preset, file_name):
        return None
    return preset_utils.load_json(preset, file_name)


def get_resampled_variables(backbone: keras.Model) -> list[keras.Variable]:
    """Return the variables that do not survive saving if they are trained.

    KerasHub saves DINOv2's position embeddings at their pretraining resolution, and interpolates
    them again on loading.
    """
    return [w for w in backbone.weights if w.name == "interpolated_position_embeddings"]
