"""Fills in the settings that depend on the data and the devices, and converts epochs to steps."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from classifier.config.dataset import EvalDataset, TrainDataset
from classifier.config.experiment import ExperimentConfig
from classifier.config.optimizer import DEFAULT_LEARNING_RATES
from classifier.config.section import unknown_value_message
from classifier.config.timeline import Timeline
from classifier.config.user_code import add_import_folder
from classifier.data import manifest
from classifier.data.examples import Examples
from classifier.data.images.preprocessing import Preprocessing
from classifier.data.images.tf_preprocessing import TfPreprocessing, in_tensorflow
from classifier.data.stored import Stored
from classifier.errors import UserError, listing
from classifier.models.factory import build_network
from classifier.models.network import Network
from classifier.planning.data_defaults import resolve_dataset, with_absolute_paths
from classifier.runs.directory import RunDirectory
from classifier.runs.spec import Origin, RunSpec
from classifier.runtime import hardware
from classifier.runtime.files import absolute
from classifier.tasks.base import Task, make_task, task_of

MAX_BATCH = 2**20


@dataclasses.dataclass(frozen=True)
class Plan:
    """Holds a run's spec, and the settings that follow from the spec on the current devices."""

    spec: RunSpec
    task: Task
    timeline: Timeline
    replicas: int
    accumulation_steps: int

    @property
    def config(self) -> ExperimentConfig:
        return self.spec.config

    @property
    def preprocessing(self) -> TfPreprocessing:
        return in_tensorflow(self.config.train_dataset)

    @property
    def microbatch_size(self) -> int:
        """Returns the examples in one forward pass of one replica, on the current devices.

        `spec.microbatch_size` is the value from the run's first start.
        """
        return self.spec.global_batch // self.replicas // self.accumulation_steps

    @property
    def log_steps(self) -> int:
        stated = self.config.train.time_history.log_steps
        return stated or min(100, max(self.timeline.total_steps // 10, 1))

    def starting_from(self, step: int, rate_batch: int, statistics: Any) -> "Plan":
        """Returns a copy of the plan that continues from an init checkpoint at `step`.

        `rate_batch` is the batch size that scales the learning rate. `statistics` are the label
        statistics that the checkpoint was trained with.
        """
        spec = dataclasses.replace(
            self.spec, first_step=step, rate_batch=rate_batch, label_statistics=statistics
        )
        task = dataclasses.replace(self.task, statistics=statistics)
        return dataclasses.replace(self, spec=spec, task=task)


def make_plan(
    config: ExperimentConfig,
    splits: dict[str, Examples],
    replicas: int,
    earlier: RunSpec | None,
    pretrained: Origin | None = None,
    stored: Stored | None = None,
) -> Plan:
    """Builds the plan of a run, and checks that the config suits the data and the devices.

    `earlier` is the spec of the run that is being resumed, whose global batch size is kept.
    `pretrained` describes the pretrained weights. `stored` holds the tables and reading rules that
    the run records about its data.
    """
    examples = splits["train"]
    stored = stored or Stored(())
    dataset = resolve_dataset(config, examples, earlier.config.train_dataset if earlier else None)
    dataset = stored.applied_to(dataset)
    batch = _global_batch(dataset, replicas, earlier)
    accumulation = _accumulation_steps(config, batch, replicas, earlier)
    count = len(examples) + (0 if config.self_trains else len(splits.get("unlabelled", ())))
    steps = config.train.steps or max((config.train.examples_per_epoch or count) // batch, 1)
    epochs = config.train.epochs or _default_epochs(steps, bool(config.model.pretrained))
    schedule = config.model.learning_rate
    if schedule.initial_lr is None:
        schedule = schedule.replace(initial_lr=DEFAULT_LEARNING_RATES[config.model.optimizer.name])
    resolved = config.replace(
        model_dir=absolute(config.run_path),
        train_dataset=dataset,
        validation_dataset=with_absolute_paths(config.validation_dataset),
        test_dataset=with_absolute_paths(config.test_dataset),
        unlabelled_dataset=with_absolute_paths(config.unlabelled_dataset),
        model=config.model.replace(learning_rate=schedule),
        train=config.train.replace(epochs=epochs),
    )
    if config.train.early_stopping.patience and "validation" not in splits:
        raise UserError(
            "train.early_stopping.patience: needs validation data. Raise "
            "train_dataset.validation_fraction, or remove the key."
        )
    statistics = make_task(config.task, examples.class_names).objective.statistics_of(
        examples.labels
    )
    teacher = _teacher_spec(config, examples.class_names, earlier)
    statistics = teacher.label_statistics if teacher else statistics
    spec = RunSpec(
        config=resolved,
        class_names=list(examples.class_names),
        data={name: manifest.fingerprint(split) for name, split in splits.items()},
        global_batch=batch,
        microbatch_size=earlier.microbatch_size if earlier else batch // replicas // accumulation,
        rate_batch=earlier.rate_batch if earlier else batch,
        first_step=earlier.first_step if earlier else 0,
        saved_step=earlier.saved_step if earlier else None,
        probe_logits=earlier.probe_logits if earlier else None,
        pretrained=pretrained,
        resumed_at=earlier.resumed_at if earlier else [],
        found_tables=stored.tables,
        reading_rules=stored.rules,
        image_traits=int(np.bitwise_or.reduce(examples.facts["traits"])),
        examples={name: len(split) for name, split in splits.items()},
        teacher=teacher.encode().decode() if teacher else None,
        label_statistics=earlier.label_statistics if earlier else statistics,
        feature_precision=earlier.feature_precision if earlier else "float32",
    )
    if dataset.augmenter.mixes and batch // replicas % 2:
        raise UserError(
            "train_dataset.batch_size: mixup and cutmix mix pairs of examples, but each "
            f"replica's batch size is {batch // replicas}. Make that even."
        )
    _check_batches_fit(resolved, spec, replicas)
    task = dataclasses.replace(
        task_of(spec),
        label_smoothing=config.model.loss.label_smoothing,
        class_weights=class_weights_of(config, task_of(spec), examples.labels),
    )
    _check_decision(config, task, splits, is_resumed=earlier is not None)
    _check_environments(config, splits, batch)
    stages = splits["unlabelled"].members() if "unlabelled" in splits and config.self_trains else []
    passes = config.train.self_training.epochs_per_stage
    stage_steps = tuple(passes * max(len(stage) // batch, 1) for stage in stages)
    timeline = Timeline(epochs, steps, stage_steps)
    return Plan(spec, task, timeline, replicas, accumulation)


def _default_epochs(steps_per_epoch: int, is_pretrained: bool) -> int:
    """Returns enough epochs to reach a target number of steps, within fixed limits."""
    target_steps, min_epochs, max_epochs = (400, 3, 30) if is_pretrained else (1000, 10, 100)
    return int(np.clip(-(-target_steps // steps_per_epoch), min_epochs, max_epochs))


def network_of(spec: RunSpec, precision: str = "float32") -> Network:
    """Builds the network that `spec` describes, with newly initialized weights."""
    config, shape = spec.config, Preprocessing.of(spec.config.train_dataset).shape
    return build_network(
        config.model,
        shape,
        task_of(spec).width,
        task=config.task,
        seed=config.seed,
        precision=precision,
    )


def _check_batches_fit(config: ExperimentConfig, spec: RunSpec, replicas: int) -> None:
    """Refuses a batch that is over `MAX_BATCH`, or whose images alone would not fit in memory."""
    batches = {"train_dataset": spec.global_batch} | {
        key: evaluation_batch(spec, getattr(config, key), replicas)
        for key in ("validation_dataset", "test_dataset")
    }
    bytes_per_image = math.prod(Preprocessing.of(config.train_dataset).shape)
    for key, batch in batches.items():
        if batch > MAX_BATCH:
            raise UserError(
                f"{key}.batch_size: a batch of {batch:,} is over the limit of {MAX_BATCH:,}. "
                "Lower it."
            )
        size = batch // replicas * bytes_per_image
        if size > hardware.memory_bytes():
            raise UserError(
                f"{key}.batch_size: one replica's batch of images takes {size / 1e9:,.0f} GB, "
                "which is more than this machine has. Lower batch_size or image_size."
            )


def _check_environments(config: ExperimentConfig, splits: dict[str, Examples], batch: int) -> None:
    """Checks that the batch size and `evaluation.monitor` suit the environments in the data."""
    names = splits["train"].environment_names
    members = splits["train"].members()
    if batch % len(members):
        raise UserError(
            f"train_dataset.batch_size: {batch} cannot be shared evenly among {len(members)} "
            f"environments. Use {-(-batch // len(members)) * len(members)}."
        )
    if empty := [name for name, ids in zip(names, members, strict=False) if not len(ids)]:
        raise UserError(
            f"train_dataset.environments: {empty[0]} is all held out for validation, so it has no "
            "training examples. Add examples to it."
        )
    if monitored := config.evaluation.monitor.rpartition("/")[0]:
        validation = splits.get("validation")
        pairs = (
            zip(validation.environment_names, validation.members(), strict=False)
            if validation
            else ()
        )
        known = [name for name, ids in pairs if len(ids)]
        if config.evaluation.steps:
            raise UserError(
                f"evaluation.steps: evaluates only part of the data, and so may leave {monitored} "
                "unscored, which evaluation.monitor needs. Remove evaluation.steps."
            )
        if not known:
            raise UserError(
                "evaluation.monitor: the validation data has no environments. Add some, or "
                "monitor a metric without a prefix."
            )
        if monitored not in (*known, "worst"):
            raise UserError(
                f"evaluation.monitor: the validation data has no environment {monitored}. It has "
                f"{listing(known)}."
            )


def evaluation_batch(spec: RunSpec, section: EvalDataset, replicas: int) -> int:
    """Returns the global batch size for evaluating `section`, as a multiple of `replicas`.

    Any padding that the rounding adds is not scored.
    """
    if not section.batch_size:
        return spec.microbatch_size * replicas
    per_replica = section.use_per_replica_batch_size
    if per_replica is None:
        per_replica = spec.config.train_dataset.use_per_replica_batch_size
    return (section.batch_size if per_replica else -(-section.batch_size // replicas)) * replicas


def class_weights_of(
    config: ExperimentConfig, task: Task, labels: np.ndarray
) -> Sequence[float] | None:
    """Returns the loss weight of each class in label order, or None if there are no weights."""
    stated = config.model.loss.class_weights
    names = task.class_names
    if isinstance(stated, str):
        return task.objective.balanced_weights(labels)
    for name in stated or ():
        if name not in names:
            raise UserError(
                f"model.loss.class_weights: the class {unknown_value_message(name, names)}"
            )
    return tuple(stated.get(name, 1.0) for name in names) if stated else None


def _teacher_spec(
    config: ExperimentConfig, names: Sequence[str], earlier: RunSpec | None
) -> RunSpec | None:
    """Returns the spec of the distillation teacher, or None if there is no teacher.

    A resumed run uses its stored copy of the spec, so the teacher's folder is no longer needed.
    """
    path = config.model.distill.teacher
    if not path:
        return None
    try:
        spec = earlier.teacher_spec if earlier and earlier.teacher else RunDirectory(path).spec()
    except UserError as error:
        raise UserError(f"model.distill.teacher: {error}") from None
    if (spec.config.task, spec.class_names) != (config.task, list(names)):
        raise UserError(
            f"model.distill.teacher: {path} is a {spec.config.task} model for "
            f"{listing(spec.class_names)}, but this run is {config.task} for {listing(names)}. "
            "Train the teacher on these labels."
        )
    if spec.import_root:
        add_import_folder(spec.import_root, is_last_resort=True)
    return dataclasses.replace(spec, resumed_at=[], saved_step=None)


def _check_decision(
    config: ExperimentConfig, task: Task, splits: dict[str, Examples], is_resumed: bool
) -> None:
    """Checks that the validation data is enough to fit the `decision` section."""
    if config.decision.is_stated and "validation" not in splits:
        raise UserError(
            "decision: is fitted on validation data, but this run has none. Raise "
            "train_dataset.validation_fraction, or remove the section."
        )
    if config.decision.is_stated:
        # `decision.precision` may change on a resume, so it must not stop a resumed run's training.
        options = config.decision.replace(precision=None) if is_resumed else config.decision
        task.calibration.check_targets(options, splits["validation"].labels)


def _global_batch(dataset: TrainDataset, replicas: int, earlier: RunSpec | None) -> int:
    """Returns the batch size over all replicas. A resumed run keeps its original batch size."""
    assert dataset.batch_size
    batch = dataset.batch_size * (replicas if dataset.use_per_replica_batch_size else 1)
    if earlier and earlier.global_batch % replicas:
        raise UserError(
            f"runtime: this run's global batch of {earlier.global_batch} cannot be shared evenly "
            f"among {replicas} replicas. Use a number of devices that divides it."
        )
    if not earlier and batch % replicas:
        raise UserError(
            f"train_dataset.batch_size: {batch} cannot be shared evenly among {replicas} replicas. "
            f"Use {-(-batch // replicas) * replicas}."
        )
    return earlier.global_batch if earlier else batch


def _accumulation_steps(
    config: ExperimentConfig, batch: int, replicas: int, earlier: RunSpec | None
) -> int:
    """Returns the number of gradient accumulation steps.

    Unless the config sets it, a resumed run uses the fewest steps that keep a microbatch no larger
    than at the run's first start.
    """
    replica_batch = batch // replicas
    stated = config.train.accumulation_steps
    if stated and replica_batch % stated:
        raise UserError(
            f"train.accumulation_steps: {stated} does not divide a replica's {replica_batch} "
            "examples. Choose a number that does."
        )
    if stated or not earlier or config.model.sync_batch_norm:
        return stated or 1
    # Manifold mixup pairs the examples within a microbatch, so its size must be even.
    multiple = 2 if config.train.manifold_mixup.layers else 1
    for steps in range(1, replica_batch + 1):
        fits = replica_batch // steps <= earlier.microbatch_size
        if fits and replica_batch % (steps * multiple) == 0:
            return steps
    return 1
