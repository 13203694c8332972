"""Pick a Keras classifier by F-beta.

The names load on first use, so that the command line starts without Keras.
"""

import importlib
from typing import TYPE_CHECKING, Any

import wrapt

if TYPE_CHECKING:
    from keras_tuner import HyperModel, HyperParameters, Objective

    from fbeta_tuner.api.label_audit import audit
    from fbeta_tuner.api.tuning import tune
    from fbeta_tuner.integrations.keras_tuner import (
        BayesianOptimization,
        GridSearch,
        Hyperband,
        RandomSearch,
    )
    from fbeta_tuner.integrations.optuna import FBetaPruningCallback
    from fbeta_tuner.metrics.decision import DecisionRule
    from fbeta_tuner.metrics.keras_metrics import FBeta, batch_fbeta
    from fbeta_tuner.metrics.rule_fitting import fit_decision_rule
    from fbeta_tuner.results.decide import decide
    from fbeta_tuner.results.export import export
    from fbeta_tuner.results.new_data_evaluation import evaluate
    from fbeta_tuner.results.report.html import write_report
    from fbeta_tuner.results.run import Run, load_best, open_run
    from fbeta_tuner.results.verification import verify
    from fbeta_tuner.utils.errors import InputError, RunError

__all__ = [
    "BayesianOptimization",
    "DecisionRule",
    "FBeta",
    "FBetaPruningCallback",
    "GridSearch",
    "HyperModel",
    "HyperParameters",
    "Hyperband",
    "InputError",
    "Objective",
    "RandomSearch",
    "Run",
    "RunError",
    "audit",
    "batch_fbeta",
    "decide",
    "evaluate",
    "export",
    "fit_decision_rule",
    "load_best",
    "open_run",
    "tune",
    "verify",
    "write_report",
]
_MODULES = {
    "utils.errors": ("InputError", "RunError"),
    "metrics.decision": ("DecisionRule",),
    "metrics.rule_fitting": ("fit_decision_rule",),
    "metrics.keras_metrics": ("FBeta", "batch_fbeta"),
    "results.decide": ("decide",),
    "results.export": ("export",),
    "results.new_data_evaluation": ("evaluate",),
    "api.label_audit": ("audit",),
    "results.report.html": ("write_report",),
    "results.run": ("Run", "load_best", "open_run"),
    "results.verification": ("verify",),
    "api.tuning": ("tune",),
    "integrations.keras_tuner": ("BayesianOptimization", "GridSearch", "Hyperband", "RandomSearch"),
    "integrations.optuna": ("FBetaPruningCallback",),
}
# keras-tuner's own classes, so that `import fbeta_tuner as kt` can replace its import.
_KERAS_TUNER_NAMES = (
    *("HyperModel", "HyperParameters", "Objective", "Oracle", "SklearnTuner", "Tuner"),
    *("applications", "engine", "errors", "oracles", "synchronized"),
)


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    if name in _KERAS_TUNER_NAMES:
        return getattr(importlib.import_module("keras_tuner"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


def _register_metrics(keras: Any) -> None:
    importlib.import_module(f"{__name__}.metrics.keras_metrics")


# Importing the package is enough to load a model compiled with its metrics, before Keras or after.
wrapt.register_post_import_hook(_register_metrics, "keras")
