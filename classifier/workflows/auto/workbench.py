"""Holds what all the trials of one search share: the data, the backbones and the configs."""

import dataclasses
import functools
import logging
import math
import os
from typing import Any

import numpy as np

from classifier.config.experiment import ExperimentConfig
from classifier.data import holdout
from classifier.data.examples import Examples
from classifier.data.findings import findings
from classifier.data.images.preprocessing import Preprocessing
from classifier.data.prepared import PreparedData
from classifier.data.splits import Splits, divided, labelled_by_people
from classifier.errors import RunError, UserError, argument
from classifier.evaluation.audit.findings import Audit
from classifier.models import hub
from classifier.planning import pretrained
from classifier.planning.plan import class_weights_of
from classifier.runs.directory import AUTO, RunDirectory
from classifier.runs.spec import Origin
from classifier.tasks.base import Task, make_task
from classifier.workflows.auto import candidates, estimates, evidence, views
from classifier.workflows.auto.candidates import Backbone, Candidate, Menu
from classifier.workflows.auto.clock import Clock
from classifier.workflows.auto.recipes import merged
from classifier.workflows.auto.record import Record, Trial
from classifier.workflows.auto.request import Request

log = logging.getLogger(__name__)
AUDIT_EFFORT = 0.25  # relative to the `audit` command
_MAX_LIGHTING_SAMPLE = 200


class Workbench:
    """Turns candidates into configs and splits. `splits` is the data with nothing held out."""

    def __init__(
        self, request: Request, splits: Splits, prepared: PreparedData, clock: Clock
    ) -> None:
        self.request, self.splits, self.prepared, self.clock = request, splits, prepared, clock
        self.directory = RunDirectory(request.model_dir)
        self.train = splits["train"]
        self.image_side = math.sqrt(math.prod(evidence.median_size(self.train)))
        self.task = self.task_for(request.base, self.train)
        self.is_cross_validated = "validation" not in splits and not request.states_holdout
        self._origins: dict[str, Origin] = {}
        self._download_errors: dict[str, Exception] = {}

    @functools.cached_property
    def data_facts(self) -> estimates.DataFacts:
        splits = self.splits if self.is_cross_validated else self.splits_for(self.request.base)
        has_weights = self.request.states("model.loss.class_weights")
        resizing_keys = ("train_dataset.resize", "train_dataset.crop_fraction")
        states_resizing = any(map(self.request.states, resizing_keys))
        return estimates.DataFacts(
            train=len(self.train),
            validation=len(splits.get("validation", ())),
            test=len(splits.get("test", ())),
            outputs=self.task.width,
            may_weight_classes=self.task.objective.is_uneven(self.train.labels) and not has_weights,
            may_pad=evidence.have_varied_shapes(self.train) and not states_resizing,
            wants_training=bool(self.request.training_keys),
            exports_int8=bool(self.request.max_megabytes),
            is_colour=bool(self.train.facts["channels"].max() > 1),
        )

    @property
    def menu(self) -> Menu:
        """Returns the candidates that suit the request, without those that failed to download."""
        menu = self._whole_menu.without(self._download_errors)
        has_lost_students = self._whole_menu.students and not menu.students
        if self._download_errors and (has_lost_students or not menu.first_heads):
            error = list(self._download_errors.values())[-1]
            raise (UserError if isinstance(error, UserError) else RunError)(
                "`auto` starts from pretrained weights, but none are in the cache and none could "
                "be downloaded from the Hugging Face Hub. Do one of the following:\n"
                "  Run it once on a machine with a network, and share or copy that machine's "
                "HF_HOME.\n"
                "  Name a folder of weights: --set model.pretrained=DIR\n"
                "  Train from scratch, which is less accurate: --set model.name=convnet"
            )
        return menu

    def situation(self, record: Record) -> estimates.Situation:
        """Returns all that the policy needs to know at this moment."""
        return estimates.Situation(
            menu=self.menu,
            data=self.data_facts,
            trials=record.trials,
            best=record.best_trial,
            speeds=record.speeds,
            training_speeds=record.training_speeds,
            seconds_left=self.clock.left_to_plan(),
            budget_seconds=self.clock.budget_seconds,
        )

    def check(self) -> None:
        """Raises a UserError for a request that no candidate could meet."""
        config = self.request.base
        _ = self.menu  # Building the menu checks the limit on size, and the user's own weights.
        if self.is_cross_validated:
            validation = labelled_by_people(self.train, "training")
            self._count_groups(validation, duplicates=None)
        else:
            validation = self.splits_for(config)["validation"]
        self.task.calibration.check_targets(config.decision, validation.labels)

    def announce_data(self) -> None:
        """Logs what was read, how the candidates are validated, and any warnings."""
        for line in self.splits.account.lines():
            log.info(line)
        counts = ", ".join(f"{len(examples):,} {split}" for split, examples in self.splits.items())
        labels = self.train.kind.describe(self.train.labels, self.train.class_names)
        log.info(f"Data: {counts}; {labels}.")
        if self.is_cross_validated:
            log.info("There is no validation split, so the models are cross-validated.")
        bit_depth = self.request.base.train_dataset.bit_depth
        for finding in findings(self.splits, bit_depth, self.is_cross_validated):
            log.warning(finding)

    def describe_backbone(self, trial: Trial) -> str:
        size = self.request.config(trial.keys, is_head=True).train_dataset.image_size
        height, width = np.resize(size or 0, 2)
        padding = ", padded" if trial.candidate.is_padded else ""
        name = os.path.basename(trial.candidate.backbone.rstrip("/"))
        return f"{name} at {height}x{width}{padding}"

    def try_download(self, name: str) -> bool:
        """Downloads a built-in backbone if needed. A failure takes the backbone off the menu."""
        if not name or name in self._origins:
            return True
        try:
            with self.clock.paused():
                hub.Repository(name).download()
        except (UserError, RunError) as error:
            first_sentence = str(error).partition(". ")[0].rstrip(".")
            log.warning(f"{first_sentence}.")
            self._download_errors[name] = error
        return name not in self._download_errors

    def origin(self, name: str) -> Origin:
        if name not in self._origins:
            self._origins[name] = pretrained.fetch(name).origin
        return self._origins[name]

    def shared_keys(self, candidate: Candidate) -> dict[str, Any]:
        """Returns the dotted keys for a candidate's images, validation, weights and image size."""
        keys: dict[str, Any] = {"train_dataset.split_by": "content"}
        if candidate.examples < len(self.train):
            keys["train_dataset.max_examples"] = candidate.examples
        keys |= self.fold_keys(candidate, self.train, duplicates=None)
        if candidate.is_balanced:
            keys["model.loss.class_weights"] = "balanced"
        keys |= self.task.objective.suggested_keys(self.train.labels)
        if candidate.backbone:
            backbone = self.menu.sized_backbone_of(candidate).backbone
            size = evidence.image_size(self.train, candidate.side, backbone.side_multiple)
            keys["train_dataset.image_size"] = size
            if not self.request.states("train_dataset.crop_fraction"):
                keys["train_dataset.resize"] = "pad" if candidate.is_padded else "whole"
            keys["model.pretrained"] = backbone.name
        return keys

    def fold_keys(self, candidate: Candidate, sample: Examples, duplicates: Any) -> dict[str, Any]:
        """Returns the keys that cross-validate a head, or that hold one fold out of a run.

        `duplicates` is a value of `train_dataset.duplicates`. There are no such keys if the user
        has chosen the validation images.
        """
        if not self.is_cross_validated:
            return {}
        groups = self._count_groups(sample, duplicates)
        if candidate.method == "head":
            return {"train_dataset.cross_validation_folds": min(estimates.FOLDS, groups)}
        folds = min(estimates.folds_for_a_run(candidate.examples), groups)
        return {"train_dataset.fold": [1, folds]}

    def _count_groups(self, sample: Examples, duplicates: Any) -> int:
        """Counts the sets of images that have to share a fold, and requires at least two."""
        groups = holdout.count_groups(holdout.linked(sample, duplicates, "content"))
        if groups < 2:
            dataset = self.request.base.train_dataset
            units = "groups" if dataset.group_column or dataset.group_pattern else "photos"
            raise UserError(
                f"{dataset.data_dir or 'data'}: has too few different {units} to hold any out, "
                "and `auto` needs validation data to choose the best model. Copies of a photo "
                f"count as one. Add more {units} for each label."
            )
        return groups

    def keep_duplicates_together(
        self, trial: Trial, sample: Examples, features: np.ndarray | None
    ) -> None:
        """Adds the sample's duplicates to the trial's keys, so that each set shares a fold."""
        dataset = self.request.base.train_dataset
        duplicates: Any = dataset.duplicates
        if not self.request.states("train_dataset.duplicates"):
            audit = Audit({"train": sample}, self.task.name, dataset, features, AUDIT_EFFORT)
            duplicates = audit.sets_to_keep_together() or None
        fold_keys = self.fold_keys(trial.candidate, sample, duplicates)
        trial.keys = merged(trial.keys, {"train_dataset.duplicates": duplicates}, fold_keys)

    def sample(self, count: int) -> Examples:
        """Returns the training images that `train_dataset.max_examples` would choose."""
        return self.train.subset(holdout.sample_by_content(self.train, count))

    def config(self, trial: Trial) -> ExperimentConfig:
        """Returns a trial's whole config, with the guard against unfamiliar images if it may."""
        request = self.request
        is_head = trial.candidate.method in ("head", "head_run")
        config = request.config(trial.keys, is_head)
        if config.model.import_path or request.states("decision.unfamiliar"):
            return config
        if len(self.splits_for(config)["validation"]) < estimates.MIN_IMAGES_FOR_GUARD:
            return config
        return config.replace(decision=config.decision.replace(unfamiliar=0.05))

    def splits_for(self, config: ExperimentConfig) -> dict[str, Examples]:
        """Returns the splits that a run with this config would read."""
        has_validation = "validation" in self.splits
        splits = {**self.splits, **divided(self.train, config.train_dataset, has_validation)}
        if "validation" not in splits:
            raise UserError(
                "train_dataset.validation_fraction: holds out none of these images, and `auto` "
                "needs validation data to choose the best model. Remove the key."
            )
        return splits

    @staticmethod
    def task_for(config: ExperimentConfig, train: Examples) -> Task:
        """Returns the task as a run on this config and these images would train it."""
        task = make_task(config.task, train.class_names)
        task = dataclasses.replace(task, statistics=task.objective.statistics_of(train.labels))
        return dataclasses.replace(task, class_weights=class_weights_of(config, task, train.labels))

    def run_of(self, trial: Trial) -> RunDirectory:
        return RunDirectory(f"{self.directory.shown}/{AUTO}/{trial.name}")

    @functools.cached_property
    def safe_augmentations(self) -> views.SafeAugmentations:
        """Returns what the task and the pixels allow. It takes a model to vouch for flips."""
        sample = self.sample(_MAX_LIGHTING_SAMPLE)
        bit_depth = self.request.base.train_dataset.bit_depth
        thumbnail = Preprocessing((48, 48, 3), (0,), (1,), bit_depth=bit_depth)
        pixels = views.resized_pixels(sample, thumbnail)
        return views.SafeAugmentations(
            reframing=self.task.objective.labels_survive_cropping,
            color_jitter=not evidence.labels_depend_on_lighting(sample.strata(), pixels),
        )

    @functools.cached_property
    def _whole_menu(self) -> Menu:
        request = self.request
        if request.base.model.pretrained:
            return self._users_menu()
        if request.states("model.name"):
            return candidates.SCRATCH_ONLY
        max_megabytes = request.max_megabytes or math.inf
        smallest = candidates.MOBILENET_SMALL.export_megabytes(self.task.width)
        if max_megabytes < smallest:
            raise UserError(
                f"{argument('max_megabytes')}: {max_megabytes:g} MB is less than the smallest "
                f"pretrained model, which needs {smallest:.1f} MB. Raise the limit, or train from "
                "scratch with --set model.name=convnet."
            )
        menu = candidates.default_menu(self.image_side, self.task.width, max_megabytes)
        stated_size = request.base.train_dataset.image_size
        return menu.at_side(_side_of(stated_size)) if stated_size else menu

    def _users_menu(self) -> Menu:
        config = self.request.base
        name = str(config.model.pretrained)
        with self.clock.paused():
            adopted = pretrained.adopt(config, self.origin(name))
        model = adopted.model
        side = _side_of(adopted.train_dataset.image_size or 224)
        params = model.model_params or {}
        known = [each for each in candidates.BACKBONES if each.name == name]
        backbone = Backbone(
            name,
            side_multiple=params.get("patch_size", 16 if side >= 128 else 1),
            learning_rate=1e-4 if model.name in ("vit", "siglip", "convnext") else 2e-3,
            blocks=params.get("depth"),
            has_tokens=not model.import_path and model.name != "mlp",
        )
        if config.train_dataset.image_size:
            return candidates.menu_of([*known, backbone][0], side).at_side(side)
        return candidates.menu_of([*known, backbone][0], min(side, 384))


def _side_of(size: int | tuple[int, ...]) -> int:
    """Returns the side of a square with the area of an `image_size`."""
    return round(math.sqrt(np.prod(np.resize(size, 2))))
