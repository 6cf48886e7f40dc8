"""Declares the `train`, `evaluation` and `export` sections."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator

from classifier.config import values as v
from classifier.config.methods import ManifoldMixup, Pruning, SelfTraining
from classifier.config.section import ConfigError, Section, option, subsection


def _parse_callback(value: Any) -> Any:
    value = {"name": value} if isinstance(value, str) else value
    if not isinstance(value, Mapping) or not v.is_import_path(str(value.get("name"))):
        raise ValueError("should list package.module:Class, or {name: package.module:Class, ...}")
    return value


CallbackList = Annotated[
    tuple[Annotated[dict[str, Any], BeforeValidator(_parse_callback)], ...], v.Listed
]


class Callbacks(Section):
    """Chooses which outputs are written during training, and adds your own callbacks."""

    enable_checkpoint_and_export: bool = option(
        True, "Write checkpoints and the final export. A run without checkpoints cannot be resumed."
    )
    enable_keep_best: bool = option(
        True, "Keep the checkpoint that has the best value of `evaluation.monitor`."
    )
    enable_tensorboard: bool = option(
        True, "Write TensorBoard logs to `tensorboard/` in the run directory.", free=True
    )
    enable_time_history: bool = option(True, "Log the throughput and the elapsed time.", free=True)
    enable_metrics_log: bool = option(
        True, "Write `metrics.jsonl` and `answers.csv` to the run directory.", free=True
    )
    enable_report: bool = option(
        True, "Write `report.html` to the run directory when training ends.", free=True
    )
    custom: CallbackList = option(
        (),
        "A list of your own Keras callbacks. Each item is `package.module:Class`, or a section "
        "with that import path as its `name` and the constructor's keyword arguments as its "
        "other keys.",
        free=True,
    )


class TimeHistory(Section):
    """Sets how often training progress is logged."""

    log_steps: v.Count | None = option(
        None,
        "The number of steps between two training lines in the log. Default: 100, or a tenth of "
        "the run if the run has fewer than 1,000 steps.",
    )


class TensorBoard(Section):
    """Chooses what is written to TensorBoard."""

    track_lr: bool = option(True, "Plot the learning rate.")
    write_model_weights: bool = option(False, "Write histograms of the weights after each epoch.")
    profile_steps: v.StepRange | None = option(
        None, "Run the TensorFlow profiler over the steps [first, last]."
    )

    def check(self) -> None:
        if self.profile_steps and self.profile_steps[0] > self.profile_steps[1]:
            raise ConfigError("profile_steps", "ends before it starts. Write [first, last].")


class Checkpointing(Section):
    """Sets when checkpoints are saved. A checkpoint is always saved at the end of training."""

    every_steps: v.Count | None = option(None, "Save a checkpoint every this many steps.")
    every_minutes: v.Positive | None = option(
        10.0, "Save a checkpoint when this many minutes have passed since the last one."
    )
    at_steps: v.Counts | None = option(
        None, "Save a checkpoint at each of these steps. These checkpoints are never deleted."
    )
    keep: v.Count = option(
        3,
        "How many of the newest checkpoints to keep, in addition to the best checkpoint and "
        "those of `at_steps`.",
    )


class EarlyStopping(Section):
    """Ends a run whose `evaluation.monitor` has stopped improving."""

    patience: v.Count | None = option(
        None,
        "Stop training after this many evaluations without improvement. null turns early "
        "stopping off.",
    )
    min_delta: v.NonNegative = option(
        0.0,
        "A change of the monitored metric counts as an improvement only if it is larger than "
        "this value.",
    )

    def check(self) -> None:
        if self.min_delta and not self.patience:
            raise ConfigError(
                "min_delta",
                "has no effect without patience. Set patience too, or remove the key.",
                "patience",
            )


class Train(Section):
    """Sets how long to train, which training methods to use, and what to write."""

    epochs: v.Count | None = option(
        None,
        "The number of epochs to train for. Default: enough for 1,000 steps, limited to between "
        "10 and 100 epochs. With pretrained weights, enough for 400 steps, limited to between 3 "
        "and 30 epochs.",
    )
    steps: v.Count | None = option(
        None,
        "The number of steps in each epoch. Default: the number of training examples divided by "
        "the global batch size, rounded down.",
    )
    examples_per_epoch: v.Count | None = option(
        None,
        "The number of examples that count as one epoch when `steps` is not set. Default: the "
        "number of training examples.",
    )
    steps_per_loop: v.Count | None = option(
        None,
        "The maximum number of steps that run on the device before control returns to Python. It "
        "does not affect the results. Default: 1, or 100 on a TPU.",
        free=True,
    )
    accumulation_steps: v.Count | None = option(
        None,
        "Gradient accumulation: split each batch into this many microbatches, to save memory. "
        "Default: 1. When a run is resumed on fewer devices, the default grows so that the "
        "microbatches keep their size.",
        free=True,
    )
    metrics: Annotated[tuple[str, ...], v.Listed] = option(
        (),
        "The metrics to log in addition to the loss and the task's main metric. `multiclass` "
        "offers `top_5`, `balanced_accuracy` and `macro_f1`. `multilabel` offers `roc_auc`. "
        "`regression` offers `root_mean_squared_error`, and always logs `r2`.",
        free=True,
    )
    last_step: v.Count | None = option(
        None,
        "End the training after this step, without changing the learning-rate schedule. "
        "`classifier auto` sets this key if a run is late.",
    )
    max_minutes: v.Positive | None = option(
        None,
        "Save a checkpoint and exit with status 75 after this many minutes. The same command "
        "then resumes the run.",
        free=True,
    )
    resume_checkpoint: bool = option(
        True,
        "Resume the run in `model_dir` if there is one. If false, every start behaves like "
        "`--restart`.",
        free=True,
    )
    init_checkpoint: v.Path | None = option(
        None,
        "Another run or checkpoint to continue from. Its weights, optimizer state and epoch are "
        "all restored.",
    )
    init_batch_size: v.Count | None = option(
        None,
        "The global batch size that `init_checkpoint` was trained with. Model Garden's "
        "checkpoints do not record it.",
    )
    freeze_lr: bool = option(
        False,
        "Apply `scale_by_batch_size` with the batch size of `init_checkpoint` instead of this "
        "run's, so that a new batch size does not change the learning rate.",
    )
    dynamics: bool = option(False, "Log the gradient norm, and how far the weights have moved.")
    pruning: Pruning = subsection(Pruning)
    manifold_mixup: ManifoldMixup = subsection(ManifoldMixup)
    self_training: SelfTraining = subsection(SelfTraining)
    checkpoint: Checkpointing = subsection(Checkpointing, free=True)
    early_stopping: EarlyStopping = subsection(EarlyStopping)
    callbacks: Callbacks = subsection(Callbacks)
    time_history: TimeHistory = subsection(TimeHistory, free=True)
    tensorboard: TensorBoard = subsection(TensorBoard, free=True)

    def check(self) -> None:
        for key in ("freeze_lr", "init_batch_size"):
            if self.states(key) and not self.init_checkpoint:
                raise ConfigError(
                    key,
                    "needs train.init_checkpoint. Set that key, or remove this one.",
                    "init_checkpoint",
                )
        switches = {
            "checkpoint": "enable_checkpoint_and_export",
            "max_minutes": "enable_checkpoint_and_export",
            "tensorboard": "enable_tensorboard",
        }
        for key, switch in switches.items():
            if self.states(key) and not getattr(self.callbacks, switch):
                raise ConfigError(
                    key,
                    f"has no effect while train.callbacks.{switch} is false. Remove one of the "
                    "two keys.",
                    ("callbacks", switch),
                )


class Evaluation(Section):
    """Sets when and how the validation data is evaluated."""

    epochs_between_evals: v.Count = option(
        1, "Evaluate every this many epochs, and at the end of training.", free=True
    )
    every_steps: v.Count | None = option(
        None, "Evaluate every this many steps, instead of using `epochs_between_evals`.", free=True
    )
    steps: v.Count | None = option(
        None, "Evaluate only this many validation batches. The result is then marked `partial`."
    )
    skip_eval: bool = option(
        False, "Evaluate neither the validation data nor the test data.", free=True
    )
    monitor: str = option(
        "",
        "The metric that selects the best checkpoint: `loss` or any metric of the task. Write "
        "`NAME/METRIC` for the metric in one environment, or `worst/METRIC` for the worst "
        "environment. Default: the task's main metric, such as `accuracy`.",
    )

    @property
    def metric(self) -> str:
        """Returns the name of the monitored metric, without an environment or `worst/` prefix."""
        return self.monitor.rpartition("/")[2]

    def check(self) -> None:
        if self.every_steps and self.states("epochs_between_evals"):
            raise ConfigError(
                "every_steps",
                "contradicts epochs_between_evals. Remove one of the two keys.",
                "epochs_between_evals",
                is_mutual=True,
            )


class Export(Section):
    """Chooses what is exported when training finishes."""

    checkpoint: v.Path = option(
        "best",
        "The checkpoint that is evaluated on the test data and exported: `best`, `latest` or a "
        "checkpoint's path. A run without a best checkpoint uses its latest checkpoint.",
    )
    destination: v.Path | None = option(
        None,
        "The folder that `--mode export_only` writes to. Default: `export/` in the run "
        "directory, where training also writes its export.",
    )
