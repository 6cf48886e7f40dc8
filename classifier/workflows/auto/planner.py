"""What `auto` should try next, in the seconds that are left."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from classifier.data.splits import Splits
from classifier.errors import RunError, UserError
from classifier.inference.decisions import MOST_IN_BANK
from classifier.runs.directory import AUTO, RunDirectory
from classifier.workflows.auto import recipes
from classifier.workflows.auto.evidence import Harmless
from classifier.workflows.auto.recipes import Backbone, Rung, merged
from classifier.workflows.auto.record import Stage
from classifier.workflows.auto.request import Request
from classifier.workflows.auto.rungs import TINY, Rungs
from classifier.workflows.auto.speed import Speed

_MARGIN = 0.9  # of the time is planned for, since a machine's speed drifts
STRETCHED = 1.1  # for a rung below which the next is much weaker
_FULL_SIZE = Rung(recipes.MOBILE, 224)  # is such a rung
_WORTH_SHRINKING = 0.75  # of that one's seconds, the most that a smaller size may take
_FEWEST_EPOCHS, _MOST_EPOCHS, _MOST_EPOCHS_FROM_SCRATCH = 3, 50, 150
_GOOD_LENGTH = 4000  # images that fine-tuning should see, before a larger model is worth more
_WHOLE_STEP, _PARTIAL_STEP = 6, 2  # the cost of a student's step, in forward passes
_TEACHING = 1.3  # a teacher's pass within the step, over its features'
_AUDITING = 0.002  # seconds an image
_SUITS = 0.9  # a head this accurate is not beaten by a weaker backbone


class Planner:
    """Turns the machine's speed and the scores so far into stages."""

    def __init__(self, request: Request, splits: Splits, speed: Speed) -> None:
        self.request, self.splits, self.speed = request, splits, speed
        self.train, model = splits["train"], request.base.model
        self.rungs = Rungs(request, splits, speed)
        self.task, self.side = self.rungs.task, self.rungs.side
        self.is_from_scratch = request.states("model.name") and not model.pretrained

    def next_stage(
        self, done: list[Stage], left: Callable[[], float], harmless: Callable[[], Harmless]
    ) -> Stage | None:
        """`left` gives the seconds, and `harmless` is slow, and asked only when needed."""
        kinds = [stage.kind for stage in done]
        if self.is_from_scratch:
            return None if done else self._scratch(done, left, Harmless)
        if not done:
            return self._first(left)
        if done[0].is_too_large:
            return self._student(done, left, harmless) if kinds == ["head"] else None
        is_tiny = self.side <= TINY and not self.request.base.model.pretrained
        if is_tiny and kinds == ["head"] and (stage := self._scratch(done, left, harmless)):
            return stage
        return None if "finetune" in kinds else self._finetune(done, left, harmless)

    def _first(self, left: Callable[[], float]) -> Stage:
        """Under a limit that DINOv2 is over, its head is a teacher, with half of the time."""
        rungs = self.rungs.offered(recipes.HEADS)
        if not (most := self.request.max_megabytes) or self.request.base.model.pretrained:
            return self._head(rungs, left)
        if self._fits(recipes.SMALL):
            return self._head([rung for rung in rungs if self._fits(rung.backbone)], left)
        if not self._fits(least := recipes.MOBILE_SMALL):
            raise UserError(
                f"--max_megabytes: {most:g} is less than our smallest pretrained model, of "
                f"{least.size(self.task.width):.1f}. Raise it, or add --set model.name=convnet."
            )
        teachers = [rung for rung in rungs if rung.backbone in (recipes.BASE, recipes.SMALL)]
        stage = self._head(teachers, lambda: left() / 2, may_win=False)
        return dataclasses.replace(stage, is_too_large=True)

    def _fits(self, backbone: Backbone) -> bool:
        return backbone.size(self.task.width) <= (self.request.max_megabytes or math.inf)

    def _student(
        self, done: list[Stage], left: Callable[[], float], harmless: Callable[[], Harmless]
    ) -> Stage:
        """The strongest that fits the limit. With less time, less of it is trained."""
        fitting, count = [r for r in recipes.STUDENTS if self._fits(r.backbone)], len(self.train)
        self.rungs.is_there(fitting[0])
        for rung in (each for each in fitting if each.backbone is fitting[0].backbone):
            image = self.rungs.scoring(rung) + self.rungs.decoding
            fixed = 2 * self.rungs.starting(rung) + self.rungs.features(rung, "train", "validation")
            finishing = 3 * self.rungs.exporting(rung.backbone) + 4 * self._scored_again * image
            if (spare := _MARGIN * left() - fixed - finishing) > 0:
                break
        epoch = count * (_WHOLE_STEP * image + _TEACHING * done[0].image_seconds)
        if spare / epoch >= self._good_epochs:  # the teacher then labels each augmented image
            part, keys = "all of", recipes.finetune(rung, count, harmless(), self.task)
        elif spare / (epoch := count * _PARTIAL_STEP * image) >= _FEWEST_EPOCHS:
            part, keys = "the last blocks of", recipes.student(trains_blocks=True)
        else:
            part, keys, epoch = "a head on", recipes.student(trains_blocks=False), 0
        epochs = min(int(spare / epoch) if epoch else 1 + 10_000 // count, _MOST_EPOCHS)
        teacher = RunDirectory(self.request.model_dir) / f"{AUTO}/{done[0].name}"
        keys |= {"model.distill.teacher": teacher}
        return Stage(
            "2-student",
            f"{part} {self.rungs.title(rung)}, distilled",
            merged(self.rungs.keys(rung), keys, recipes.lasting(epochs)),
            fixed + epochs * epoch,
            finishing,
            image,
        )

    def _head(self, rungs: list[Rung], left: Callable[[], float], may_win: bool = True) -> Stage:
        """The strongest that fits, and leaves time for what may do better. Or else the quickest."""
        passed, full_size = [], math.inf
        for rung in rungs:
            if rung.backbone is recipes.BASE and self._is_base_hopeless(left()):
                continue
            image = self.rungs.forward(rung, "float32")
            seconds = self.rungs.starting(rung) / 2  # since it traces no backward pass
            seconds += self.rungs.features(rung, "train", "validation")
            seconds += len(self.train) * (self.rungs.decoding + _AUDITING)
            seconds += self.rungs.features(rung, "test")  # for the audit
            finishing = self.rungs.exporting(rung.backbone) if may_win else 0
            if rung == _FULL_SIZE and self.side > TINY:
                full_size = seconds + finishing
            elif rung.backbone is recipes.MOBILE and (
                seconds + finishing > _WORTH_SHRINKING * full_size
            ):
                continue
            keys = merged(self.rungs.keys(rung), recipes.head())
            title = f"a head on {self.rungs.title(rung)}"
            stage = Stage("1-head", title, keys, seconds, finishing, image)
            allowed = self._head_share(rung, left()) * left()
            if seconds + finishing <= allowed and self.rungs.is_there(rung):
                return stage
            passed.append((seconds + finishing, rung, stage))
        for _, rung, stage in sorted(passed, key=lambda each: each[0]):
            if self.rungs.is_there(rung):
                return stage
        error = self.rungs.failures[rungs[-1].backbone.name]
        raise (UserError if isinstance(error, UserError) else RunError)(
            "`auto` starts from pretrained weights, but has none in the cache, and cannot fetch "
            "any from the hub. The ways on:\n"
            "  Run it once on a machine with a network, and share or copy its HF_HOME.\n"
            "  Name a folder of weights: --set model.pretrained=DIR\n"
            "  Train from scratch, which is less accurate: --set model.name=convnet"
        )

    def _is_base_hopeless(self, left: float) -> bool:
        """Which saves timing it."""
        is_cached = any(
            2 * self.rungs.missing(rung, "train") < len(self.train)
            for rung in recipes.HEADS
            if rung.backbone is recipes.BASE
        )
        rung = Rung(recipes.SMALL, 224)
        small = len(self.train) * self.rungs.forward(rung, self.rungs.precision(rung, "train"))
        return not is_cached and small + 2 * self.rungs.starting(Rung(recipes.BASE, 224)) > left

    def _head_share(self, rung: Rung, left: float) -> float:
        """Of the time that is left."""
        if self.side <= TINY:
            return 0.45
        if rung.backbone is not recipes.BASE:
            return STRETCHED if rung == _FULL_SIZE else _MARGIN
        step = 2 * self.rungs.scoring(Rung(recipes.SMALL, 112))
        can_finetune = self._good_epochs * len(self.train) * step < 0.6 * left
        return 0.3 if can_finetune else 0.85

    @property
    def _good_epochs(self) -> int:
        return int(np.clip(_GOOD_LENGTH / len(self.train), _FEWEST_EPOCHS + 2, _MOST_EPOCHS // 2))

    def _finetune(
        self, done: list[Stage], left: Callable[[], float], harmless: Callable[[], Harmless]
    ) -> Stage | None:
        """The strongest rung that can have a good length, or else half of that."""
        count, head = len(self.train), done[0]
        rungs = self.rungs.offered(
            [rung for rung in recipes.FINETUNES if self._fits(rung.backbone)]
        )
        if recipes.BASE.name not in head.title:  # there was no time for it even then
            rungs = [rung for rung in rungs if rung.backbone is not recipes.BASE]
        if self.task.scoring.skill(head.scores) >= _SUITS and "dinov2" in head.title:
            rungs = [rung for rung in rungs if rung.backbone is not recipes.RESNET]
        if self._spare(done, left()) < 2 * self.rungs.starting(rungs[-1]):
            return None

        def keys(rung: Rung, changes: Harmless | None = None) -> dict[str, Any]:
            return self.rungs.keys(rung) | recipes.finetune(
                rung, count, changes or Harmless(), self.task
            )

        def image_seconds(rung: Rung) -> float:
            whole = rung._replace(train_blocks=None)
            seconds = self.rungs.timed("training", whole, keys, self.speed.training)
            share = min((rung.train_blocks or math.inf) / (rung.backbone.blocks or 1), 1)
            return seconds * (1 + 2 * share) / 3  # the backward pass costs two forward ones

        def costs(rung: Rung) -> tuple[float, float, float]:
            """Before and after the steps, of an epoch, and if it wins."""
            scoring = 2 * self.rungs.scoring(rung) + self.rungs.decoding
            fixed = (
                self.rungs.starting(rung)
                + self.rungs.features(rung, "train")
                + count * self.rungs.decoding
            )
            finishing = self.rungs.exporting(rung.backbone) + self._scored_again * scoring
            finishing += self._deciding * self.rungs.forward(rung, "float32")
            epoch = count * image_seconds(rung)
            return fixed + len(self.splits["validation"]) * scoring, epoch, finishing

        def epochs(rung: Rung) -> int:
            fixed, epoch, finishing = costs(rung)
            reserved = max(finishing, *(stage.finishing_seconds for stage in done))
            return int((_MARGIN * (left() - reserved) - fixed) / epoch)

        for fewest in (self._good_epochs, max(self._good_epochs // 2, _FEWEST_EPOCHS)):
            for rung in (r for r in rungs if epochs(r) >= fewest and self.rungs.is_there(r)):
                chosen = keys(rung, harmless())
                length = int(np.clip(epochs(rung), 1, _MOST_EPOCHS))
                fixed, epoch, finishing = costs(rung)
                flips = ", with flips" * harmless().flips
                blocks = f"the last {rung.train_blocks} blocks of " * bool(rung.train_blocks)
                return Stage(
                    f"{len(done) + 1}-finetune",
                    f"{blocks}{self.rungs.title(rung)}, fine-tuned{flips}",
                    merged(chosen, recipes.lasting(length)),
                    fixed + length * epoch,
                    finishing,
                    self.rungs.forward(rung, "float32"),
                )
        return None

    def _scratch(
        self, done: list[Stage], left: Callable[[], float], harmless: Callable[[], Harmless]
    ) -> Stage | None:
        """Of colour images, pretrained weights know more, and fine-tuning gets most of the time."""
        count, slowness = len(self.train), self.speed.slowness
        if done and self._spare(done, left()) < 30 * slowness:
            return None
        keys = self.rungs.shared_keys | recipes.scratch(
            self.side, count, harmless().flips, bool(done), self.task
        )
        config = self.request.config(merged(keys))
        image = self.speed.training(config)
        scoring = image * (1 + harmless().flips) + self.rungs.decoding
        fixed = (
            12 * slowness + count * self.rungs.decoding + len(self.splits["validation"]) * scoring
        )
        finishing = 12 * slowness + (self._scored_again + self._deciding) * scoring
        reserved = max([finishing, *(stage.finishing_seconds for stage in done)])
        share = 0.35 if done and self.train.facts["channels"].max() > 1 else 1
        epochs = int((share * _MARGIN * (left() - reserved) - fixed) / (count * image))
        if done and epochs < _FEWEST_EPOCHS:
            return None
        fewest = 1 if done else -(-_GOOD_LENGTH // count)  # alone, it has to learn something
        epochs = int(np.clip(epochs, fewest, _MOST_EPOCHS_FROM_SCRATCH))
        return Stage(
            f"{len(done) + 1}-scratch",
            f"{config.model.name} from scratch{', with flips' * harmless().flips}",
            merged(keys, recipes.lasting(epochs)),
            fixed + epochs * count * image,
            finishing,
            scoring,
        )

    def _spare(self, done: list[Stage], left: float) -> float:
        return left - max(stage.finishing_seconds for stage in done)

    @property
    def _scored_again(self) -> int:
        """The images that the end of a run scores."""
        return len(self.splits.get("test") or self.splits["validation"])

    @property
    def _deciding(self) -> int:
        """The images whose features `decision.unfamiliar` needs."""
        count = min(len(self.train), MOST_IN_BANK) + len(self.splits["validation"])
        return count if self.request.base.decision.unfamiliar else 0
