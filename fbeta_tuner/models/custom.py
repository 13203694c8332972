"""A custom model: a function of (params, input_shape, classes), or keras-tuner's build(hp)."""

import functools
import hashlib
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fbeta_tuner.data.profile import DatasetProfile
from fbeta_tuner.models import hypermodel
from fbeta_tuner.models.base import BuiltModel, ModelFactory, attach_declared_params
from fbeta_tuner.models.model_file import ModelFile, describe_code, import_file
from fbeta_tuner.models.param_tracking import ParamTracker
from fbeta_tuner.records import DeviceInfo
from fbeta_tuner.spaces.parameters import Parameter, Params, Space
from fbeta_tuner.tasks import create_task
from fbeta_tuner.utils.error_classification import translate_user_errors
from fbeta_tuner.utils.errors import InputError

if TYPE_CHECKING:
    import keras

    from fbeta_tuner.models.isolation import ModelIsolator

# Usual defaults suit a constant learning rate. A short, decaying schedule needs a higher peak.
INITIAL_LEARNING_RATE_FACTOR = 5
# The trainer cannot apply these to the optimizer and the loss of a compiled model.
COMPILED_PARAMS = ("optimizer", "momentum", "weight_decay", "smoothing")


@dataclass(frozen=True)
class CustomModelFactory(ModelFactory):
    """Builds a user's model. No two results share a layer, a variable or an optimizer.

    Attributes:
        code: A `ModelFile`, a function, or a keras-tuner `HyperModel` class or instance.
        input_max: The model receives pixels from 0 to this value, 1 or 255.
        overridden_names: The parameters that the config's `space` sets.
    """

    code: Any
    input_max: int = 1
    overridden_names: frozenset[str] = frozenset()

    @property
    def signature(self) -> str:
        if isinstance(self.code, ModelFile):
            name = self.code.name
            source = b"".join(self.code.sources.values()).replace(b"\r\n", b"\n")
        else:
            name = getattr(self.code, "__name__", type(self.code).__name__)
            source = describe_code(self.code).encode()
        return f"{name} (code {hashlib.sha256(source).hexdigest()[:8]}, inputs 0-{self.input_max})"

    def get_search_space(
        self, profile: DatasetProfile, seconds: float | None, device: DeviceInfo
    ) -> dict[str, Parameter]:
        """Return no parameters: they come from the config, or are declared while building."""
        return {}

    def get_initial_params(self, profile: DatasetProfile, space: Space) -> list[Params]:
        """Return the default candidate with a higher learning rate."""
        defaults = {
            name: space[name].default_value for name in ("learning_rate", "lr") if name in space
        }
        return [
            {name: INITIAL_LEARNING_RATE_FACTOR * learning_rate}
            for name, learning_rate in defaults.items()
            if isinstance(learning_rate, float)
        ]

    def register_custom_objects(self) -> None:
        if isinstance(self.code, ModelFile):
            import_file(self.code.path)

    def build_model(self, params: Params, profile: DatasetProfile) -> BuiltModel:
        """Call the user's function, and check its model against the data.

        Raises:
            InputError: The code has a programming error, or the model's input shape, input range
                or output shape does not match the data. Any other exception from the function,
                such as a `ValueError` for a kernel larger than the image, propagates unchanged.
        """
        from fbeta_tuner.models import input_range, isolation, model_io

        results: list[BuiltModel] = []

        def build() -> "keras.Model":
            results.append(self._call_function(params, profile))
            return results[-1].model

        with translate_user_errors():
            with isolation.use_fixed_seed():
                self.register_custom_objects()
            key = repr((params, profile.shape, profile.class_count))
            model = self._isolator.build_model(build, key)
            built_model = results[-1]
            assert built_model.layout is not None
            with attach_declared_params(lambda: (built_model.params, built_model.declared)):
                if not profile.is_table:
                    input_range.check_input_range(model, built_model.layout, self.input_max)
                task = create_task(profile.class_count, profile.is_multilabel)
                outputs = model_io.prepare_output(model, built_model.layout, task)
        return replace(built_model, model=model, outputs=outputs)

    @functools.cached_property
    def _isolator(self) -> "ModelIsolator":
        from fbeta_tuner.models.isolation import ModelIsolator

        return ModelIsolator()

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the isolator, which refers to the layers of this process."""
        return {name: value for name, value in vars(self).items() if name != "_isolator"}

    def _call_function(self, params: Params, profile: DatasetProfile) -> BuiltModel:
        import keras

        from fbeta_tuner.models import input_adapters, model_io

        code: Any = self.code.load_object() if isinstance(self.code, ModelFile) else self.code
        declared: dict[str, Parameter] = {}
        tracker = ParamTracker()
        if build := hypermodel.get_build_function(code):
            model, params, declared = hypermodel.build_model(
                build, params, self.overridden_names, tracker
            )
        else:
            shape = input_adapters.get_offered_shape(profile)
            model = code(tracker.track_params(params), shape, profile.class_count)
        if not isinstance(model, keras.Model):
            raise InputError(f"model: the function must return a keras.Model, not {model!r:.60}.")
        with attach_declared_params(lambda: (params, declared)):
            input_shape, adapter = input_adapters.select_adapter(model, profile, self.input_max)
            task = create_task(profile.class_count, profile.is_multilabel)
            output_width = model_io.get_output_width(model, input_shape, task)
            unread_names = tracker.get_unread_names(params) - declared.keys()
            own_learning_rate = _resolve_learning_rate(model, params, unread_names)
        return BuiltModel(
            model,
            params,
            declared,
            adapter,
            own_learning_rate=own_learning_rate,
            columns=output_width,
            layout=input_shape,
            static_params=tracker.get_read_params(params),
        )


def _resolve_learning_rate(
    model: "keras.Model", params: Params, unread_names: set[str]
) -> float | None:
    """Return `BuiltModel.own_learning_rate`.

    Raises:
        InputError: The model is compiled, and a parameter in `unread_names` would have no effect.
    """
    import keras

    if not (model.compiled and model.optimizer):
        return None
    rate = model.optimizer.learning_rate
    has_schedule = not isinstance(rate, keras.Variable)
    # A function that branches on a name or a flag may read these only in another branch.
    may_branch = any(isinstance(params[name], str | bool) for name in params.keys() - unread_names)
    ignored_names = [] if may_branch else list(COMPILED_PARAMS)
    for name in ignored_names + ["learning_rate"] * has_schedule:
        if name in unread_names:
            raise InputError(
                f"space.{name}: the model is compiled with its own optimizer and loss, and its "
                f"function does not read '{name}', so it would have no effect. Read it there, "
                "remove it from space, or return the model uncompiled."
            )
    if has_schedule or "learning_rate" in unread_names:
        return None
    return float(keras.ops.convert_to_numpy(rate))


def create_custom_object_loader(path: str | os.PathLike[str] | None) -> CustomModelFactory | None:
    """Return a factory whose only use is to register the layer classes in the file at `path`."""
    return None if path is None else CustomModelFactory(ModelFile(Path(path).absolute(), "", {}))
