"""A pretrained KerasHub backbone with a small classification head."""

from __future__ import annotations

import inspect
import os
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fbeta_tuner.data.profile import DatasetProfile
from fbeta_tuner.models.base import (
    BuiltModel,
    ModelFactory,
    create_choice,
    create_range,
    get_balance_space,
    remove_tensor_params,
)
from fbeta_tuner.records import DeviceInfo
from fbeta_tuner.spaces.parameters import Parameter, Params, Space
from fbeta_tuner.tasks.base import Tensor
from fbeta_tuner.utils import keras_hub_internals, keras_internals
from fbeta_tuner.utils.error_classification import is_out_of_memory
from fbeta_tuner.utils.errors import InputError

if TYPE_CHECKING:
    import keras

type ChannelValues = float | list[float]

DEFAULT_INPUT_SIDE = 224
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BACKBONE_LEARNING_RATE_SCALE = 0.01  # the head's learning rate would erase pretrained weights
MAX_DROPOUT = 0.99  # Keras rejects a rate of 1
# Earlier stages keep the texture and color that the last one discards, and cost no extra pass.
INTERMEDIATE_DEPTHS = (2 / 3, 5 / 6)
FIXED_SIZE_BACKBONES = ("ViTBackbone", "DeiTBackbone")  # their position embeddings have one size
SUPPORTED_FAMILIES = (
    "ResNet, DenseNet, EfficientNet, MobileNet, HGNetV2 and VGG from timm (such as "
    "timm/resnet50.a1_in1k), and DINOv2, ViT, DeiT and Swin from Transformers"
)


@dataclass(frozen=True)
class PretrainedFactory(ModelFactory):
    """Builds a head on cached backbone features or, with `finetune`, on the trainable backbone.

    Attributes:
        name: A KerasHub preset, a Hugging Face id or a preset directory.
        size: The height and width of the backbone's input.
    """

    name: str
    size: tuple[int, int] = (DEFAULT_INPUT_SIDE, DEFAULT_INPUT_SIDE)

    @property
    def signature(self) -> str:
        if not os.path.isdir(self.name):
            return f"{self.name} at {self.size}"
        files = sorted((f.name, f.stat().st_size, f.stat().st_mtime) for f in os.scandir(self.name))
        return f"{os.path.basename(self.name)} at {self.size} {files}"

    def get_search_space(
        self, profile: DatasetProfile, seconds: float | None, device: DeviceInfo
    ) -> dict[str, Parameter]:
        batch_size = profile.batch_size
        return {
            "finetune": create_choice(False, default=False),
            "intermediate_features": create_choice(True, default=True),
            "dense_units": create_choice(0, 256, 512, 1024, default=512),
            "dropout": create_range(0.0, 0.7, 0.3),
            "optimizer": create_choice("adamw", default="adamw"),
            "learning_rate": create_range(3e-4, 2e-2, 3e-3, log=True),
            "batch_size": create_choice(
                batch_size // 2, batch_size, batch_size * 2, default=batch_size
            ),
            "weight_decay": create_range(0.01, 3.0, 0.3, log=True),
            "smoothing": create_range(0.0, 0.2, 0.1),
            "flip": create_choice("horizontal", default="horizontal", finetune=(True,)),
            "shift": create_choice(0.05, default=0.05, finetune=(True,)),
        } | get_balance_space(profile)

    def get_initial_params(self, profile: DatasetProfile, space: Space) -> list[Params]:
        return [{"dense_units": 0}, {"dropout": 0.5, "dense_units": 1024}, {"finetune": True}]

    def uses_features(self, params: Params) -> bool:
        return not params["finetune"]

    def get_static_params(self, params: Params) -> Params:
        return remove_tensor_params(params)

    def build_model(self, params: Params, profile: DatasetProfile) -> BuiltModel:
        """Return the head, whose input is features unless `params["finetune"]` is true."""
        import keras
        from keras import layers

        learning_rate_scales = []
        if params["finetune"]:
            backbone = self.build_backbone(profile)
            for layer in keras_internals.flatten_layers(backbone):
                if isinstance(layer, layers.BatchNormalization):
                    layer.trainable = False  # small batches would replace pretrained statistics
            for variable in keras_hub_internals.get_resampled_variables(backbone):
                variable.trainable = False
            learning_rate_scales = [
                (variable, BACKBONE_LEARNING_RATE_SCALE) for variable in backbone.trainable_weights
            ]
            inputs = keras.Input(profile.shape)
            x = backbone(inputs)
        else:
            inputs = x = keras.Input((profile.feature_count,))
        if not params.get("intermediate_features"):
            x = x[:, : self.build_backbone(profile).get_layer("final_features").output.shape[1]]
        dropout_rate = min(params["dropout"], MAX_DROPOUT)
        dropout_layers = [layers.Dropout(dropout_rate)]
        x = layers.BatchNormalization(momentum=0.8, center=False, scale=False)(x)
        x = dropout_layers[0](x)
        if params["dense_units"]:
            dropout_layers.append(layers.Dropout(dropout_rate))
            x = dropout_layers[1](layers.Dense(params["dense_units"], activation="relu")(x))
        logits = layers.Dense(profile.class_count, dtype="float32", kernel_initializer="zeros")(x)
        return BuiltModel(
            keras.Model(inputs, logits),
            params,
            learning_rate_scales=learning_rate_scales,
            dropout_layers=dropout_layers,
        )

    def build_backbone(self, profile: DatasetProfile) -> keras.Model:
        """Return a model from normalized pixels (0 to 255) to one feature vector per image.

        Raises:
            InputError: KerasHub cannot load `name` as an image backbone.
        """
        import keras
        from keras import layers

        backbone, scale, offset = self._load_preset()
        x = pixels = keras.Input(profile.shape)
        if profile.shape[2] == 1:
            x = layers.Concatenate()([x, x, x])
        size = tuple(keras.tree.flatten(backbone.input)[0].shape[1:3])
        if profile.shape[:2] != size:
            x = layers.Resizing(*size)(x)
        x = layers.Rescaling(scale, offset)(x)
        stages = keras.Model(backbone.inputs[0], _list_stage_outputs(backbone), name="stages")
        final, *earlier = map(_pool_features, keras.tree.flatten(stages(x)))
        final = layers.Identity(name="final_features")(final)
        features = layers.Concatenate()([final, *earlier]) if earlier else final
        return keras.Model(pixels, features, name="backbone")

    def _load_preset(self) -> tuple[keras.Model, ChannelValues, ChannelValues]:
        """Return the backbone, and the scale and offset that it expects of pixels."""
        is_hub_id = "/" in self.name and "://" not in self.name and not os.path.isdir(self.name)
        preset = f"hf://{self.name}" if is_hub_id else self.name
        try:
            backbone_class = keras_hub_internals.get_backbone_class(preset)
            arguments = inspect.signature(backbone_class).parameters
            names = [name for name in ("image_shape", "input_shape") if name in arguments]
            if not names:
                raise ValueError(f"{backbone_class.__name__} takes no image_shape")
            is_fixed = backbone_class.__name__ in FIXED_SIZE_BACKBONES
            shape = {} if is_fixed else {names[0]: (*self.size, 3)}
            backbone = backbone_class.from_preset(preset, **shape)
            return backbone, *_read_preprocessing(preset)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise InputError(
                f"model: '{self.name}' is not cnn, a file.py:function, or a backbone that KerasHub "
                f"could load. It converts {SUPPORTED_FAMILIES}. "
                f"{type(error).__name__}: {str(error).strip():.300}"
            ) from error


def _list_stage_outputs(backbone: keras.Model) -> list[Tensor]:
    """Return the final output, then those of the stages at `INTERMEDIATE_DEPTHS`."""
    if isinstance(backbone.output, dict):
        stages = sorted(backbone.output.values(), key=lambda x: (-x.shape[1], x.shape[-1]))
        final = stages[-1]
    else:
        final, stages = backbone.output, list(getattr(backbone, "pyramid_outputs", {}).values())
    last = len(stages) - 1
    indices = {round(depth * last) for depth in INTERMEDIATE_DEPTHS}
    return [final, *(stages[index] for index in sorted(indices) if 0 <= index < last)]


def _pool_features(x: Tensor) -> Tensor:
    """Average a feature map or a transformer's tokens, and keep its class token if it has one."""
    from keras import layers

    if len(x.shape) != 3:
        return layers.GlobalAveragePooling2D()(x) if len(x.shape) == 4 else x
    class_token = layers.Flatten()(layers.Cropping1D((0, x.shape[1] - 1))(x))
    return layers.Concatenate()([class_token, layers.GlobalAveragePooling1D()(x)])


def _read_preprocessing(preset: str) -> tuple[ChannelValues, ChannelValues]:
    """Return a preset's pixel scale and offset. The default is ImageNet normalization."""
    import keras_hub

    # KerasHub reads its own settings and timm's, but not those of Transformers.
    settings = keras_hub_internals.read_preset_json(preset, "preprocessor_config.json")
    if settings is None:
        settings = {}
        with suppress(FileNotFoundError):  # a backbone saved without its image converter
            if converter := keras_hub.layers.ImageConverter.from_preset(preset):
                return converter.scale or 1.0, converter.offset or 0.0
    mean, std = settings.get("image_mean", IMAGENET_MEAN), settings.get("image_std", IMAGENET_STD)
    return [1 / 255 / s for s in std], [-m / s for m, s in zip(mean, std, strict=True)]
