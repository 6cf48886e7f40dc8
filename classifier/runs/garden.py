"""A `model_dir` that Model Garden has written to, and its `model.ckpt-NNNN` as our checkpoints.

Its files stay as they are, but for `params.yaml`. Weights go by the names that it records.
"""

from __future__ import annotations

import logging
import os
import re

import numpy as np

from classifier.config.dataset import PREPROCESSING_KEYS
from classifier.config.experiment import ExperimentConfig
from classifier.config.files.layers import Layer
from classifier.config.files.reading import build, text_layer
from classifier.errors import UserError
from classifier.garden.translate import translate
from classifier.runs import tensors
from classifier.runs.checkpoints import Checkpoint, DamagedCheckpoint
from classifier.runs.metadata import HostState, Metadata
from classifier.runtime.files import Files
from classifier.runtime.startup import LazyModule, tf

log = logging.getLogger(__name__)
private = LazyModule("classifier.runtime.private")
_FIRST_LAYERS = {"res2a_branch1": "resnet", "block1_conv1": "vgg", "stem_conv2d": "efficientnet"}
# Garden evaluates and exports the raw weights, so its averages count only for going on.
_COPIES = {"average": "resumed/average", "slow": "lookahead"}
# By Garden's names for its slots: the optimizers that have them, and our names.
_OPTIMIZERS = {
    (): (["sgd"], {}),
    ("momentum",): (["momentum"], {"momentum": "m"}),
    ("rms",): (["rmsprop"], {"rms": "velocity"}),
    ("momentum", "rms"): (["rmsprop"], {"rms": "velocity", "momentum": "momentum"}),
    ("m", "v"): (["adam", "adamw"], {"m": "m", "v": "v"}),
}


_PARAMS = "params.garden.yaml"


def checkpoints_in(files: Files, folder: str) -> list[str]:
    """Their prefixes, newest first."""
    matches = (re.fullmatch(r"(model\.ckpt-(\d+))\.index", name) for name in files.names(folder))
    found = sorted((int(match[2]), match[1]) for match in matches if match)
    return [f"{folder}/{name}" for _, name in reversed(found)]


def params_in(files: Files, folder: str) -> str | None:
    for path in (f"{folder}/{_PARAMS}", f"{folder}/params.yaml"):
        if files.exists(path) and re.search(rb"(?m)^model_name:", files.read(path)):
            return path
    return None


def is_model_dir(files: Files, folder: str) -> bool:
    return bool(checkpoints_in(files, folder) or params_in(files, folder))


def keep_params(files: Files, folder: str) -> None:
    """Before ours takes its name."""
    if params_in(files, folder) == (path := f"{folder}/params.yaml"):
        files.write(f"{folder}/{_PARAMS}", files.read(path))


def find(files: Files, path: str) -> Checkpoint | None:
    """From a checkpoint's prefix or one of its files, a `model_dir`, or a Keras SavedModel."""
    stem = re.sub(r"\.(index|data-\d+-of-\d+)$", "", path)
    if files.exists(f"{stem}.index"):
        return read(files, stem)
    if files.exists(f"{path}/keras_metadata.pb"):
        return read(files, f"{path}/variables/variables")
    return newest(files, path)


def newest(files: Files, folder: str) -> Checkpoint | None:
    prefixes = checkpoints_in(files, folder)
    for prefix in prefixes:
        try:
            return read(files, prefix)
        except DamagedCheckpoint as damage:
            if prefix == prefixes[-1]:
                raise
            log.warning(f"{prefix} is not used: {damage.fault}.")
    return None


def read(files: Files, prefix: str) -> Checkpoint:
    try:
        weights, slots, updates = _variables(prefix)
    except (tf.errors.OpError, IndexError, ValueError, RuntimeError):
        raise DamagedCheckpoint(prefix, "it is cut off or altered") from None
    kind = next((k for layer, k in _FIRST_LAYERS.items() if f"{layer}/kernel" in weights), None)
    own_slots = tuple(sorted({slot for _, slot in slots} - set(_COPIES)))
    if kind is None or own_slots not in _OPTIMIZERS:
        raise UserError(f"{prefix}: is not Model Garden's ResNet, EfficientNet or VGG.")
    rename = _resnet_name if kind == "resnet" else str
    optimizers, slot_names = _OPTIMIZERS[own_slots]
    state = {f"model/{rename(name)}": value for name, value in weights.items()}
    for (name, slot), value in slots.items():
        if slot in _COPIES:
            state[f"{_COPIES[slot]}/{rename(name)}"] = value
        else:
            state[f"optimizer/{rename(name)}/{slot_names[slot]}"] = value
    encoded = tensors.encode(state | {"optimizer/updates": np.array(updates, np.int64)})
    number = re.search(r"\d+$", prefix)
    config = _experiment(files, os.path.dirname(prefix), kind)
    model = {"name": config.model.name, "model_params": config.model.model_params}
    keys = {key: getattr(config.train_dataset, key) for key in PREPROCESSING_KEYS}
    metadata = Metadata(
        updates, int(number[0]) if number else None, optimizers, model, keys, HostState(updates)
    )
    return Checkpoint(prefix, metadata, encoded)


def _variables(prefix: str) -> tuple[tensors.Tensors, dict[tuple[str, str], np.ndarray], int]:
    """The weights by name, the slots by their weight's name and their own, and the updates."""
    reader = tf.compat.v1.train.NewCheckpointReader(prefix)
    nodes = private.object_graph(reader).nodes
    stored = {i: node.attributes[0] for i, node in enumerate(nodes) if node.attributes}
    weights = {
        variable.full_name: reader.get_tensor(variable.checkpoint_key)
        for variable in stored.values()
        if re.match(r"layer_with_weights-\d+/\w+/\.ATTRIBUTES", variable.checkpoint_key)
    }
    slots = {
        (stored[slot.original_variable_node_id].full_name, slot.slot_name): reader.get_tensor(
            stored[slot.slot_variable_node_id].checkpoint_key
        )
        for node in nodes
        for slot in node.slot_variables
    }
    counts = [key for key in reader.get_variable_to_shape_map() if "/iter/.ATTRIBUTES" in key]
    return weights, slots, max((int(reader.get_tensor(key)) for key in counts), default=0)


def _resnet_name(name: str) -> str:
    layer, _, weight = name.partition("/")
    if not (match := re.fullmatch(r"(res|bn)(\d)([a-z])_branch(1|2a|2b|2c)", layer)):
        return f"{ {'bn_conv1': 'bn1', 'fc1000': 'logits'}.get(layer, layer) }/{weight}"
    is_norm, block = match[1] == "bn", f"layer{int(match[2]) - 1}.{ord(match[3]) - ord('a')}"
    if match[4] == "1":
        return f"{block}.downsample.{int(is_norm)}/{weight}"
    return f"{block}.{'bn' if is_norm else 'conv'}{'abc'.index(match[4][1]) + 1}/{weight}"


def _experiment(files: Files, folder: str, kind: str) -> ExperimentConfig:
    """Its model and preprocessing: by the `params.yaml` beside it, or else Garden's defaults."""
    config = build(translate([Layer()], kind))
    if path := params_in(files, folder):
        try:
            config = build(translate([text_layer(files.read(path), path)], kind, is_quiet=True))
        except UserError as error:
            log.warning(f"Model Garden's defaults are assumed for this checkpoint: {error}")
    return config
