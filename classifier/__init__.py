"""Trains an image classifier from one function call or one YAML file.

The names in `__all__` are the whole public interface. Each name is imported on first use, so that
reading a config never imports TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from classifier.config.experiment import ExperimentConfig
    from classifier.evaluation.evaluate import evaluate
    from classifier.loading import load_config
    from classifier.serving.export import export
    from classifier.serving.predictor import Predictor
    from classifier.training.trainer import train_and_eval
    from classifier.workflows.auto.command import auto
    from classifier.workflows.compare.command import compare
    from classifier.workflows.sweep.command import sweep

__all__ = [
    "ExperimentConfig",
    "Predictor",
    "auto",
    "compare",
    "evaluate",
    "export",
    "load_config",
    "sweep",
    "train_and_eval",
]

_MODULES = {
    "ExperimentConfig": "config.experiment",
    "load_config": "loading",
    "train_and_eval": "training.trainer",
    "auto": "workflows.auto.command",
    "sweep": "workflows.sweep.command",
    "compare": "workflows.compare.command",
    "evaluate": "evaluation.evaluate",
    "export": "serving.export",
    "Predictor": "serving.predictor",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'classifier' has no attribute {name!r}")
    if name not in ("ExperimentConfig", "load_config"):
        startup = importlib.import_module("classifier.runtime.startup")
        if name in ("Predictor", "compare", "evaluate"):  # These import TensorFlow only if needed.
            startup.prepare_environment()
        else:
            startup.import_tensorflow()
    return getattr(importlib.import_module(f"classifier.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
