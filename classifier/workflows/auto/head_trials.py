"""Fits heads on frozen backbones for `auto`, and measures how long that takes."""

import functools
import itertools
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from classifier.config.experiment import ExperimentConfig
from classifier.config.model import HEADS, HeadName, describe_heads
from classifier.data import holdout
from classifier.data.examples import Examples
from classifier.inference import rounding
from classifier.inference.encoder import Encoder, max_images_with_tokens, pooled
from classifier.inference.engines import quickest_precision
from classifier.inference.heads.fitting import HeadFitter
from classifier.inference.network import LazyNetwork
from classifier.models.records import POOLED
from classifier.planning.data_defaults import with_absolute_weights
from classifier.runs.spec import RunSpec
from classifier.tasks.base import Task
from classifier.tasks.records import Outputs
from classifier.workflows.auto import estimates, recipes, views
from classifier.workflows.auto.candidates import Candidate
from classifier.workflows.auto.comparison import Answers, Evidence, TrainedModel, gain_over
from classifier.workflows.auto.recipes import merged
from classifier.workflows.auto.record import Speed, Trial, Unsuitable
from classifier.workflows.auto.workbench import Workbench
from classifier.workflows.backbone import backbone_for

T = TypeVar("T")
_TIMED_IMAGES = 8  # for each core
_MAX_OUTPUTS_FOR_ATTENTIVE = 100  # With more, fitting it takes longer than the features do.
_MAX_COMPARED_IMAGES = 5000
_MIN_GAIN_OVER_MEAN = 0.5  # in standard errors, for fewer heads to replace the mean of all
_MIN_FLIP_SAMPLE = 50


class _Fit(NamedTuple):
    """Holds a trial's backbone, data and fitter."""

    config: ExperimentConfig
    splits: dict[str, Examples]
    network: LazyNetwork
    fitter: HeadFitter
    task: Task


class HeadTrials:
    """Carries out the trials whose method is `head`."""

    def __init__(self, bench: Workbench) -> None:
        self._bench = bench
        self._network: tuple[object, LazyNetwork] | None = None  # the last one that was used

    def plan(self, name: str, candidate: Candidate) -> Trial:
        """Returns the trial for a candidate. Its keys list all the heads to choose from."""
        bench = self._bench
        heads: Sequence[HeadName] = HEADS
        if not bench.menu.sized_backbone_of(candidate).backbone.has_tokens:
            heads = ["linear"]
        elif bench.task.width > _MAX_OUTPUTS_FOR_ATTENTIVE:
            heads = ["linear", "multi_block"]
        keys = merged(bench.shared_keys(candidate), recipes.head(), {"model.head": list(heads)})
        trial = Trial(name, candidate, "", keys, is_too_large=bool(bench.menu.students))
        trial.title = self._title(trial, "heads")
        return trial

    def measure(self, trial: Trial) -> Speed:
        """Builds a trial's network, and times it on a few of the real images."""
        network = self._network_for(self._bench.config(trial))
        setup_seconds, _ = _timed(network.keras)
        exact, rounded = Encoder(network), Encoder(network, quickest_precision(network.config))
        sample = self._bench.sample(_TIMED_IMAGES * exact.parallel_batches)
        decode = functools.partial(views.resized_pixels, sample, network.preprocessing)
        decoding_seconds, pixels = _timed(decode)

        def seconds_per_image(encoder: Encoder) -> float:
            encoder.encode_pixels(pixels[:1])  # The first call loads the graph.
            seconds, _ = _timed(functools.partial(encoder.encode_pixels, pixels))
            return (seconds + decoding_seconds) / len(sample)

        exact_seconds = seconds_per_image(exact)
        is_rounded = len(self._bench.train) >= rounding.FEWEST_IMAGES
        rounded_seconds = seconds_per_image(rounded) if is_rounded else exact_seconds
        rounded_seconds /= rounded.cluster_speedup
        return Speed(setup_seconds, decoding_seconds / len(sample), rounded_seconds, exact_seconds)

    def encode(self, trial: Trial, note_progress: Callable[[int], None]) -> None:
        """Puts the training features into the cache, and finds the duplicates among them."""
        bench = self._bench
        sample = bench.sample(trial.candidate.examples)
        network = self._network_for(bench.config(trial))
        if len(sample) > max_images_with_tokens(network):
            if bench.request.states("model.head"):
                raise Unsuitable("the tokens of so many images are over their limit")
            trial.keys["model"]["head"] = ["linear", "multi_block"]
            network = self._network_for(bench.config(trial))
        encoder = Encoder(network, rounding.checked_precision(network, sample))
        features = encoder.encode_for_heads(sample, "train", note_progress)
        if "validation" not in bench.splits:
            bench.keep_duplicates_together(trial, sample, pooled(features[POOLED]))

    def fit(self, trial: Trial) -> TrainedModel:
        """Fits each head, and keeps the best of their means in the trial's keys and title."""
        bench = self._bench
        fit = self._prepare(trial)
        names = fit.config.model.head
        choices = [names]
        if not bench.request.states("model.head") and trial.outcome is None:
            sizes = range(len(names) - 1, 0, -1)
            choices += [each for size in sizes for each in itertools.combinations(names, size)]
        by_choice = self._evidence(trial, fit, choices)
        gains = [
            gain_over(fit.task, each, by_choice[0], bench.request.balances) for each in by_choice
        ]
        best = max(range(len(choices)), key=lambda index: gains[index].mean)
        best = best if gains[best].exceeds(_MIN_GAIN_OVER_MEAN) else 0
        trial.keys["model"]["head"] = list(choices[best])
        trial.title = self._title(trial, describe_heads(choices[best]))
        evidence = by_choice.pop(best)
        evidence = evidence._replace(
            passed_over=np.array([each.plain.logits for each in by_choice])
        )
        config = fit.network.config
        spec = RunSpec.without_training(
            with_absolute_weights(config.replace(model=config.model.replace(head=choices[best]))),
            list(fit.task.class_names),
            pretrained=bench.origin(trial.candidate.backbone),
            label_statistics=fit.task.statistics,
            feature_precision=fit.fitter.precision,
        )
        return TrainedModel(evidence, spec, fit.fitter.weights(choices[best], fit.task))

    def count_cached(self, trial: Trial) -> tuple[int, int]:
        """Returns how many training images, and held-out images, have their features cached."""
        bench = self._bench
        network = self._network_for(bench.config(trial))
        precision = rounding.checked_precision(network, bench.sample(trial.candidate.examples))
        train = len(bench.train) - Encoder(network, precision).count_missing(bench.train)
        held_out = [examples for split, examples in bench.splits.items() if split != "train"]
        return train, sum(len(each) - Encoder(network).count_missing(each) for each in held_out)

    def pooled_features(self, trial: Trial, splits: dict[str, Examples]) -> np.ndarray:
        """Returns the trial's frozen features for all the splits, one after another."""
        network = self._network_for(self._bench.config(trial))
        precision = rounding.checked_precision(network, splits["train"])
        features = [pooled(Encoder(network, precision).encode(splits["train"], "train"))]
        for split, examples in splits.items():
            if split != "train":  # The winner's run will need all that its heads read.
                features.append(pooled(Encoder(network).encode_held_out(examples, split)))
        return np.concatenate(features)

    def are_flips_safe(self, trial: Trial) -> bool:
        """Tells whether a fitted head's answers show that a horizontal flip changes no label."""
        fit = self._prepare(trial)
        examples, folds = self._checked_images(fit, fit.splits["validation"], 2 * _MIN_FLIP_SAMPLE)
        if len(examples) < _MIN_FLIP_SAMPLE:
            return False
        pixels = views.resized_pixels(examples, fit.network.preprocessing)
        mirrored = views.with_pixels(examples, np.ascontiguousarray(pixels[:, :, ::-1]))
        encoder = Encoder(fit.network, fit.fitter.precision)
        before, after = (
            fit.fitter.logits(
                fit.config.model.head, fit.task, encoder.encode_for_heads(each, None), folds
            )
            for each in (examples, mirrored)
        )
        labels = examples.labels
        return fit.task.scoring.survives(Outputs(labels, before), Outputs(labels, after))

    def release(self) -> None:
        """Frees the last network's memory."""
        self._network = None

    def _prepare(self, trial: Trial) -> _Fit:
        bench = self._bench
        config = bench.config(trial)
        splits = bench.splits_for(config)
        network = self._network_for(config)
        fitter = HeadFitter(network, config, splits["train"], bench.prepared.fitted_heads)
        return _Fit(config, splits, network, fitter, bench.task_for(config, splits["train"]))

    def _evidence(
        self, trial: Trial, fit: _Fit, choices: Sequence[Sequence[HeadName]]
    ) -> list[Evidence]:
        """Returns the answers of each choice of heads, for plain and for augmented images."""
        bench, fitter, task = self._bench, fit.fitter, fit.task
        judged = fit.splits["validation"]
        if bench.is_cross_validated:
            rows = holdout.sample_by_content(judged, _MAX_COMPARED_IMAGES)
            logits = [fitter.out_of_fold_logits(names, task)[rows] for names in choices]
        else:
            count = estimates.judged_images(bench.data_facts, trial.candidate.examples)
            rows = holdout.sample_by_content(judged, count)
            features = Encoder(fit.network).encode_for_heads(judged.subset(rows), "validation")
            logits = [fitter.logits(names, task, features) for names in choices]
        checked, folds = self._checked_images(fit, judged, estimates.AUGMENTED_IMAGES)
        altered = views.augmented(checked, fit.network.preprocessing, bench.safe_augmentations)
        features = Encoder(fit.network, fitter.precision).encode_for_heads(altered, None)
        return [
            Evidence(
                Answers.of_examples(judged.subset(rows), plain),
                Answers.of_examples(checked, fitter.logits(names, task, features, folds)),
            )
            for names, plain in zip(choices, logits, strict=True)
        ]

    def _checked_images(
        self, fit: _Fit, judged: Examples, count: int
    ) -> tuple[Examples, np.ndarray | None]:
        """Picks held-out images to alter, and gives their folds if the heads are cross-validated.

        The first fold's images come first, since a fine-tuned model is checked on those.
        """
        if not self._bench.is_cross_validated:
            return views.checked_images(judged, count), None
        folds = np.asarray(fit.fitter.folds)[fit.fitter.is_scored]
        rows = np.lexsort((judged.facts["digest"], folds))[:count]
        return judged.subset(rows), folds[rows]

    def _network_for(self, config: ExperimentConfig) -> LazyNetwork:
        """Returns the backbone. The last one is used again if it gives all that the heads read."""
        name = str(config.model.pretrained)
        key = (name, config.train_dataset.image_size, config.train_dataset.resize)
        if self._network and self._network[0] == key:
            last_heads = self._network[1].config.model.head
            has_too_many = "attentive" in last_heads and "attentive" not in config.model.head
            is_within_limit = len(self._bench.train) <= max_images_with_tokens(self._network[1])
            if set(config.model.head) <= set(last_heads) and (is_within_limit or not has_too_many):
                return self._network[1]
        self._network = key, backbone_for(config, self._bench.origin(name), self._bench.train)
        return self._network[1]

    def _title(self, trial: Trial, heads: str) -> str:
        candidate = trial.candidate
        weights = ", with class weights" if candidate.is_balanced else ""
        sized = self._bench.describe_backbone(trial)
        return f"{heads} on {sized}, from {candidate.examples:,} images{weights}"


def _timed(work: Callable[[], T]) -> tuple[float, T]:
    began = time.monotonic()
    result = work()
    return time.monotonic() - began, result
