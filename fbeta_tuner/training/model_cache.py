"""A worker's device data and compiled models, kept from one job to the next."""

import functools
import json
import sys
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace

import keras

from fbeta_tuner.models.base import BuiltModel, TrialError, attach_declared_params
from fbeta_tuner.spaces.parameters import Params
from fbeta_tuner.training import backends
from fbeta_tuner.training.batches import DeviceInputs
from fbeta_tuner.training.compiled_model import CompiledModel
from fbeta_tuner.training.config import TrainingConfig
from fbeta_tuner.training.inference import use_dtype_policy
from fbeta_tuner.training.messages import TrainingContext, TrainingRequest
from fbeta_tuner.utils.error_classification import is_out_of_memory, translate_user_errors

MAX_CACHED_MODELS = 12
MAX_CACHED_WEIGHTS = 60_000_000  # each takes about 32 bytes, with its optimizer state and copies
MAX_BACKGROUND_COMPILATIONS = 2
# Tracing in the background holds the GIL, which the training loop needs between its calls.
GIL_SWITCH_SECONDS = 0.0002

_cache: "ModelCache | None" = None


class ModelCache:
    """The compiled models of one search, evicted in least-recently-used order."""

    def __init__(self, context: TrainingContext) -> None:
        self.context_key = _create_context_key(context)
        self._context = context
        self._inputs: dict[bool, DeviceInputs] = {}
        self._models: OrderedDict[str, CompiledModel] = OrderedDict()
        self._pending: dict[str, Future[CompiledModel]] = {}
        self._executor = ThreadPoolExecutor(MAX_BACKGROUND_COMPILATIONS)

    def get_model(self, request: TrainingRequest) -> tuple[CompiledModel, BuiltModel, bool]:
        """Return the compiled model for `request`, its parameters, and whether it was cached."""
        self._collect_finished()
        context, params = self._context, request.params
        key = context.model.get_compile_key(params)
        if key is None:
            return _call_with_fallbacks(
                context, functools.partial(self._get_custom_model, request), can_run_eagerly=True
            )
        is_cached = key in self._models
        if is_cached:
            model = self._models[key]
        elif (future := self._pending.pop(key, None)) and not (
            future.cancel() or future.exception()
        ):
            model = future.result()
        else:
            model = _compile_shared_model(context, params, self._get_inputs(params))
        self._add_model(key, model)
        return model, replace(model.built_model, params=params), is_cached

    def precompile_models(self, candidates: Iterable[Params]) -> None:
        """Start compiling `candidates` in threads. Keras's global state is thread-local."""
        for params in candidates:
            key = self._context.model.get_compile_key(params)
            if key is not None and key not in self._models and key not in self._pending:
                sys.setswitchinterval(GIL_SWITCH_SECONDS)
                self._pending[key] = self._executor.submit(
                    _compile_shared_model, self._context, params, self._get_inputs(params)
                )

    def get_compile_keys(self) -> frozenset[str]:
        """Return the keys that are compiled, or whose background compilation has failed."""
        self._collect_finished()
        failed_keys = [key for key, future in self._pending.items() if future.done()]
        compiled_keys = [key for key, model in self._models.items() if model.is_shared]
        return frozenset([*failed_keys, *compiled_keys])

    def clear_models(self) -> None:
        """Release the memory of all models."""
        self._models.clear()
        self._pending = {
            key: future
            for key, future in self._pending.items()
            if not (future.cancel() or future.done())
        }

    def _get_custom_model(
        self, request: TrainingRequest, is_eager: bool
    ) -> tuple[CompiledModel, BuiltModel, bool]:
        """Build the model, which alone gives its initial weights, and compile it if it is new."""
        context = self._context
        keras.utils.set_random_seed(request.seed)
        built_model = _build_model(context, request.params)
        with (
            attach_declared_params(lambda: (built_model.params, built_model.declared)),
            translate_user_errors() if built_model.layout else nullcontext(),
        ):
            key = _create_custom_key(context, built_model)
            is_cached = key in self._models
            if is_cached:
                model = self._models[key]
                model.copy_initial_weights(built_model)
            else:
                inputs = self._get_inputs(built_model.params)
                model = CompiledModel(context, built_model, inputs, is_eager)
            # Custom code may use a global generator, which tracing has advanced. Seeding it
            # discards TensorFlow's kernels, so even a cached model is warmed up again.
            keras.utils.set_random_seed(request.seed)
            model.warm_up()
        self._add_model(key, model)
        return model, built_model, is_cached

    def _collect_finished(self) -> None:
        """Add what compiled in the background. A failure recurs in the job that needs the model."""
        for key, future in list(self._pending.items()):
            if future.done() and future.exception() is None:
                self._add_model(key, self._pending.pop(key).result())

    def _add_model(self, key: str, model: CompiledModel) -> None:
        self._models[key] = model
        self._models.move_to_end(key)
        while len(self._models) > 1 and (
            len(self._models) > MAX_CACHED_MODELS
            or sum(model.parameter_count for model in self._models.values()) > MAX_CACHED_WEIGHTS
        ):
            self._models.popitem(last=False)

    def _get_inputs(self, params: Params) -> DeviceInputs:
        uses_features = self._context.model.uses_features(params)
        if uses_features not in self._inputs:
            self._inputs[uses_features] = DeviceInputs(self._context.get_inputs(params))
        return self._inputs[uses_features]


def get_model_cache(context: TrainingContext) -> ModelCache:
    """Return this process's cache, which is replaced when a job of another search arrives."""
    global _cache
    if _cache is None or _cache.context_key != _create_context_key(context):
        _cache = ModelCache(context)
    return _cache


def _create_context_key(context: TrainingContext) -> Hashable:
    """Identify what the cached data and models depend on. Each job has its own copy of it."""
    paths = [view.path for view in (context.inputs, context.features) if view is not None]
    settings = (context.profile, context.float32, context.max_parameters, context.max_latency_ms)
    return (context.search_id, *paths, *settings)


def _create_custom_key(context: TrainingContext, built_model: BuiltModel) -> str:
    config = TrainingConfig.from_params(built_model, context.profile)
    params = built_model.params if built_model.static_params is None else built_model.static_params
    parts = [params, config.optimizer, config.batch_size, any(config.augmentation)]
    return json.dumps(parts, sort_keys=True, default=repr)


def _compile_shared_model(
    context: TrainingContext, params: Params, inputs: DeviceInputs
) -> CompiledModel:
    def compile_model(is_eager: bool) -> CompiledModel:
        model = CompiledModel(context, _build_model(context, params), inputs)
        model.warm_up()
        return model

    return _call_with_fallbacks(context, compile_model)


def _call_with_fallbacks[T](
    context: TrainingContext, compile_model: Callable[[bool], T], can_run_eagerly: bool = False
) -> T:
    """Call `compile_model(is_eager)` in bfloat16 if possible, else in float32, else eagerly.

    Some operations exist only in float32, and custom code may not be traceable. An error that has
    neither cause recurs in the last attempt, which raises it.
    """
    use_bfloat16 = backends.has_bfloat16() and not context.float32
    attempts = [(True, False)] * use_bfloat16 + [(False, False)] + [(False, True)] * can_run_eagerly
    for attempt, (bfloat16, is_eager) in enumerate(attempts, 1):
        try:
            with use_dtype_policy(bfloat16):
                return compile_model(is_eager)
        except Exception as error:
            if attempt == len(attempts) or isinstance(error, TrialError) or is_out_of_memory(error):
                raise
    raise AssertionError("the last attempt returns or raises")


def _build_model(context: TrainingContext, params: Params) -> BuiltModel:
    return backends.get_backend().build_model(
        lambda: context.model.build_model(params, context.profile)
    )
