"""The `train`, `evaluation` and `export` sections."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator

from classifier.config import values as v
from classifier.config.methods import ManifoldMixup, Pruning, SelfTraining
from classifier.config.section import ConfigError, Section, option, subsection


def _named_callback(value: Any) -> Any:
    value = {"name": value} if isinstance(value, str) else value
    if not isinstance(value, Mapping) or not v.is_import_path(str(value.get("name"))):
        raise ValueError("should list package.module:Class, or {name: package.module:Class, ...}")
    return value


CallbackList = Annotated[
    tuple[Annotated[dict[str, Any], BeforeValidator(_named_callback)], ...], v.Listed
]


class Callbacks(Section):
    """Chooses what runs beside training."""

    enable_checkpoint_and_export: bool = option(
        True, "Write checkpoints and the export. Without them a run cannot be resumed."
    )
    enable_keep_best: bool = option(True, "Keep a checkpoint of the best evaluation.")
    enable_tensorboard: bool = option(True, "Write `tensorboard/`.", free=True)
    enable_time_history: bool = option(True, "Log speed and seconds.", free=True)
    enable_metrics_log: bool = option(True, "Write `metrics.jsonl` and `answers.csv`.", free=True)
    enable_report: bool = option(True, "Write `report.html` at the end.", free=True)
    custom: CallbackList = option(
        (),
        "Your own Keras callbacks: each is `package.module:Class`, or a section with that as "
        "its `name` and the keyword arguments beside it.",
        free=True,
    )


class TimeHistory(Section):
    """Says how often to log."""

    log_steps: v.Count | None = option(
        None, "Steps between the log's train lines. Default: 100, or a tenth of a shorter run."
    )


class TensorBoard(Section):
    """Chooses what TensorBoard gets."""

    track_lr: bool = option(True, "Plot the learning rate.")
    write_model_weights: bool = option(False, "Write histograms of the weights after each epoch.")
    profile_steps: v.StepRange | None = option(None, "Profile the steps [first, last].")

    def check(self) -> None:
        if self.profile_steps and self.profile_steps[0] > self.profile_steps[1]:
            raise ConfigError("profile_steps", "ends before it starts. Write [first, last].")


class Checkpointing(Section):
    """Says when to save. The end is always saved."""

    every_steps: v.Count | None = option(None, "Save at each multiple of this step.")
    every_minutes: v.Positive | None = option(10.0, "Save when the last save is this old.")
    at_steps: v.Counts | None = option(None, "Save at these steps, and keep them for good.")
    keep: v.Count = option(3, "How many of the newest to keep, besides the best and `at_steps`.")


class EarlyStopping(Section):
    """Ends a run whose `evaluation.monitor` has stopped improving."""

    patience: v.Count | None = option(
        None, "End after this many evaluations without improvement. null: never."
    )
    min_delta: v.NonNegative = option(0.0, "An improvement has to be larger than this.")

    def check(self) -> None:
        if self.min_delta and not self.patience:
            raise ConfigError(
                "min_delta", "has no effect. Set patience too, or remove the key.", "patience"
            )


class Train(Section):
    """Says how long to train, and what to write."""

    epochs: v.Count | None = option(
        None,
        "Default: enough for 1,000 steps, but from 10 to 100 epochs. With pretrained weights, 400 "
        "steps and 3 to 30 epochs.",
    )
    steps: v.Count | None = option(None, "Steps an epoch. Default: examples // global batch.")
    examples_per_epoch: v.Count | None = option(None, "Or that, with this many for the examples.")
    steps_per_loop: v.Count | None = option(
        None,
        "The most steps that run on the device without a return to Python. It changes no "
        "result. Default: 1, and 100 on a TPU.",
        free=True,
    )
    accumulation_steps: v.Count | None = option(
        None,
        "Make each batch of this many microbatches, to save memory. Default: 1, or on a resume "
        "with fewer devices, as many as keep the microbatches their size.",
        free=True,
    )
    metrics: Annotated[tuple[str, ...], v.Listed] = option(
        (),
        "What to log beside the loss and the task's main metric: `top_5`, `balanced_accuracy` and "
        "`macro_f1`; of tags, `roc_auc`; of numbers, `root_mean_squared_error`. Their `r2` is "
        "always logged.",
        free=True,
    )
    max_minutes: v.Positive | None = option(
        None, "Save and exit with status 75 after this long.", free=True
    )
    resume_checkpoint: bool = option(True, "If false, every start is a `--restart`.", free=True)
    init_checkpoint: v.Path | None = option(
        None, "A run or checkpoint to go on from, with its weights, optimizer and epoch."
    )
    init_batch_size: v.Count | None = option(
        None, "The global batch of `init_checkpoint`, which Model Garden's do not record."
    )
    freeze_lr: bool = option(
        False, "Scale the rate by the batch of `init_checkpoint`, not by this run's."
    )
    dynamics: bool = option(False, "Log the gradient's norm, and how far the weights have moved.")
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
                    key, "needs train.init_checkpoint. Set it, or remove this.", "init_checkpoint"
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
                    f"has no effect while train.callbacks.{switch} is false. Remove one.",
                    ("callbacks", switch),
                )


class Evaluation(Section):
    """Says when and how to score the validation data."""

    epochs_between_evals: v.Count = option(1, "Evaluate this often, and at the end.", free=True)
    every_steps: v.Count | None = option(None, "Or at each multiple of this step.", free=True)
    steps: v.Count | None = option(
        None, "Score only this many validation batches; the result is then marked `partial`."
    )
    skip_eval: bool = option(False, "Score neither validation nor test data.", free=True)
    monitor: str = option(
        "",
        "What chooses the best model: `loss` or any metric of the task, perhaps after "
        "`worst/` or an environment's name and `/`. Default: the task's main metric, such as "
        "`accuracy`.",
    )

    @property
    def metric(self) -> str:
        return self.monitor.rpartition("/")[2]

    def check(self) -> None:
        if self.every_steps and self.states("epochs_between_evals"):
            raise ConfigError(
                "every_steps",
                "contradicts epochs_between_evals. Remove one.",
                "epochs_between_evals",
                True,
            )


class Export(Section):
    """Says what to export when training finishes."""

    checkpoint: v.Path = option(
        "best",
        "What is scored on the test set and exported: `best`, `latest` or a checkpoint's path. "
        "A run without a best checkpoint uses its latest.",
    )
    destination: v.Path | None = option(
        None, "Where `--mode export_only` writes. Default: the run's `export/`, as training does."
    )
