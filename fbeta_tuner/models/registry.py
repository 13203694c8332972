"""From the `model` setting to a model factory."""

from pathlib import Path
from typing import Any

from fbeta_tuner.config.schema import Config
from fbeta_tuner.models import pretrained
from fbeta_tuner.models.base import ModelFactory
from fbeta_tuner.models.cnn import CnnFactory
from fbeta_tuner.models.custom import CustomModelFactory, ModelFile
from fbeta_tuner.models.mlp import MlpFactory
from fbeta_tuner.spaces import builtin
from fbeta_tuner.utils.errors import InputError, require_extra


def create_model_factory(config: Config, model: Any = None) -> ModelFactory:
    """Return the factory that `config.model` names, with every check that needs no Keras.

    Args:
        config: The settings.
        model: A function or HyperModel passed from Python, if any.

    Raises:
        InputError: If the model is unknown, its file is unreadable, or its extra is missing.
    """
    if config.model == "cnn":
        return CnnFactory()
    if config.model == "mlp":
        return MlpFactory()
    if builtin.is_custom_model(config.model):
        if config.model == builtin.FROM_PYTHON and model is None:
            raise InputError(
                "model: this search was given its model from Python. Pass model= again."
            )
        code = ModelFile.read(config.model) if model is None else model
        return CustomModelFactory(code, config.data.input_max, frozenset(config.space))
    _check_directory(config.model)
    if not set(config.model) & set("/_"):
        raise InputError(
            f"model: '{config.model}' is not cnn, mlp, my_models.py:build, or a backbone such "
            "as facebook/dinov2-small."
        )
    require_extra(
        "pretrained", f"The backbone {config.model}", "keras_hub", "huggingface_hub", "safetensors"
    )
    size = config.data.size or (pretrained.DEFAULT_INPUT_SIDE, pretrained.DEFAULT_INPUT_SIDE)
    return pretrained.PretrainedFactory(config.model, size)


def _check_directory(model: str) -> None:
    """Refuse a local path that is not a preset, which would be taken for a Hugging Face id."""
    path = Path(model)
    run_directory = path.parent if path.is_file() else path
    if (run_directory / "state.db").is_file() and (path.is_dir() or path.suffix == ".keras"):
        raise InputError(
            f"model: '{model}' is the result of an earlier run, not a model definition. To start "
            f"from that run, set search.warm_start: {run_directory}."
        )
    if path.is_file():
        raise InputError(
            f"model: '{model}' is a file, not a preset directory. To train a saved Keras model, "
            "return it from a function, and name that as my_models.py:build."
        )
    if path.is_dir() and "/" in model and not (path / "config.json").is_file():
        raise InputError(f"model: the directory '{model}' has no config.json, so it is no preset.")
