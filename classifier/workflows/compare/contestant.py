"""Opens one of the two models, and knows which images that model may fairly be scored on."""

import contextlib
import functools
import os
from typing import Any

import numpy as np

from classifier.data import manifest, run_data
from classifier.data.examples import Examples, joined
from classifier.errors import UserError
from classifier.evaluation.shipped import SeenImages
from classifier.inference.model import AnsweredSplit
from classifier.inference.opening import open_model, run_around
from classifier.inference.out_of_fold import OutOfFold
from classifier.tasks.records import Outputs

HELD_OUT_SPLITS = ("validation", "test")


class Contestant:
    """Holds a model, and what its run has recorded of its data. A lone export has no `run`."""

    def __init__(self, path: str | os.PathLike[str], own_data: Any = None) -> None:
        """`own_data` is the `data=` that the run was trained on, if that was in memory."""
        self.name = os.fspath(path)
        self.model = open_model(path)
        self.model.require_classes()
        self.run = run_around(self.model)
        self.spec = self.run.spec() if self.run and not self.model.source.run else self.model.spec
        self.records = self.run or self.model.source.search  # the folder that has the manifests
        self._own_data = own_data

    def digests_of(self, *splits: str) -> np.ndarray:
        manifests = [self.records.manifest(split) for split in splits] if self.records else []
        return manifest.known_facts(manifests)["digest"]

    @functools.cached_property
    def seen(self) -> SeenImages:
        """Returns the images that the model was fitted to, with or without labels."""
        seen = SeenImages.by(self.records) if self.records else SeenImages()
        return seen._replace(trained=self.digests_of("train", "unlabelled"))

    def has_fitted(self, examples: Examples) -> np.ndarray:
        """Returns a mask of the training images, and of their copies that the run knows of."""
        known = np.concatenate([self.seen.trained, self.seen.near_copies])
        return np.isin(examples.facts["digest"], known)

    @functools.cached_property
    def out_of_fold(self) -> OutOfFold | None:
        """Returns the run's out-of-fold outputs. They say nothing of an ONNX or LiteRT file."""
        if self.run and self.spec.is_cross_validated and not self.model.source.file_bytes:
            return OutOfFold.stored(self.run)
        return None

    def is_out_of_fold(self, examples: Examples) -> np.ndarray:
        stored = self.out_of_fold
        return np.isin(examples.facts["digest"], stored.digests if stored else [])

    def read_held_out(self) -> Examples:
        """Reads the run's validation and test images, with the labels that they have now."""
        splits = {name: self._read(name) for name in HELD_OUT_SPLITS if name in self.spec.data}
        if not splits:
            raise UserError(f"{self.name}: has no validation or test data.")
        with contextlib.suppress(UserError):  # Splits that are stored differently cannot be joined.
            return joined(splits)
        return next(iter(splits.values()))

    def answer(self, examples: Examples) -> AnsweredSplit:
        """Answers for the images, out of fold for any that the model was fitted to."""
        is_stored = self.is_out_of_fold(examples)
        parts = []
        if self.out_of_fold and is_stored.any():
            parts.append(self.model.answer_out_of_fold(examples, self.out_of_fold))
        if not is_stored.all():
            parts.append(self.model.answer_split("compared", examples.subset(~is_stored)))
        order = np.argsort(np.argsort(~is_stored, kind="stable"))
        logits = np.concatenate([part.outputs.logits for part in parts])[order]
        decided = {
            name: np.concatenate([part.decided[name] for part in parts])[order]
            for name in parts[0].decided
        }
        return AnsweredSplit("compared", examples, Outputs(examples.labels, logits), decided)

    def _read(self, split: str) -> Examples:
        if not self.run:
            raise UserError(f"{self.name}: has no data of its own.")
        return run_data.read_split(self.run, self.spec, split, self._own_data)
