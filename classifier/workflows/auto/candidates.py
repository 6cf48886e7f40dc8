"""Gives each candidate backbone's config keys and estimated cost, and downloads its weights."""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from classifier.config.experiment import ExperimentConfig
from classifier.data.splits import Splits
from classifier.errors import RunError, UserError
from classifier.inference import rounding
from classifier.inference.encoder import Encoder
from classifier.inference.engines import quickest_precision
from classifier.models import hub
from classifier.planning import pretrained
from classifier.runs.spec import Origin
from classifier.tasks.base import make_task
from classifier.workflows.auto import evidence, recipes
from classifier.workflows.auto.recipes import Backbone, Candidate, merged
from classifier.workflows.auto.request import Request
from classifier.workflows.auto.speed import Speed
from classifier.workflows.backbone import backbone_for

log = logging.getLogger(__name__)

MAX_TINY_SIDE = 64  # pixels. On images this small, a network trained from scratch can win.


class Candidates:
    """Adapts each `Candidate` to the user's data, and estimates its cost on this machine."""

    def __init__(self, request: Request, splits: Splits, speed: Speed) -> None:
        self.request = request
        self.splits = splits
        self.speed = speed
        self.train = splits["train"]
        self.task = make_task(request.base.task, self.train.class_names)
        self.image_side = max(evidence.median_size(self.train))
        self.has_tiny_images = self.image_side <= MAX_TINY_SIDE
        self.download_seconds = 0.0  # Downloads do not count against the time budget.
        # Every backbone whose download was tried has an entry, which is None after a success.
        self.download_errors: dict[str, Exception | None] = {}
        self._origins: dict[str, Origin] = {}
        self._timings: dict[tuple[str, str], float] = {}

    def offered(self, defaults: list[Candidate]) -> list[Candidate]:
        """Returns `defaults`, unless the user has set `model.pretrained`.

        In that case it returns the user's backbone, at its own image size and two smaller sizes.
        """
        if not self.request.base.model.pretrained:
            return defaults
        backbone = self._users_backbone
        sides = dict.fromkeys(round(backbone.timed_side * scale) for scale in (1, 0.75, 0.5))
        return [Candidate(backbone, side) for side in sides]

    @functools.cached_property
    def _users_backbone(self) -> Backbone:
        """Fetches the weights that `model.pretrained` names, and describes them as a `Backbone`."""
        config = self.request.base
        name = str(config.model.pretrained)
        began = time.monotonic()
        origin = pretrained.fetch(name).origin
        self.download_seconds += time.monotonic() - began
        self.download_errors[name] = None
        adopted = pretrained.adopt(config, origin)
        model = adopted.model
        size = adopted.train_dataset.image_size or 224
        params = model.model_params or {}
        return Backbone(
            name,
            timed_model={"name": model.name, "model_params": params},
            side_multiple=params.get("patch_size", 16 if np.min(size) >= 128 else 1),
            learning_rate=1e-4 if model.name in ("vit", "convnext") else Backbone.learning_rate,
            timed_side=min(int(np.max(size)), 384),
        )

    def try_download(self, candidate: Candidate) -> bool:
        """Downloads the candidate's weights if needed, and tells whether they are available.

        A download that fails is logged as a warning, and is not tried again.
        """
        name = candidate.backbone.name
        if name not in self.download_errors:
            began = time.monotonic()
            self.download_errors[name] = None
            try:
                hub.Repository(name).download()
            except (UserError, RunError) as error:
                first_sentence = str(error).partition(". ")[0].rstrip(".")
                log.warning(f"{first_sentence}.")
                self.download_errors[name] = error
            self.download_seconds += time.monotonic() - began
        return not self.download_errors[name]

    @functools.cached_property
    def shared_keys(self) -> dict[str, Any]:
        """Returns the keys that the labels call for in every stage, such as class weights."""
        if self.request.states("model.loss.class_weights"):
            return {}
        return self.task.objective.suggested_keys(self.train.labels)

    def keys(self, candidate: Candidate) -> dict[str, Any]:
        """Returns the dotted config keys that select the candidate's weights and image size."""
        backbone = candidate.backbone
        image_keys = evidence.image_keys(self.train, candidate.side, backbone.side_multiple)
        if self.request.states("train_dataset.crop_fraction"):
            del image_keys["resize"]
        keys = {f"train_dataset.{key}": value for key, value in image_keys.items()}
        if backbone in (recipes.MOBILENET_LARGE, recipes.MOBILENET_SMALL):
            keys["runtime.precision"] = "float32"  # MobileNet is no faster in bfloat16.
        return self.shared_keys | keys | {"model.pretrained": backbone.name}

    def _head_config(self, candidate: Candidate) -> ExperimentConfig:
        return self.request.config(merged(self.keys(candidate), recipes.head()), is_head=True)

    def _image_size(self, candidate: Candidate) -> list[int]:
        """Returns the height and width of the candidate's input, after the user's overrides."""
        return np.resize(self._head_config(candidate).train_dataset.image_size or 0, 2).tolist()

    def title(self, candidate: Candidate) -> str:
        height, width = self._image_size(candidate)
        return f"{candidate.backbone.name} at {height}x{width}"

    def startup_seconds(self, candidate: Candidate) -> float:
        return candidate.backbone.startup_seconds * self.speed.slowness

    def export_seconds(self, candidate: Candidate) -> float:
        return candidate.backbone.export_seconds * self.speed.slowness

    def feature_seconds(self, candidate: Candidate, *split_names: str) -> float:
        """Estimates the time to compute the named splits' features that are not cached yet."""
        seconds = 0.0
        for split in filter(self.splits.get, split_names):
            precision = self.feature_precision(candidate, split)
            image_seconds = self.forward_seconds(candidate, precision) + self.decode_seconds
            uncached = self.count_uncached(candidate, split)
            seconds += uncached * image_seconds
            if uncached and precision != "float32":  # A sample is first compared with float32.
                seconds += rounding.SAMPLE_SIZE * self.forward_seconds(candidate, "float32")
        return seconds

    def feature_precision(self, candidate: Candidate, split: str) -> str:
        """Returns the precision of a split's features, assuming that rounding passes its check."""
        if split != "train" or len(self.train) < rounding.FEWEST_IMAGES:
            return "float32"
        config = self._head_config(candidate)
        model = config.model.replace(**candidate.backbone.timed_model)
        return quickest_precision(config.replace(model=model))

    def count_uncached(self, candidate: Candidate, split: str) -> int:
        """Counts the split's images for which the cache has no features from this candidate."""
        origin = self._downloaded_origin(candidate.backbone.name)
        if origin is None:
            return len(self.splits[split])
        network = backbone_for(self._head_config(candidate), origin, self.train)
        encoder = Encoder(network, self.feature_precision(candidate, split))
        return encoder.count_missing(self.splits[split])

    def _downloaded_origin(self, name: str) -> Origin | None:
        """Returns the `Origin` of the named weights, or None if they are not downloaded yet."""
        if name not in self._origins and hub.Repository(name).is_downloaded():
            with contextlib.suppress(UserError, RunError):
                self._origins[name] = pretrained.fetch(name).origin
        return self._origins.get(name)

    @functools.cached_property
    def decode_seconds(self) -> float:
        """Measures the time to decode and resize one image."""
        side = MAX_TINY_SIDE if self.has_tiny_images else Backbone.timed_side
        config = self.request.config(merged({"train_dataset.image_size": side}), is_head=True)
        return self.speed.decoding(config)

    def forward_seconds(self, candidate: Candidate, precision: str) -> float:
        """Estimates the time to compute one image's features with an `Encoder`."""
        measure = functools.partial(self.speed.forward, precision=precision)
        return self.seconds_per_image(precision, candidate, self.keys, measure)

    def scoring_seconds(self, candidate: Candidate) -> float:
        """Estimates the time to evaluate one image in TensorFlow."""
        return self.seconds_per_image("scoring", candidate, self.keys, self.speed.scoring)

    def seconds_per_image(
        self,
        operation: str,
        candidate: Candidate,
        keys_for: Callable[[Candidate], dict[str, Any]],
        measure: Callable[[ExperimentConfig], float],
    ) -> float:
        """Estimates the time per image of an operation, such as "training", on the candidate.

        `measure` times the backbone's `timed_model` once for each operation, at one image size and
        with the config keys from `keys_for`. That timing is scaled to the real model and size.
        """
        backbone = candidate.backbone
        timed = candidate._replace(side=backbone.timed_side)
        timing_key = (operation, repr(backbone.timed_model))
        if timing_key not in self._timings:
            config = self.request.config(merged(keys_for(timed)), is_head=operation != "training")
            model = config.model.replace(**backbone.timed_model)
            model = model.replace(finetune=model.finetune.replace(train_blocks=None))
            dataset = config.train_dataset.replace(
                num_channels=config.train_dataset.num_channels or 3
            )
            self._timings[timing_key] = measure(config.replace(model=model, train_dataset=dataset))
        area_ratio = math.prod(self._image_size(candidate)) / math.prod(self._image_size(timed))
        # Attention grows faster than the area, and each batch has a fixed cost.
        exponent = 1.1 if area_ratio > 1 else 0.9
        return self._timings[timing_key] * backbone.cost_ratio * area_ratio**exponent
