"""The ways of opening a model that need TensorFlow."""

import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from classifier.config.experiment import ExperimentConfig
from classifier.config.model import FAMILIES
from classifier.data.images.rasters import PixelOptions
from classifier.errors import UserError
from classifier.evaluation.decisions import Decisions
from classifier.evaluation.evaluate import decisions_of
from classifier.evaluation.shipped import model_warnings
from classifier.models import hub
from classifier.planning import pretrained
from classifier.planning.plan import task_of
from classifier.runs.checkpoints import check_format
from classifier.runs.directory import RunDirectory, open_saved
from classifier.runs.spec import Origin, RunSpec
from classifier.runtime import hardware
from classifier.runtime.devices.strategy import one_device
from classifier.runtime.settings import exact_float32
from classifier.serving.destination import Destination
from classifier.serving.direct import task_of_export
from classifier.serving.opening import Opened
from classifier.serving.served import ServedModel
from classifier.tasks.base import make_task

log = logging.getLogger(__name__)


def of_run(run: RunDirectory) -> Opened:
    one_device()
    spec, chosen = open_saved(run)
    decisions = decisions_of(run, spec, chosen)
    for warning in model_warnings(spec, decisions.task):
        log.warning(warning)
    return _of(ServedModel(spec, chosen, decisions))._replace(run=run)


def of_published(name: str) -> Opened:
    if not (hub.is_hub_name(name) or hub.is_model_folder(name)):
        raise UserError(f"{name}: is no run and no SavedModel. Name a model_dir, or its export/.")
    one_device()
    found = pretrained.published(name)
    spec = pretrained.spec_as_published(found)
    refusal = (
        f"{found.path}: has no classes of its own. Train it on yours: classifier auto DATA "
        f"--set model.pretrained={found.path}"
    )
    opened = _of(ServedModel(spec, found, Decisions(task_of(spec))))
    return opened if "logits/bias" in found.weights else opened._replace(refusal=refusal)


def of_export(export: Destination, shown: str) -> Opened:
    one_device()
    while True:
        about = export.about()
        check_format(about.get("format"), shown)
        try:
            model = tf.saved_model.load(export.folder) if about else None
        except Exception:  # of as many kinds as there are files in it
            model = None
        if about == export.about():  # else another export has replaced it meanwhile
            break
    if model is None:
        raise UserError(
            f"{shown}: is damaged, or not one of our exports. Export it again, to a new folder."
        )
    served = functools.cache(lambda: rebuilt(about, getattr(model, "weights", {}), shown))
    return Opened(
        make_task(about.get("task", "multiclass"), about["class_names"]),
        PixelOptions.stored(about.get("preprocessing", {})),
        _in_numpy(lambda files: model.signatures["serving_default"](image_bytes=files)),
        lambda: _of(served()).features(),
        served,
    )


def rebuilt(about: dict[str, Any], weights: Mapping[str, Any], shown: str) -> ServedModel:
    """Only a built-in family: an export never makes us import its author's code."""
    if "dataset" not in about or about["model"] not in FAMILIES:
        raise UserError(
            f"{shown}: has no features or heatmaps, since it is an older export, or one of your "
            "own model function. Name its run."
        )
    one_device()
    section = {"name": about["model"], "model_params": about["model_params"]}
    config = ExperimentConfig.parse(
        {"task": about["task"], "model": section, "train_dataset": about["dataset"]}
    )
    spec = RunSpec.without_training(
        config, about["class_names"], label_statistics=about["label_statistics"]
    )
    arrays = {name: np.asarray(weight) for name, weight in weights.items()}
    source = pretrained.Pretrained(shown, Origin("", {}, {}), arrays)
    return ServedModel(spec, source, Decisions(task_of_export(about)))


def _of(served: ServedModel) -> Opened:
    direct = None if hardware.local_gpus() else served.direct

    def features() -> Callable[[list[bytes]], np.ndarray]:
        if served.network.features is None:
            raise UserError(
                "model.name: has no features. That takes a graph that ends in a dense layer."
            )
        return direct.features if direct else _in_numpy(served.serve_features)

    outputs = direct.outputs if direct else _in_numpy(served.serve_bytes)
    return Opened(
        served.task, served.preprocessing.pixel_options, outputs, features, lambda: served
    )


def _in_numpy(function: Callable[[tf.Tensor], Any]) -> Callable[[list[bytes]], Any]:
    @exact_float32()
    def call(files: list[bytes]) -> Any:
        return tf.nest.map_structure(lambda x: x.numpy(), function(tf.constant(files)))

    return call
