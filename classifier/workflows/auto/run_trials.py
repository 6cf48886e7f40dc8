"""Trains the candidates of `auto` that are ordinary runs, and measures their training steps."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tf_keras

from classifier.data.batching.pipeline import Pipeline
from classifier.inference.model import Model
from classifier.planning import pretrained
from classifier.planning.plan import make_plan
from classifier.runs.directory import open_saved
from classifier.runtime import hardware, private, settings, signals
from classifier.training.trainer import compile_learner, train_and_eval
from classifier.workflows.auto import estimates, recipes, views
from classifier.workflows.auto.candidates import Candidate
from classifier.workflows.auto.clock import RanLate
from classifier.workflows.auto.comparison import Answers, Evidence, TrainedModel
from classifier.workflows.auto.recipes import merged
from classifier.workflows.auto.record import Speed, Trial
from classifier.workflows.auto.workbench import Workbench

_TIMING_SECONDS = 3
_RUN_OVERHEAD = 1.12  # for checkpoints, logs and the input pipeline, which a few steps do not show
_TIMED_IMAGES = 64
_SETUPS_TO_TRACE = 4  # Building and tracing a train step takes about this many `Speed.setup`.


class Hopeless(Exception):
    """Signals that a run is so far behind, half-way through, that it will not win."""


class Supervision(NamedTuple):
    """Holds the functions through which the search follows a run."""

    # This gets the images that are left to train on, and raises RanLate if there is no time.
    note_progress: Callable[[int], None] = lambda images_left: None
    is_hopeless: Callable[[dict[str, Any]], bool] = lambda scores: False
    save_record: Callable[[], None] = lambda: None


class _Watcher(tf_keras.callbacks.Callback):
    """Cuts a late run short, and drops a run whose half-way scores are hopeless."""

    def __init__(self, trial: Trial, supervision: Supervision) -> None:
        super().__init__()
        self._trial, self._supervision = trial, supervision
        self._is_ending = False

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        learner = self.model
        step = int(learner.state.step.numpy())
        steps_left = learner.plan.timeline.total_steps - step
        self._is_ending = steps_left <= 1 or learner.last_step is not None
        if self._is_ending:
            return
        try:
            self._supervision.note_progress(steps_left * learner.plan.spec.global_batch)
        except RanLate:
            self._trial.keys["train"]["last_step"] = step + 1
            self._trial.title += f", cut short at step {step + 1:,} of {step + steps_left:,}"
            self._supervision.save_record()
            learner.last_step = step + 1

    def on_test_end(self, logs: Any = None) -> None:
        could_improve = self.model.state.step.numpy() < self.model.plan.timeline.total_steps
        if could_improve and not self._is_ending and self._supervision.is_hopeless(logs):
            raise Hopeless


class RunTrials:
    """Carries out the trials that fine-tune, distil or train from scratch."""

    def __init__(self, bench: Workbench, strategy: tf.distribute.Strategy) -> None:
        self._bench, self._strategy = bench, strategy

    def plan(
        self, name: str, candidate: Candidate, start: Trial | None, flips: bool = False
    ) -> Trial:
        """Returns the trial for a candidate. `start` is the best head, or a student's teacher."""
        bench = self._bench
        keys = bench.shared_keys(candidate)
        if start and start.candidate.examples == candidate.examples:
            dataset = start.keys["train_dataset"]
            if "duplicates" in dataset:
                keys["train_dataset.duplicates"] = dataset["duplicates"]
                sample = bench.sample(candidate.examples)
                keys |= bench.fold_keys(candidate, sample, dataset["duplicates"])
        safe = bench.safe_augmentations._replace(flips=flips)
        recipe = self._recipe(candidate, start, safe)
        trial = Trial(name, candidate, "", merged(keys, recipe))
        if batch := trial.keys["train_dataset"].get("batch_size"):
            share = 2 * len(bench.train.members())  # Each environment gets the same, even number.
            trial.keys["train_dataset"]["batch_size"] = max(batch // share, 1) * share
        trial.is_too_large = candidate.method == "head_run"
        if candidate.method != "head_run":
            trial.keys = merged(trial.keys, self._schedule(trial))
        trial.title = self._title(trial)
        return trial

    def measure(self, trial: Trial) -> tuple[float, Speed]:
        """Times a trial's real training step. Returns its seconds for each image.

        The second result is a rough `Speed`, for a network that has no features to measure.
        """
        bench, strategy = self._bench, self._strategy
        began = time.monotonic()
        config = bench.config(trial).replace(evaluation=None, decision=None)
        if name := config.model.pretrained:  # The weights' values do not change the time.
            config = pretrained.adopt(config, bench.origin(name))
        train = bench.train
        evenly_spaced = np.linspace(0, len(train) - 1, _TIMED_IMAGES).astype(int)
        sample = train.subset(
            np.concatenate([*(ids[:1] for ids in train.members()), evenly_spaced])
        )
        plan = make_plan(config, {"train": sample}, strategy.num_replicas_in_sync, None)
        runtime, batch = config.runtime, plan.spec.global_batch
        precision = hardware.choose_precision(runtime.precision, hardware.device_type(strategy))
        with settings.for_training(deterministic=runtime.deterministic, xla=runtime.enable_xla):
            learner = compile_learner(strategy, plan, precision)
            pipeline = Pipeline(sample, plan.config.train_dataset)
            if plan.spec.teacher:
                pipeline.extras = {"teacher_logits": np.zeros((len(sample), plan.task.width), "f4")}
            make_dataset = functools.partial(
                pipeline.for_training, seed=0, batch=batch, first_step=0
            )
            with private.parallel_iterators():
                batches = iter(strategy.distribute_datasets_from_function(make_dataset))
            learner.prepare_for(0)
            with strategy.scope():
                step = learner.make_train_function()
                step(batches)["loss"].numpy()
                setup_seconds = (time.monotonic() - began) / _SETUPS_TO_TRACE
                seconds = _seconds_per_call(lambda: step(batches)["loss"].numpy()) / batch
        return _RUN_OVERHEAD * seconds, Speed(setup_seconds, 0, seconds / 2, seconds / 2)

    def train(self, trial: Trial, supervision: Supervision | None = None) -> TrainedModel:
        """Trains or resumes a trial's run, and returns the answers of its best checkpoint."""
        bench = self._bench
        run = bench.run_of(trial)
        config = bench.config(trial).replace(model_dir=run.shown)
        self._note_last_step(trial)
        try:
            best = train_and_eval(
                config,
                self._strategy,
                [_Watcher(trial, supervision or Supervision()), *bench.request.callbacks],
                data=bench.request.in_memory_data,
                _prepared=bench.prepared,
                _finishes=False,
                _for_auto=True,
            )
        finally:
            signals.end_run()
        self._note_last_step(trial)
        validation = best["split"]
        model = Model.of_checkpoint(*open_saved(run))
        checked = views.checked_images(validation, estimates.AUGMENTED_IMAGES)
        altered = views.augmented(checked, model.preprocessing, bench.safe_augmentations)
        logits = best["outputs"].logits
        evidence = Evidence(
            Answers.of_examples(validation.subset(np.arange(len(logits))), logits),
            Answers.of_examples(checked, model.answer_split("altered", altered).outputs.logits),
        )
        return TrainedModel(evidence, model.spec, head=None)

    def _note_last_step(self, trial: Trial) -> None:
        """Adds a recorded cut to the run's own config. The steps before the cut are the same."""
        run, last_step = self._bench.run_of(trial), trial.keys["train"].get("last_step")
        if last_step and run.is_run:
            spec = run.spec()
            config = spec.config.replace(train=spec.config.train.replace(last_step=last_step))
            run.write_spec(dataclasses.replace(spec, config=config))

    def _recipe(
        self, candidate: Candidate, start: Trial | None, safe: views.SafeAugmentations
    ) -> dict[str, Any]:
        bench, count = self._bench, candidate.examples
        if candidate.method == "scratch":
            is_default = not bench.request.states("model.name")
            return recipes.scratch(bench.image_side, count, safe, is_default, bench.task)
        assert start
        heads = {"model.head": start.keys["model"]["head"]}
        if candidate.method == "head_run":
            return recipes.head() | heads
        rate = bench.menu.sized_backbone_of(candidate).backbone.learning_rate
        recipe = recipes.finetune(rate, candidate.train_blocks, count, safe, bench.task)
        if candidate.method == "finetune":
            # `multi_block` reads early blocks, whose features depend on the lighting.
            names = [name for name in heads["model.head"] if name != "multi_block"]
            return recipe | {"model.head": names or ["attentive"], "evaluation.monitor": "loss"}
        if candidate.train_blocks is not None:
            recipe = recipes.partial_student(candidate.train_blocks)
        return recipe | {
            "model.distill.teacher": bench.run_of(start).path,
            "runtime.precision": "float32",  # On a CPU, MobileNet is slower in 16 bits.
        }

    def _schedule(self, trial: Trial) -> dict[str, Any]:
        """Divides the candidate's images into whole epochs, which may be a little short or long."""
        bench = self._bench
        config = bench.config(trial)
        count = len(bench.splits_for(config)["train"])
        if bench.request.states("train.epochs"):
            return recipes.schedule(config.train.epochs or 1, None)
        epochs = max(round(trial.candidate.images_seen / count), 1)
        per_epoch = trial.candidate.images_seen / epochs
        is_whole = abs(per_epoch / count - 1) < 0.02 or config.train.examples_per_epoch
        batch = config.train_dataset.batch_size or 1
        if config.train_dataset.use_per_replica_batch_size:
            batch *= self._strategy.num_replicas_in_sync
        return recipes.schedule(epochs, None if is_whole else max(int(per_epoch / batch), 1))

    def _title(self, trial: Trial) -> str:
        bench, candidate = self._bench, trial.candidate
        config = bench.config(trial)
        if candidate.method == "head_run":
            return f"a teacher's head on {bench.describe_backbone(trial)}"
        epochs = config.train.epochs
        details = "for 1 epoch" if epochs == 1 else f"for {epochs} epochs"
        if getattr(config.train_dataset.augmenter, "flip", False):
            details += ", with flips"
        if candidate.method == "scratch":
            return f"{config.model.name} from scratch, {details}"
        parts = {None: "", 0: "a head on "}
        part = parts.get(candidate.train_blocks, f"the last {candidate.train_blocks} blocks of ")
        verb = "distilled" if candidate.method == "student" else "fine-tuned"
        return f"{part}{bench.describe_backbone(trial)}, {verb} {details}"


def _seconds_per_call(work: Callable[[], object]) -> float:
    """Calls `work` for a few seconds, after one call to warm up, and returns a call's mean time."""
    work()
    began = time.monotonic()
    calls = 0
    while calls < 2 or time.monotonic() - began < _TIMING_SECONDS:
        work()
        calls += 1
    return (time.monotonic() - began) / calls
