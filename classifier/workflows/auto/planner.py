"""Chooses the next stage of `auto` from the time that is left and the scores so far."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from classifier.data.splits import Splits
from classifier.errors import RunError, UserError, argument
from classifier.inference.decisions import MOST_IN_BANK
from classifier.runs.directory import AUTO, RunDirectory
from classifier.workflows.auto import recipes
from classifier.workflows.auto.candidates import Candidates
from classifier.workflows.auto.evidence import SafeAugmentations
from classifier.workflows.auto.recipes import Backbone, Candidate, merged
from classifier.workflows.auto.record import Stage
from classifier.workflows.auto.request import Request
from classifier.workflows.auto.speed import Speed

SecondsLeft = Callable[[], float]  # a function, because planning itself takes time
FindAugmentations = Callable[[], SafeAugmentations]

# Only this fraction of the time is planned for, since a machine's speed drifts.
_PLANNED_FRACTION = 0.9
# Every quicker head is much less accurate than this one. So this head may take `MAX_OVERRUN` times
# the remaining time, and a smaller image size must cost at most `_MAX_SHRUNK_COST` times as much.
_FULL_SIZE_MOBILENET = Candidate(recipes.MOBILENET_LARGE, 224)
MAX_OVERRUN = 1.1
_MAX_SHRUNK_COST = 0.75

_MIN_EPOCHS = 3
_MAX_EPOCHS = 50
_MAX_EPOCHS_FROM_SCRATCH = 150
# Fine-tuning should see this many images before time is spent on a larger model instead.
_TARGET_IMAGES_SEEN = 4000
# A ResNet is not worth fine-tuning after a strong backbone's head has reached this skill.
_HIGH_SKILL = 0.9

# The cost of a student's training step, in forward passes.
_FULL_STEP_COST = 6  # with all layers trained
_PARTIAL_STEP_COST = 2  # with only the last blocks trained
_TEACHER_PASS_COST = 1.3  # inside a training step, relative to only computing the features
_AUDIT_SECONDS_PER_IMAGE = 0.002


class StageCost(NamedTuple):
    """Holds the estimated duration of each part of a training stage."""

    setup_seconds: float  # the work before and after the training steps
    epoch_seconds: float
    export_seconds: float  # the final scoring and the export, which only the winner needs

    def training_seconds(self, epochs: int) -> float:
        """Returns the duration of the stage without its export."""
        return self.setup_seconds + epochs * self.epoch_seconds


class _HeadOption(NamedTuple):
    """Holds a head stage that was considered but not chosen at once."""

    total_seconds: float
    candidate: Candidate
    stage: Stage


class Planner:
    """Plans the stages of `auto` from the machine's measured speed and the scores so far."""

    def __init__(self, request: Request, splits: Splits, speed: Speed) -> None:
        self.request = request
        self.splits = splits
        self.speed = speed
        self.train = splits["train"]
        self.candidates = Candidates(request, splits, speed)
        self.task = self.candidates.task
        self.is_from_scratch = request.states("model.name") and not request.base.model.pretrained

    def next_stage(
        self, done: list[Stage], seconds_left: SecondsLeft, find_augmentations: FindAugmentations
    ) -> Stage | None:
        """Returns the stage to run after those in `done`, or None if the search should end.

        `find_augmentations` is slow, so it is called only when a stage needs its result.
        """
        kinds = [stage.kind for stage in done]
        if self.is_from_scratch:
            return None if done else self._plan_scratch(done, seconds_left, SafeAugmentations)
        if not done:
            return self._plan_first(seconds_left)
        has_only_head = kinds == ["head"]
        if done[0].is_too_large:
            if not has_only_head:
                return None
            return self._plan_student(done[0], seconds_left, find_augmentations)
        if self.candidates.has_tiny_images and has_only_head and not self._has_named_weights:
            stage = self._plan_scratch(done, seconds_left, find_augmentations)
            if stage:
                return stage
        if "finetune" in kinds:
            return None
        return self._plan_finetune(done, seconds_left, find_augmentations)

    def _plan_first(self, seconds_left: SecondsLeft) -> Stage:
        """Plans the first stage, which fits a head on a frozen backbone.

        If no DINOv2 fits in `max_megabytes`, the DINOv2 head becomes the teacher of a smaller
        model, and gets half of the time.
        """
        candidates = self.candidates.offered(recipes.HEADS)
        max_megabytes = self.request.max_megabytes
        if not max_megabytes or self._has_named_weights:
            return self._plan_head(candidates, seconds_left)
        if self._fits_size_limit(recipes.DINOV2_SMALL):
            return self._plan_head(self._within_size_limit(candidates), seconds_left)
        smallest = recipes.MOBILENET_SMALL
        if not self._fits_size_limit(smallest):
            raise UserError(
                f"{argument('max_megabytes')}: {max_megabytes:g} MB is less than the smallest "
                f"pretrained model, which needs {smallest.export_megabytes(self.task.width):.1f} "
                "MB. Raise the limit, or train from scratch with --set model.name=convnet."
            )
        teachers = [candidate for candidate in candidates if candidate.backbone.has_strong_features]
        stage = self._plan_head(teachers, lambda: seconds_left() / 2, may_win=False)
        return dataclasses.replace(stage, is_too_large=True)

    def _plan_head(
        self, candidates: list[Candidate], seconds_left: SecondsLeft, may_win: bool = True
    ) -> Stage:
        """Plans a head on the strongest candidate that leaves enough time for the later stages.

        If every candidate is too slow, the quickest is used. `may_win` is False for a teacher,
        which is never exported.
        """
        passed_over: list[_HeadOption] = []
        full_size_seconds = math.inf
        for candidate in candidates:
            backbone = candidate.backbone
            if backbone is recipes.DINOV2_BASE and self._is_base_clearly_too_slow(seconds_left()):
                continue
            stage = self._head_stage(candidate, may_win)
            total_seconds = stage.seconds + stage.finishing_seconds
            saves_little = total_seconds > _MAX_SHRUNK_COST * full_size_seconds
            if candidate == _FULL_SIZE_MOBILENET and not self.candidates.has_tiny_images:
                full_size_seconds = total_seconds
            elif backbone is recipes.MOBILENET_LARGE and saves_little:
                continue
            allowed_seconds = self._head_time_fraction(candidate, seconds_left()) * seconds_left()
            if total_seconds <= allowed_seconds and self.candidates.try_download(candidate):
                return stage
            passed_over.append(_HeadOption(total_seconds, candidate, stage))
        for option in sorted(passed_over, key=lambda option: option.total_seconds):
            if self.candidates.try_download(option.candidate):
                return option.stage
        error = self.candidates.download_errors[candidates[-1].backbone.name]
        raise (UserError if isinstance(error, UserError) else RunError)(
            "`auto` starts from pretrained weights, but none are in the cache and none could be "
            "downloaded from the Hugging Face Hub. Do one of the following:\n"
            "  Run it once on a machine with a network, and share or copy that machine's HF_HOME.\n"
            "  Name a folder of weights: --set model.pretrained=DIR\n"
            "  Train from scratch, which is less accurate: --set model.name=convnet"
        )

    def _head_stage(self, candidate: Candidate, may_win: bool) -> Stage:
        """Returns the stage that audits the data and fits a head on the frozen candidate."""
        candidates = self.candidates
        image_seconds = candidates.forward_seconds(candidate, "float32")
        seconds = candidates.startup_seconds(candidate) / 2  # A head traces no backward pass.
        seconds += candidates.feature_seconds(candidate, "train", "validation")
        seconds += len(self.train) * (candidates.decode_seconds + _AUDIT_SECONDS_PER_IMAGE)
        seconds += candidates.feature_seconds(candidate, "test")  # The audit needs these too.
        return Stage(
            name="1-head",
            title=f"a head on {candidates.title(candidate)}",
            keys=merged(candidates.keys(candidate), recipes.head()),
            seconds=seconds,
            finishing_seconds=candidates.export_seconds(candidate) if may_win else 0,
            image_seconds=image_seconds,
        )

    def _is_base_clearly_too_slow(self, seconds_left: float) -> bool:
        """Tells whether DINOv2-base can be ruled out without spending the time to measure it."""
        candidates = self.candidates
        is_mostly_cached = any(
            2 * candidates.count_uncached(candidate, "train") < len(self.train)
            for candidate in recipes.HEADS
            if candidate.backbone is recipes.DINOV2_BASE
        )
        small = Candidate(recipes.DINOV2_SMALL, 224)
        precision = candidates.feature_precision(small, "train")
        small_seconds = len(self.train) * candidates.forward_seconds(small, precision)
        startup_seconds = candidates.startup_seconds(Candidate(recipes.DINOV2_BASE, 224))
        return not is_mostly_cached and small_seconds + 2 * startup_seconds > seconds_left

    def _head_time_fraction(self, candidate: Candidate, seconds_left: float) -> float:
        """Returns the fraction of the remaining time that the head may use."""
        if self.candidates.has_tiny_images:
            return 0.45
        if candidate.backbone is not recipes.DINOV2_BASE:
            return MAX_OVERRUN if candidate == _FULL_SIZE_MOBILENET else _PLANNED_FRACTION
        image_seconds = 2 * self.candidates.scoring_seconds(Candidate(recipes.DINOV2_SMALL, 112))
        can_finetune = self._target_epochs * len(self.train) * image_seconds < 0.6 * seconds_left
        return 0.3 if can_finetune else 0.85

    def _plan_student(
        self, teacher: Stage, seconds_left: SecondsLeft, find_augmentations: FindAugmentations
    ) -> Stage:
        """Plans to distill the teacher into the strongest backbone that fits in `max_megabytes`.

        The less time there is, the fewer of the student's layers are trained.
        """
        candidates = self.candidates
        train_count = len(self.train)
        fitting = self._within_size_limit(recipes.STUDENTS)
        candidates.try_download(fitting[0])
        # Take the largest image size that leaves any time for training, or else the smallest.
        sizes = [candidate for candidate in fitting if candidate.backbone is fitting[0].backbone]
        for student in sizes:
            image_seconds = candidates.scoring_seconds(student) + candidates.decode_seconds
            setup_seconds = 2 * candidates.startup_seconds(student)
            setup_seconds += candidates.feature_seconds(student, "train", "validation")
            export_seconds = 3 * candidates.export_seconds(student)
            export_seconds += 4 * self._final_scoring_images * image_seconds
            spare_seconds = _PLANNED_FRACTION * seconds_left() - setup_seconds - export_seconds
            if spare_seconds > 0:
                break

        # When all layers are trained, the teacher also has to label each augmented image.
        full_epoch_seconds = train_count * (
            _FULL_STEP_COST * image_seconds + _TEACHER_PASS_COST * teacher.image_seconds
        )
        partial_epoch_seconds = train_count * _PARTIAL_STEP_COST * image_seconds
        if spare_seconds / full_epoch_seconds >= self._target_epochs:
            trained_part = "all of"
            keys = recipes.finetune(student, train_count, find_augmentations(), self.task)
            epoch_seconds = full_epoch_seconds
        elif spare_seconds / partial_epoch_seconds >= _MIN_EPOCHS:
            trained_part = "the last blocks of"
            keys = recipes.student(trains_blocks=True)
            epoch_seconds = partial_epoch_seconds
        else:
            trained_part = "a head on"
            keys = recipes.student(trains_blocks=False)
            epoch_seconds = 0  # An epoch on cached features takes almost no time.
        epochs = int(spare_seconds / epoch_seconds) if epoch_seconds else 1 + 10_000 // train_count
        epochs = min(epochs, _MAX_EPOCHS)
        cost = StageCost(setup_seconds, epoch_seconds, export_seconds)
        teacher_path = RunDirectory(self.request.model_dir) / f"{AUTO}/{teacher.name}"
        keys["model.distill.teacher"] = teacher_path
        return Stage(
            name="2-student",
            title=f"{trained_part} {candidates.title(student)}, distilled",
            keys=merged(candidates.keys(student), keys, recipes.schedule(epochs)),
            seconds=cost.training_seconds(epochs),
            finishing_seconds=cost.export_seconds,
            image_seconds=image_seconds,
        )

    def _plan_finetune(
        self, done: list[Stage], seconds_left: SecondsLeft, find_augmentations: FindAugmentations
    ) -> Stage | None:
        """Plans to fine-tune the strongest candidate that has time for the target number of epochs.

        If no candidate has, half as many epochs will do. Returns None if even that is too slow.
        """
        candidates = self._worth_finetuning(head=done[0])
        min_seconds = 2 * self.candidates.startup_seconds(candidates[-1])
        if _spare_seconds(done, seconds_left()) < min_seconds:
            return None

        def affordable_epochs(candidate: Candidate) -> int:
            cost = self._finetune_cost(candidate)
            reserved = max(cost.export_seconds, *(stage.finishing_seconds for stage in done))
            available = _PLANNED_FRACTION * (seconds_left() - reserved) - cost.setup_seconds
            return int(available / cost.epoch_seconds)

        for min_epochs in (self._target_epochs, max(self._target_epochs // 2, _MIN_EPOCHS)):
            for candidate in candidates:
                has_time = affordable_epochs(candidate) >= min_epochs
                if not (has_time and self.candidates.try_download(candidate)):
                    continue
                augmentations = find_augmentations()
                # Finding the augmentations took time, so the epochs are counted again.
                epochs = int(np.clip(affordable_epochs(candidate), 1, _MAX_EPOCHS))
                cost = self._finetune_cost(candidate)
                keys = self._finetune_keys(candidate, augmentations)
                blocks = candidate.train_blocks
                prefix = f"the last {blocks} blocks of " if blocks else ""
                suffix = ", with flips" if augmentations.flips else ""
                return Stage(
                    name=f"{len(done) + 1}-finetune",
                    title=f"{prefix}{self.candidates.title(candidate)}, fine-tuned{suffix}",
                    keys=merged(keys, recipes.schedule(epochs)),
                    seconds=cost.training_seconds(epochs),
                    finishing_seconds=cost.export_seconds,
                    image_seconds=self.candidates.forward_seconds(candidate, "float32"),
                )
        return None

    def _worth_finetuning(self, head: Stage) -> list[Candidate]:
        """Returns the candidates that might beat the fitted head, the strongest first."""
        head_backbone = recipes.BACKBONES.get(head.keys["model"]["pretrained"])
        has_strong_features = head_backbone is not None and head_backbone.has_strong_features
        excluded = []
        if head_backbone is not recipes.DINOV2_BASE:  # It was too slow even with only a head.
            excluded.append(recipes.DINOV2_BASE)
        if self.task.scoring.skill(head.scores) >= _HIGH_SKILL and has_strong_features:
            excluded.append(recipes.RESNET)
        offered = self.candidates.offered(self._within_size_limit(recipes.FINETUNES))
        return [candidate for candidate in offered if candidate.backbone not in excluded]

    def _finetune_keys(
        self, candidate: Candidate, augmentations: SafeAugmentations
    ) -> dict[str, Any]:
        recipe = recipes.finetune(candidate, len(self.train), augmentations, self.task)
        return self.candidates.keys(candidate) | recipe

    def _finetune_cost(self, candidate: Candidate) -> StageCost:
        candidates = self.candidates
        scoring_seconds = 2 * candidates.scoring_seconds(candidate) + candidates.decode_seconds
        setup_seconds = (
            candidates.startup_seconds(candidate)
            + candidates.feature_seconds(candidate, "train")
            + len(self.train) * candidates.decode_seconds
            + len(self.splits["validation"]) * scoring_seconds
        )
        export_seconds = (
            candidates.export_seconds(candidate)
            + self._final_scoring_images * scoring_seconds
            + self._guard_images * candidates.forward_seconds(candidate, "float32")
        )
        epoch_seconds = len(self.train) * self._finetune_seconds_per_image(candidate)
        return StageCost(setup_seconds, epoch_seconds, export_seconds)

    def _finetune_seconds_per_image(self, candidate: Candidate) -> float:
        all_blocks_seconds = self.candidates.seconds_per_image(
            "training",
            candidate._replace(train_blocks=None),
            lambda timed: self._finetune_keys(timed, SafeAugmentations()),
            self.speed.training,
        )
        trained_blocks = candidate.train_blocks or math.inf
        trained_fraction = min(trained_blocks / (candidate.backbone.blocks or 1), 1)
        # A backward pass costs two forward passes, and covers only the trained blocks.
        return all_blocks_seconds * (1 + 2 * trained_fraction) / 3

    def _plan_scratch(
        self, done: list[Stage], seconds_left: SecondsLeft, find_augmentations: FindAugmentations
    ) -> Stage | None:
        """Plans to train a network from scratch. Returns None if a later stage has too little time.

        As the first stage, the network is the one that the user named, and it is always trained.
        """
        candidates = self.candidates
        train_count = len(self.train)
        slowness = self.speed.slowness
        if done and _spare_seconds(done, seconds_left()) < 30 * slowness:
            return None
        flips = find_augmentations().flips
        keys = candidates.shared_keys | recipes.scratch(
            candidates.image_side, train_count, flips, is_default_model=bool(done), task=self.task
        )
        config = self.request.config(merged(keys))
        training_seconds = self.speed.training(config)  # per image
        passes = 2 if flips else 1  # With flips, each prediction averages two passes.
        scoring_seconds = training_seconds * passes + candidates.decode_seconds
        setup_seconds = (
            12 * slowness
            + train_count * candidates.decode_seconds
            + len(self.splits["validation"]) * scoring_seconds
        )
        final_images = self._final_scoring_images + self._guard_images
        export_seconds = 12 * slowness + final_images * scoring_seconds
        cost = StageCost(setup_seconds, train_count * training_seconds, export_seconds)

        reserved = max([cost.export_seconds, *(stage.finishing_seconds for stage in done)])
        # Pretrained weights do better on colour images, so there fine-tuning gets most of the time.
        time_fraction = 0.35 if done and self.train.facts["channels"].max() > 1 else 1
        available = time_fraction * _PLANNED_FRACTION * (seconds_left() - reserved)
        epochs = int((available - cost.setup_seconds) / cost.epoch_seconds)
        if done and epochs < _MIN_EPOCHS:
            return None
        # If this is the only model, it has to learn something, even if that overruns the time.
        min_epochs = 1 if done else math.ceil(_TARGET_IMAGES_SEEN / train_count)
        epochs = int(np.clip(epochs, min_epochs, _MAX_EPOCHS_FROM_SCRATCH))
        suffix = ", with flips" if flips else ""
        return Stage(
            name=f"{len(done) + 1}-scratch",
            title=f"{config.model.name} from scratch{suffix}",
            keys=merged(keys, recipes.schedule(epochs)),
            seconds=cost.training_seconds(epochs),
            finishing_seconds=cost.export_seconds,
            image_seconds=scoring_seconds,
        )

    def _fits_size_limit(self, backbone: Backbone) -> bool:
        max_megabytes = self.request.max_megabytes or math.inf
        return backbone.export_megabytes(self.task.width) <= max_megabytes

    def _within_size_limit(self, candidates: list[Candidate]) -> list[Candidate]:
        return [candidate for candidate in candidates if self._fits_size_limit(candidate.backbone)]

    @property
    def _has_named_weights(self) -> bool:
        """Tells whether the user has set `model.pretrained`."""
        return bool(self.request.base.model.pretrained)

    @property
    def _target_epochs(self) -> int:
        """Returns the number of epochs that fine-tuning needs to be worth its time."""
        epochs = _TARGET_IMAGES_SEEN / len(self.train)
        return int(np.clip(epochs, _MIN_EPOCHS + 2, _MAX_EPOCHS // 2))

    @property
    def _final_scoring_images(self) -> int:
        """Returns the number of images that are scored when the winner's run is finished."""
        return len(self.splits.get("test") or self.splits["validation"])

    @property
    def _guard_images(self) -> int:
        """Returns the number of images whose features `decision.unfamiliar` needs."""
        count = min(len(self.train), MOST_IN_BANK) + len(self.splits["validation"])
        return count if self.request.base.decision.unfamiliar else 0


def _spare_seconds(done: list[Stage], seconds_left: float) -> float:
    """Returns the time that remains after reserving enough to export any stage in `done`."""
    return seconds_left - max(stage.finishing_seconds for stage in done)
