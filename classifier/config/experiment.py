"""Declares `ExperimentConfig`, and the checks that involve more than one section."""

import functools
import os

from classifier.config import values as v
from classifier.config.dataset import Datasets, EvalDataset, TrainDataset
from classifier.config.model import ModelSection
from classifier.config.runtime import Runtime
from classifier.config.section import (
    ConfigError,
    Section,
    option,
    subsection,
    unknown_value_message,
)
from classifier.config.tasks import TASKS, Decision
from classifier.config.tracking import Tracking
from classifier.config.train import Evaluation, Export, Train


class ExperimentConfig(Section):
    """Describes one experiment. A section may be a dict; `docs/config.md` lists the keys."""

    model_dir: v.Path | None = option(
        None,
        "The run directory, which receives the checkpoints, logs and export. Default: "
        "`runs/<name of the config, or of the data>`.",
        free=True,
    )
    seed: v.Seed = option(
        0, "The random seed for weight initialization, shuffling, augmentation and dropout."
    )
    task: str = option(
        "multiclass",
        "What the model predicts for an image: one class (`multiclass`), any number of tags "
        "(`multilabel`), or numbers (`regression`). See [tasks.md](tasks.md).",
    )
    runtime: Runtime = subsection(Runtime, free=True)
    train_dataset: TrainDataset = subsection(
        TrainDataset,
        "The training data, and the preprocessing for all data. If `model.pretrained` is set, "
        "the preprocessing keys from `image_size` to `std` default to the values that the "
        "pretrained weights were trained with.",
    )
    validation_dataset: EvalDataset = subsection(
        EvalDataset,
        "The data that is evaluated during training. Default: a `val` split next to the training "
        "data, or else a held-out fraction of the training data.",
    )
    test_dataset: EvalDataset = subsection(
        EvalDataset,
        "The data that is evaluated once, at the end of training. Default: a `test` split next "
        "to the training data.",
    )
    unlabelled_dataset: EvalDataset = subsection(
        EvalDataset,
        "Images without labels. If `model.distill` is set, the teacher labels them. Otherwise "
        "this section turns on gradual self-training, with one stage for each of its "
        "environments. The batch size and `cache` are taken from `train_dataset`.",
    )
    model: ModelSection = subsection(ModelSection)
    train: Train = subsection(Train)
    evaluation: Evaluation = subsection(Evaluation)
    decision: Decision = subsection(Decision, free=True)
    export: Export = subsection(Export, free=True)
    tracking: Tracking = subsection(Tracking, free=True)

    @property
    def run_path(self) -> str:
        """Returns `model_dir`, or by default a folder in `runs/` that is named after the data."""
        data = self.train_dataset
        folder = data.data_dir and os.path.basename(os.path.abspath(data.data_dir))
        name = data.name or (folder or "").removesuffix(".csv") or data.builder
        return self.model_dir or os.path.join("runs", "digits" if name == "auto" else name)

    @property
    def self_trains(self) -> bool:
        """Tells whether the run self-trains: it has unlabelled data, and no teacher to distil."""
        return self.unlabelled_dataset.is_stated and not self.model.distill.teacher

    @property
    def only_fits_head(self) -> bool:
        """Tells whether fitting the head is all the training, since no step changes a weight."""
        finetune, schedule = self.model.finetune, self.model.learning_rate
        has_rate_zero = schedule.name == "constant" and schedule.initial_lr == 0
        gets_other_weights = bool(self.train.init_checkpoint or self.train.pruning.rate)
        fits_head = finetune.fit_head and finetune.freeze_backbone
        return fits_head and has_rate_zero and not gets_other_weights

    @property
    def logged_metrics(self) -> list[str]:
        always_logged = TASKS[self.task].metrics[: TASKS[self.task].always_logged]
        names = ("loss", *always_logged, *self.train.metrics, self.evaluation.metric)
        return list(dict.fromkeys(names))

    @property
    def datasets(self) -> Datasets:
        others = (self.validation_dataset, self.test_dataset, self.unlabelled_dataset)
        return Datasets(self.train_dataset, *others, TASKS[self.task].labels)

    def check(self) -> None:
        train = self.train_dataset
        for name in ("validation_dataset", "test_dataset", "unlabelled_dataset"):
            dataset: EvalDataset = getattr(self, name)
            try:
                dataset.check_source(dataset.inherited_builder(train))
            except ConfigError as error:
                raise error.under(name) from None
            if dataset.image_size and train.image_size not in (None, dataset.image_size):
                raise ConfigError(
                    (name, "image_size"),
                    "differs from train_dataset.image_size, but all data is resized to one size. "
                    "Remove it.",
                )
        if train.fold and self.validation_dataset.is_stated:
            problem = (
                "contradicts train_dataset.fold, which takes the validation data from the "
                "training data, and which `classifier sweep --folds` sets. Set "
                "validation_dataset to null."
            )
            raise ConfigError("validation_dataset", problem, "train_dataset.fold")
        self._check_cross_validation()
        self._check_task()
        self._check_self_training()
        if self.train.early_stopping.patience and self.evaluation.skip_eval:
            raise ConfigError(
                "train.early_stopping.patience",
                "needs evaluations, but evaluation.skip_eval is true. Remove one of the two keys.",
                "evaluation.skip_eval",
            )
        if self.model.sync_batch_norm and (self.train.accumulation_steps or 1) > 1:
            raise ConfigError(
                "train.accumulation_steps",
                "contradicts model.sync_batch_norm, which needs the whole batch at once. Remove "
                "one of the two keys.",
            )

    def _check_cross_validation(self) -> None:
        if not self.train_dataset.cross_validation_folds:
            return
        key = "train_dataset.cross_validation_folds"
        rivals = {
            "validation_dataset": self.validation_dataset.is_stated,
            "model.average_flips": self.model.average_flips,
            "evaluation.steps": self.evaluation.steps,
        }
        for rival, is_stated in rivals.items():
            if is_stated:
                raise ConfigError(key, f"contradicts {rival}. Remove one of the two keys.", rival)
        if not self.only_fits_head:
            finetune = self.model.finetune
            is_frozen_fit = finetune.fit_head and finetune.freeze_backbone
            rival = "model.learning_rate" if is_frozen_fit else "model.finetune"
            raise ConfigError(
                key,
                "needs a run that only fits a head, with model.finetune.fit_head, "
                "freeze_backbone and a constant learning rate of 0. To cross-validate any other "
                "run, set this key to null and use `classifier sweep --folds`.",
                rival,
            )

    def _check_task(self) -> None:
        """Refuses keys that do not apply to the task, and fills in the task's default metrics."""
        if self.task not in TASKS:
            raise ConfigError("task", unknown_value_message(self.task, TASKS))
        if self.train_dataset.num_classes == 1 and TASKS[self.task].labels == "classes":
            problem = "should be 2 or more, because one class is no choice for a classifier."
            raise ConfigError("train_dataset.num_classes", problem)
        known = TASKS[self.task].metrics
        for key in TASKS[self.task].refused:
            *parents, name = key.split(".")
            if functools.reduce(getattr, parents, self).states(name):
                problem = f"has no meaning for task: {self.task}. Remove it, or change the task."
                raise ConfigError(key, problem)
        if not self.train.states("metrics"):
            object.__setattr__(self, "train", self.train.replace(metrics=known[:1]))
        if not self.evaluation.states("monitor"):
            object.__setattr__(self, "evaluation", self.evaluation.replace(monitor=known[0]))
        monitor = self.evaluation.monitor
        if unknown := [name for name in self.train.metrics if name not in known]:
            raise ConfigError("train.metrics", unknown_value_message(unknown[0], known))
        monitorable = (*known, "loss")
        if self.evaluation.metric not in monitorable:
            worst = (f"worst/{name}" for name in monitorable)
            raise ConfigError(
                "evaluation.monitor", unknown_value_message(monitor, [*monitorable, *worst])
            )

    def _check_self_training(self) -> None:
        unlabelled = self.unlabelled_dataset
        if self.train.states("self_training") and not unlabelled.is_stated:
            raise ConfigError(
                "train.self_training",
                "needs unlabelled_dataset. Set that section, or remove this one.",
                "unlabelled_dataset",
            )
        if self.train.states("self_training") and self.model.distill.teacher:
            raise ConfigError(
                "train.self_training", "contradicts model.distill. Remove one of the two sections."
            )
        if self.self_trains and TASKS[self.task].labels != "classes":
            problem = (
                f"self-training has no meaning for task: {self.task}. Set model.distill to learn "
                "from unlabelled images, or remove this section."
            )
            raise ConfigError("unlabelled_dataset", problem)
        if self.self_trains and self.train_dataset.augmenter.mixes:
            raise ConfigError(
                "train_dataset.augmenter",
                "mixup and cutmix cannot be used in self-training, because the teacher would "
                "have to label mixed images. With unlabelled_dataset, use train.manifold_mixup "
                "instead.",
            )
        for key in ("batch_size", "use_per_replica_batch_size", "cache"):
            if unlabelled.states(key):
                raise ConfigError(
                    ("unlabelled_dataset", key), "is always taken from train_dataset. Remove it."
                )
