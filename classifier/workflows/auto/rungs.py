"""The backbones at their sizes: their keys, whether they can be had, and what they cost."""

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
from classifier.workflows.auto.recipes import Backbone, Rung, merged
from classifier.workflows.auto.request import Request
from classifier.workflows.auto.speed import Speed
from classifier.workflows.backbone import backbone_for

log = logging.getLogger(__name__)

TINY = 64  # pixels. On images this small, a network from scratch can win


class Rungs:
    """Knows each rung's config for this data, and its seconds on this machine."""

    def __init__(self, request: Request, splits: Splits, speed: Speed) -> None:
        self.request, self.splits, self.speed, self.train = request, splits, speed, splits["train"]
        self.task = make_task(request.base.task, self.train.class_names)
        self.side = max(evidence.sides_of(self.train))
        self.download_seconds = 0.0
        self.failures: dict[str, Exception | None] = {}  # of each download that was tried
        self._origins: dict[str, Origin] = {}
        self._timings: dict[tuple[str, str], float] = {}

    def offered(self, usual: list[Rung]) -> list[Rung]:
        """Of the user's own weights, at their size and at smaller ones."""
        if not self.request.base.model.pretrained:
            return usual
        backbone = self._users_backbone
        sides = dict.fromkeys(round(backbone.timed_side * share) for share in (1, 0.75, 0.5))
        return [Rung(backbone, side) for side in sides]

    @functools.cached_property
    def _users_backbone(self) -> Backbone:
        config, began = self.request.base, time.monotonic()
        origin = pretrained.fetch(name := str(config.model.pretrained)).origin
        self.download_seconds += time.monotonic() - began
        self.failures[name], adopted = None, pretrained.adopt(config, origin)
        model, size = adopted.model, adopted.train_dataset.image_size or 224
        params = model.model_params or {}
        stand_in = {"name": model.name, "model_params": params}
        rate = 1e-4 if model.name in ("vit", "convnext") else Backbone.rate
        multiple = params.get("patch_size", 16 if np.min(size) >= 128 else 1)
        side = min(int(np.max(size)), 384)
        return Backbone(name, stand_in, multiple=multiple, rate=rate, timed_side=side)

    def is_there(self, rung: Rung) -> bool:
        if (name := rung.backbone.name) not in self.failures:
            began, self.failures[name] = time.monotonic(), None
            try:
                hub.Repository(name).download()
            except (UserError, RunError) as error:
                log.warning(str(error).partition(". ")[0].rstrip(".") + ".")
                self.failures[name] = error
            self.download_seconds += time.monotonic() - began
        return not self.failures[name]

    @functools.cached_property
    def shared_keys(self) -> dict[str, Any]:
        is_weighted = self.request.states("model.loss.class_weights")
        return {} if is_weighted else self.task.objective.suggested_keys(self.train.labels)

    def keys(self, rung: Rung) -> dict[str, Any]:
        keys = evidence.image_keys(self.train, rung.side, rung.backbone.multiple)
        if self.request.states("train_dataset.crop_fraction"):
            del keys["resize"]
        keys = {f"train_dataset.{key}": value for key, value in keys.items()}
        if rung.backbone in (recipes.MOBILE, recipes.MOBILE_SMALL):
            keys["runtime.precision"] = "float32"  # bfloat16 is no faster for it
        return self.shared_keys | keys | {"model.pretrained": rung.backbone.name}

    def _config(self, rung: Rung) -> ExperimentConfig:
        return self.request.config(merged(self.keys(rung), recipes.head()), is_head=True)

    def _size(self, rung: Rung) -> list[int]:
        return np.resize(self._config(rung).train_dataset.image_size or 0, 2).tolist()

    def title(self, rung: Rung) -> str:
        return "{} at {}x{}".format(rung.backbone.name, *self._size(rung))

    def starting(self, rung: Rung) -> float:
        return rung.backbone.start_seconds * self.speed.slowness

    def exporting(self, backbone: Backbone) -> float:
        return backbone.export_seconds * self.speed.slowness

    def features(self, rung: Rung, *names: str) -> float:
        """Of the images of those splits that the cache lacks."""
        seconds = 0.0
        for name in filter(self.splits.get, names):
            precision = self.precision(rung, name)
            image = self.forward(rung, precision) + self.decoding
            seconds += (missing := self.missing(rung, name)) * image
            if missing and precision != "float32":
                seconds += rounding.SAMPLE_SIZE * self.forward(rung, "float32")
        return seconds

    def precision(self, rung: Rung, split: str) -> str:
        """Returns the precision of that split's features, if rounding passes its check."""
        if split != "train" or len(self.train) < rounding.FEWEST_IMAGES:
            return "float32"
        config = self._config(rung)
        model = config.model.replace(**rung.backbone.stand_in)
        return quickest_precision(config.replace(model=model))

    def missing(self, rung: Rung, split: str) -> int:
        """Counts the split's images whose features the encoder of this rung has yet to compute."""
        origin = self._downloaded_origin(rung.backbone.name)
        if origin is None:
            return len(self.splits[split])
        encoder = Encoder(
            backbone_for(self._config(rung), origin, self.train), self.precision(rung, split)
        )
        return encoder.count_missing(self.splits[split])

    def _downloaded_origin(self, name: str) -> Origin | None:
        if name not in self._origins and hub.Repository(name).is_downloaded():
            with contextlib.suppress(UserError, RunError):
                self._origins[name] = pretrained.fetch(name).origin
        return self._origins.get(name)

    @functools.cached_property
    def decoding(self) -> float:
        keys = {"train_dataset.image_size": Backbone.timed_side if self.side > TINY else TINY}
        return self.speed.decoding(self.request.config(merged(keys), is_head=True))

    def forward(self, rung: Rung, precision: str) -> float:
        measure = functools.partial(self.speed.forward, precision=precision)
        return self.timed(precision, rung, self.keys, measure)

    def scoring(self, rung: Rung) -> float:
        return self.timed("scoring", rung, self.keys, self.speed.scoring)

    def timed(
        self,
        work: str,
        rung: Rung,
        keys: Callable[[Rung], dict[str, Any]],
        measure: Callable[[ExperimentConfig], float],
    ) -> float:
        """Seconds an image, from the stand-in's at one size."""
        backbone = rung.backbone
        timed = rung._replace(side=backbone.timed_side)
        if (key := (work, repr(backbone.stand_in))) not in self._timings:
            config = self.request.config(merged(keys(timed)), is_head=work != "training")
            model = config.model.replace(**backbone.stand_in)
            model = model.replace(finetune=model.finetune.replace(train_blocks=None))
            dataset = config.train_dataset.replace(
                num_channels=config.train_dataset.num_channels or 3
            )
            self._timings[key] = measure(config.replace(model=model, train_dataset=dataset))
        area = math.prod(self._size(rung)) / math.prod(self._size(timed))
        # Attention grows faster than the area, and each batch has a fixed cost.
        return self._timings[key] * backbone.times * area ** (1.1 if area > 1 else 0.9)
