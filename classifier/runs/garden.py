"""Reads a `model_dir` that Model Garden wrote, and converts its `model.ckpt-NNNN` checkpoints.

Model Garden's files are left unchanged, except for `params.yaml`. Weights are identified by the
names that its checkpoints record.
"""

from __future__ import annotations

import logging
import os
import re
from typing import NamedTuple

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
_ARCHITECTURE_BY_LAYER = {
    "res2a_branch1": "resnet",
    "block1_conv1": "vgg",
    "stem_conv2d": "efficientnet",
}
# Model Garden evaluates and exports the raw weights, so its averages are used only for resuming.
_SHADOW_PREFIXES = {"average": "resumed/average", "slow": "lookahead"}
# Maps Model Garden's slot names to the optimizers that have such slots, and to their names here.
_OPTIMIZERS_BY_SLOTS = {
    (): (["sgd"], {}),
    ("momentum",): (["momentum"], {"momentum": "m"}),
    ("rms",): (["rmsprop"], {"rms": "velocity"}),
    ("momentum", "rms"): (["rmsprop"], {"rms": "velocity", "momentum": "momentum"}),
    ("m", "v"): (["adam", "adamw"], {"m": "m", "v": "v"}),
}


_PARAMS_BACKUP = "params.garden.yaml"


class _Variables(NamedTuple):
    """Holds the contents of a Model Garden checkpoint."""

    weights: tensors.Tensors
    slots: dict[tuple[str, str], np.ndarray]  # keyed by the weight's name and the slot's name
    updates: int  # the optimizer's iteration count


def checkpoints_in(files: Files, folder: str) -> list[str]:
    """Returns the path prefixes of the folder's Model Garden checkpoints, newest first."""
    matches = (re.fullmatch(r"(model\.ckpt-(\d+))\.index", name) for name in files.names(folder))
    numbered = sorted((int(match[2]), match[1]) for match in matches if match)
    return [f"{folder}/{name}" for _, name in reversed(numbered)]


def params_in(files: Files, folder: str) -> str | None:
    """Returns the path of the config that Model Garden saved in the folder, or None."""
    for path in (f"{folder}/{_PARAMS_BACKUP}", f"{folder}/params.yaml"):
        if files.exists(path) and re.search(rb"(?m)^model_name:", files.read(path)):
            return path
    return None


def is_model_dir(files: Files, folder: str) -> bool:
    return bool(checkpoints_in(files, folder) or params_in(files, folder))


def keep_params(files: Files, folder: str) -> None:
    """Backs up Model Garden's `params.yaml`, before a run writes its own file of that name."""
    path = f"{folder}/params.yaml"
    if params_in(files, folder) == path:
        files.write(f"{folder}/{_PARAMS_BACKUP}", files.read(path))


def find(files: Files, path: str) -> Checkpoint | None:
    """Reads the Model Garden checkpoint at a path, or returns None if there is none.

    The path is a checkpoint's prefix, one of its files, a `model_dir`, or a Keras SavedModel.
    """
    stem = re.sub(r"\.(index|data-\d+-of-\d+)$", "", path)
    if files.exists(f"{stem}.index"):
        return read(files, stem)
    if files.exists(f"{path}/keras_metadata.pb"):
        return read(files, f"{path}/variables/variables")
    return newest(files, path)


def newest(files: Files, folder: str) -> Checkpoint | None:
    """Reads the folder's newest intact Model Garden checkpoint, or returns None if it has none."""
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
    """Reads a Model Garden checkpoint, and converts its weights and optimizer state."""
    folder, stem = os.path.split(prefix)
    names = [name for name in files.names(folder) if name.startswith(f"{stem}.")]
    with files.read_by_tensorflow(prefix, names) as readable:
        try:
            weights, slots, updates = _read_variables(readable)
        except (tf.errors.OpError, IndexError, ValueError, RuntimeError):
            raise DamagedCheckpoint(prefix, "it is cut off or altered") from None
    architecture = next(
        (name for layer, name in _ARCHITECTURE_BY_LAYER.items() if f"{layer}/kernel" in weights),
        None,
    )
    optimizer_slots = tuple(sorted({slot for _, slot in slots} - set(_SHADOW_PREFIXES)))
    if architecture is None or optimizer_slots not in _OPTIMIZERS_BY_SLOTS:
        raise UserError(f"{prefix}: is not Model Garden's ResNet, EfficientNet or VGG.")
    rename = _resnet_name if architecture == "resnet" else str
    optimizers, slot_names = _OPTIMIZERS_BY_SLOTS[optimizer_slots]
    state = {f"model/{rename(name)}": value for name, value in weights.items()}
    for (name, slot), value in slots.items():
        if slot in _SHADOW_PREFIXES:
            state[f"{_SHADOW_PREFIXES[slot]}/{rename(name)}"] = value
        else:
            state[f"optimizer/{rename(name)}/{slot_names[slot]}"] = value
    encoded = tensors.encode(state | {"optimizer/updates": np.array(updates, np.int64)})
    epoch_match = re.search(r"\d+$", prefix)
    config = _read_config(files, os.path.dirname(prefix), architecture)
    model = {"name": config.model.name, "model_params": config.model.model_params}
    preprocessing = {key: getattr(config.train_dataset, key) for key in PREPROCESSING_KEYS}
    epoch = int(epoch_match[0]) if epoch_match else None
    metadata = Metadata(updates, epoch, optimizers, model, preprocessing, HostState(updates))
    return Checkpoint(prefix, metadata, encoded)


def _read_variables(prefix: str) -> _Variables:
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
    iteration_keys = [
        key for key in reader.get_variable_to_shape_map() if "/iter/.ATTRIBUTES" in key
    ]
    updates = max((int(reader.get_tensor(key)) for key in iteration_keys), default=0)
    return _Variables(weights, slots, updates)


def _resnet_name(name: str) -> str:
    """Converts a ResNet weight's name from Model Garden's scheme to timm's."""
    layer, _, weight = name.partition("/")
    match = re.fullmatch(r"(res|bn)(\d)([a-z])_branch(1|2a|2b|2c)", layer)
    if not match:
        layer = {"bn_conv1": "bn1", "fc1000": "logits"}.get(layer, layer)
        return f"{layer}/{weight}"
    layer_type, stage, block_letter, branch = match.groups()
    is_norm = layer_type == "bn"
    block = f"layer{int(stage) - 1}.{ord(block_letter) - ord('a')}"
    if branch == "1":  # the shortcut
        return f"{block}.downsample.{1 if is_norm else 0}/{weight}"
    number = "abc".index(branch[1]) + 1
    return f"{block}.{'bn' if is_norm else 'conv'}{number}/{weight}"


def _read_config(files: Files, folder: str, architecture: str) -> ExperimentConfig:
    """Returns the config of the folder's checkpoints: its `params.yaml`, or Garden's defaults."""
    config = build(translate([Layer()], architecture))
    if path := params_in(files, folder):
        try:
            config = build(
                translate([text_layer(files.read(path), path)], architecture, is_quiet=True)
            )
        except UserError as error:
            log.warning(f"Model Garden's defaults are assumed for this checkpoint: {error}")
    return config
