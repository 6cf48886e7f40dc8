"""Decides what `auto` does next, from the measurements, the scores and the time that is left.

Everything here is a pure function of a `Situation`. `next_step` lists the rules in order.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from classifier.inference.unfamiliar import MOST_IN_BANK
from classifier.workflows.auto.candidates import Candidate, Menu, Method, SizedBackbone
from classifier.workflows.auto.record import SCORED, Speed, Trial

FOLDS = 5
AUGMENTED_IMAGES = 64
_FIRST_SAMPLE = 256
_MIN_SAMPLE_PER_OUTPUT = 8
_SAMPLE_GROWTH = 3
_MIN_GROWTH = 1.25  # A sample that is less than this many times the last one is not worth fitting.
_MAX_JUDGED_IMAGES = 2000  # of the user's validation split
_MIN_IMAGES_TO_JUDGE_A_RUN = 20
_HIGH_SKILL = 0.93  # From here on, a larger backbone is likelier to help than fine-tuning is.
_PERFECT_LOSS = 0.02
# These gains on a sample, in standard errors, earn all the images. A larger backbone usually helps,
# so it goes on unless it has lost. A larger size seldom helps, so it has to show a gain.
_MIN_GAIN_OF_BACKBONE = -0.5
_MIN_GAIN_OF_SIZE = 1
_MIN_EPOCHS = 3
_MAX_EPOCHS = 30
_AMPLE_TIME_FACTOR = 2
_MAX_EPOCHS_FROM_SCRATCH = 150
_TARGET_IMAGES_SEEN = 4000  # Fine-tuning sees this many before time goes to a costlier model.
# Starting a run and exporting one are mostly Python's work, as `Speed.setup` is. They take these
# many times as long.
_START_SETUPS = 5
_EXPORT_SETUPS = 7
_AUDIT_SECONDS_PER_IMAGE = 0.002
_KERAS_SLOWNESS = 1.3  # in scoring images, relative to an `Encoder`
_FITTING_SHARE = 0.3  # of the time for the features, until it has been measured


class DataFacts(NamedTuple):
    """Counts the images of each split, and says what is worth trying on them."""

    train: int
    validation: int  # 0 if the candidates are cross-validated
    test: int
    outputs: int
    may_weight_classes: bool  # True if the classes are uneven, and the user has set no weights
    may_pad: bool = False  # True if the images have varied shapes, and the user has set no `resize`
    is_colour: bool = True
    wants_training: bool = False  # True if the user has set a key that only training uses


class Situation(NamedTuple):
    """Holds all that the next step depends on."""

    menu: Menu
    data: DataFacts
    trials: Sequence[Trial]
    best: Trial | None
    speeds: Mapping[str, Speed]
    training_speeds: Mapping[str, float]
    seconds_left: float
    budget_seconds: float


class MeasureFeatures(NamedTuple):
    """Asks for the `Speed` of a backbone."""

    candidate: Candidate


class MeasureTraining(NamedTuple):
    """Asks for the time that a candidate's training step takes."""

    candidate: Candidate


Step = Candidate | MeasureFeatures | MeasureTraining


def next_step(now: Situation) -> Step | None:
    """Returns what to measure or to train next, or None if nothing that fits is likely to help."""
    if not now.menu.first_heads:
        return _train_from_scratch(now)
    if not _scored(now, "head"):
        return _first_head(now)
    if step := _padding(now):
        return step
    if now.menu.students:
        has_teacher = bool(_scored(now, "head_run"))
        return _distil(now) if has_teacher else _more_images(now, time_share=0.4) or _distil(now)
    assert now.best
    if step := _more_images(now, time_share=0.3 if now.menu.tries_scratch else 1):
        return step
    if now.best.scores["calibrated_loss"] < _PERFECT_LOSS and not now.data.wants_training:
        return None
    rules = [_weight_classes, _train_from_scratch, _finetune, _stronger_backbone]
    if now.best.scores["skill"] >= _HIGH_SKILL:
        rules[2:] = [_stronger_backbone, _finetune]
    return next(filter(None, (rule(now) for rule in rules)), None)


def training_key(candidate: Candidate) -> str:
    return f"{candidate.features}, {candidate.train_blocks} blocks"


def judged_images(data: DataFacts, examples: int) -> int:
    """Returns how many of the user's validation images a head on that many images is judged on."""
    enough = _MAX_JUDGED_IMAGES if examples >= data.train else max(examples // 4, 100)
    return min(data.validation, enough, _MAX_JUDGED_IMAGES)


def first_sample(data: DataFacts) -> int:
    return _rounded_up(data, max(_FIRST_SAMPLE, _MIN_SAMPLE_PER_OUTPUT * data.outputs))


def speed_for(now: Situation, candidate: Candidate) -> Speed:
    """Returns the candidate's measured speed, or else the first one scaled by their costs."""
    if measured := now.speeds.get(candidate.features):
        return measured
    if not candidate.backbone:  # `MeasureTraining` gives a network from scratch its speed.
        return Speed(0, 0, 0, 0)
    measured_costs = [(_head(each, 0).features, each) for each in now.menu.first_heads]
    known, first = next(
        (now.speeds[key], each) for key, each in measured_costs if key in now.speeds
    )
    sized = now.menu.sized_backbone_of(candidate)
    ratio, size_ratio = sized.cost / first.cost, sized.backbone.cost / first.backbone.cost

    def scaled(image_seconds: float) -> float:
        return known.decoding + max(image_seconds - known.decoding, 0) * ratio

    return Speed(
        setup=known.setup * size_ratio**0.3,
        decoding=known.decoding,
        rounded_image=scaled(known.rounded_image),
        exact_image=scaled(known.exact_image),
        fitting=known.fitting * max(ratio, 1) ** 0.7,
    )


def seconds_to_train(now: Situation, candidate: Candidate) -> float:
    """Estimates the time until a candidate is scored."""
    if candidate.method != "head":
        steps_seconds = candidate.images_seen * _seconds_per_image_seen(now, candidate)
        return _seconds_around_steps(now, candidate) + steps_seconds
    speed = speed_for(now, candidate)
    is_built = candidate.features in now.speeds
    new_images = max(candidate.examples - speed.cached_train, 0) + AUGMENTED_IMAGES
    new_judged = max(judged_images(now.data, candidate.examples) - speed.cached_held_out, 0)
    features = new_images * speed.rounded_image + new_judged * speed.exact_image
    return (0 if is_built else 2 * speed.setup) + features + seconds_to_fit(now, candidate)


def seconds_to_fit(now: Situation, candidate: Candidate) -> float:
    speed = speed_for(now, candidate)
    return candidate.examples * (speed.fitting or _FITTING_SHARE * speed.rounded_image)


def seconds_to_finish(now: Situation, candidate: Candidate) -> float:
    """Estimates the time from the end of a candidate's training to the job's end, if it wins."""
    data, speed = now.data, speed_for(now, candidate)
    held_out = data.validation + data.test
    audit = (candidate.examples + held_out) * (speed.decoding + _AUDIT_SECONDS_PER_IMAGE)
    if candidate.method == "head":
        unscored = held_out - max(speed.cached_held_out, judged_images(data, candidate.examples))
        return audit + _EXPORT_SETUPS * speed.setup + unscored * speed.exact_image
    if heads := _scored(now, "head"):  # The audit compares the frozen backbone's features.
        frozen = speed_for(now, heads[-1].candidate)
        audit += (held_out - frozen.cached_held_out) * frozen.exact_image
    judged = held_out_count(data, candidate)
    bank = min(candidate.examples, MOST_IN_BANK) if judged >= 100 else 0
    images = judged + data.test + bank
    return audit + (_EXPORT_SETUPS + 1) * speed.setup + images * speed.exact_image


def seconds_to_judge(now: Situation, candidate: Candidate) -> float:
    """Estimates the time to score a run on its held-out images."""
    speed = speed_for(now, candidate)
    images = _KERAS_SLOWNESS * held_out_count(now.data, candidate) + AUGMENTED_IMAGES / 2
    return speed.setup + images * speed.exact_image


def margin_to_win(now: Situation, new: Candidate, best: Candidate) -> float:
    """Returns the gain, in standard errors, that a candidate needs to replace the best so far.

    A model that answers faster may be a little worse, and a slower one has to be clearly better.
    """
    if new.features == best.features and new.examples > best.examples:
        return -2  # More images rarely harm, so a small loss is noise.
    if new.examples < best.examples / 2 or new.is_padded != best.is_padded:
        return 2  # It was judged on few images.
    new_seconds, best_seconds = (speed_for(now, each).exact_image for each in (new, best))
    if new_seconds > 1.5 * best_seconds:
        return 0.5
    return -0.5 if best_seconds > 1.5 * new_seconds else 0


def _first_head(now: Situation) -> Step:
    """Takes the best backbone and size that leave time to learn from a fair sample."""
    choices = now.menu.first_heads
    examples = first_sample(now.data)
    if not any(_head(sized, 0).features in now.speeds for sized in choices):
        return MeasureFeatures(_head(choices[0], examples))
    fair_sample = min(int(1.5 * examples), now.data.train)
    for sized in choices:
        if _fits(now, _head(sized, fair_sample), 0.5 if now.menu.students else 1):
            return _head(sized, examples)
    # Nothing fits, and most of the time goes to starting and exporting, whatever the sample is.
    costs = [_total_seconds(now, _head(sized, fair_sample)) for sized in choices]
    sized = next(
        sized for sized, cost in zip(choices, costs, strict=True) if cost <= 1.2 * min(costs)
    )
    return _head(sized, fair_sample)


def _padding(now: Situation) -> Candidate | None:
    """Tries padding on the first sample, where the images' shapes vary."""
    padded = now.trials[0].candidate._replace(is_padded=True)
    is_due = now.data.may_pad and len(now.trials) == 1
    return padded if is_due and _fits(now, padded, time_share=0.5) else None


def _more_images(now: Situation, time_share: float) -> Candidate | None:
    """Fits the best head's backbone to a larger sample, as far as a share of the budget allows."""
    best = _best_head(now).candidate
    same = _heads_on(now, best)
    largest = max(trial.candidate.examples for trial in same if trial.outcome == SCORED)
    spare_seconds = (1 - time_share) * now.budget_seconds
    most = _most_examples(now._replace(seconds_left=now.seconds_left - spare_seconds), best)
    if too_many := [trial.candidate.examples for trial in same if trial.outcome != SCORED]:
        most = min(most, int(0.9 * min(too_many)))
    examples = _SAMPLE_GROWTH * largest
    if 2 * examples > most:  # There would be no time, or no images, for a step beyond this one.
        examples = most
    is_worthwhile = examples >= _MIN_GROWTH * largest or largest < examples == now.data.train
    return best._replace(examples=examples) if is_worthwhile else None


def _weight_classes(now: Situation) -> Candidate | None:
    """Tries class weights once, on features that are cached."""
    if not now.data.may_weight_classes or any(trial.candidate.is_balanced for trial in now.trials):
        return None
    candidate = _best_head(now).candidate._replace(is_balanced=True)
    return candidate if _fits(now, candidate) else None


def _stronger_backbone(now: Situation) -> Candidate | None:
    """Tries each stronger backbone or size on the first sample. If it gains, it gets the rest."""
    if now.best is not _best_head(now):  # Training has beaten the heads, so another would lose too.
        return None
    best = _best_head(now).candidate
    sample = _scored(now, "head")[0].candidate.examples
    settled_backbones = set()
    for sized in now.menu.stronger_heads:
        whole = best.on(sized)
        tried = _heads_on(now, whole)
        if sized.backbone in settled_backbones:  # It has been tried at a larger size.
            continue
        if tried:
            settled_backbones.add(sized.backbone)
        is_first_backbone = whole.backbone == now.trials[0].candidate.backbone
        needed_gain = _MIN_GAIN_OF_SIZE if is_first_backbone else _MIN_GAIN_OF_BACKBONE
        gain = tried[0].sample_gain if len(tried) == 1 else None
        has_gained = gain is not None and gain >= needed_gain
        if has_gained and tried[0].candidate.examples < best.examples:
            examples = min(best.examples, _most_examples(now, whole))
            if examples >= best.examples / 2:
                return whole._replace(examples=examples)
        could_win = not is_first_backbone or best.backbone == whole.backbone
        if (
            not tried
            and could_win
            and _fits(now, whole._replace(examples=int(0.75 * best.examples)))
        ):
            return whole._replace(examples=sample)
    return None


def _finetune(now: Situation) -> Step | None:
    """Fine-tunes the costliest model that has time for enough epochs, from the best head."""
    head = _best_head(now).candidate
    can_be_judged = held_out_count(now.data, head) >= _MIN_IMAGES_TO_JUDGE_A_RUN
    if not (can_be_judged or now.data.wants_training):
        return None
    options = [
        head.on(sized)._replace(method="finetune", train_blocks=blocks)
        for sized, blocks in now.menu.finetunes
    ]
    # A larger backbone takes several times as long, which pays only where time is no object.
    ample = _AMPLE_TIME_FACTOR * _MAX_EPOCHS * head.examples
    options = [
        option
        for option in options
        if now.menu.sized_backbone_of(option).backbone.cost <= 1
        or _affordable_images(now, option) >= ample
    ]
    return _unless_tried(now, _longest_training(now, options)) if options else None


def _distil(now: Situation) -> Step | None:
    """Turns the best head into a teacher's run, and then trains a student, whatever the time."""
    teacher = _best_head(now).candidate._replace(method="head_run")
    if not _scored(now, "head_run"):
        return teacher
    options = [
        teacher.on(sized)._replace(method="student", train_blocks=blocks)
        for sized, blocks in now.menu.students
    ]
    # Training no block at all takes next to no time, since the features are computed only once.
    head_only = options[0]._replace(train_blocks=0, images_seen=10_000 + teacher.examples)
    step = _longest_training(now, options)
    return _unless_tried(now, step) if _scored(now, "student") else step or head_only


def _train_from_scratch(now: Situation) -> Step | None:
    """Trains a small network. If it is the only candidate, it is trained whatever the time."""
    if not now.menu.tries_scratch:
        return None
    candidate = Candidate("scratch", "", 0, now.data.train)
    if training_key(candidate) not in now.training_speeds:
        has_time = not now.trials or now.seconds_left > 3 * _seconds_kept_back(now)
        return MeasureTraining(candidate) if has_time else None
    # Pretrained weights do better on colour images, so there fine-tuning gets most of the time.
    share = 0.35 if now.menu.finetunes and now.data.is_colour else 1
    seen = min(
        share * _affordable_images(now, candidate), _MAX_EPOCHS_FROM_SCRATCH * now.data.train
    )
    if now.trials and seen < _MIN_EPOCHS * now.data.train:
        return None
    seen = seen if now.trials else max(seen, _TARGET_IMAGES_SEEN)
    return _unless_tried(now, candidate._replace(images_seen=int(seen)))


def _unless_tried(now: Situation, step: Candidate | MeasureTraining | None) -> Step | None:
    """Lets a method be tried again only at twice the length."""
    if step is None:
        return None
    candidate = step if isinstance(step, Candidate) else step.candidate
    tried = [trial for trial in now.trials if trial.candidate.method == candidate.method]
    is_new = all(_work(now, candidate) >= 2 * _work(now, trial.candidate) for trial in tried)
    return step if is_new else None


def _longest_training(
    now: Situation, options: list[Candidate]
) -> Candidate | MeasureTraining | None:
    """Returns the first option that has time for the target length, or else for half of that."""
    examples = options[0].examples
    target = min(max(_TARGET_IMAGES_SEEN, _MIN_EPOCHS * examples), _MAX_EPOCHS * 2 // 3 * examples)
    for needed in (target, max(target / 2, min(target, 2 * examples))):
        for option in options:
            is_measured = training_key(option) in now.training_speeds
            seen = _affordable_images(now, option)
            if is_measured and seen >= 0.8 * needed:
                return option._replace(images_seen=int(min(seen, _MAX_EPOCHS * examples)))
            if not is_measured and seen >= needed:
                return MeasureTraining(option._replace(images_seen=int(seen)))
    return None


def _affordable_images(now: Situation, candidate: Candidate) -> float:
    """Returns how many images a run has time to train on."""
    fixed = _seconds_around_steps(now, candidate)
    fixed += max(seconds_to_finish(now, candidate), _seconds_kept_back(now))
    if training_key(candidate) not in now.training_speeds:
        fixed += _START_SETUPS * speed_for(now, candidate).setup
    return (now.seconds_left - fixed) / _seconds_per_image_seen(now, candidate)


def _seconds_around_steps(now: Situation, candidate: Candidate) -> float:
    """Estimates the time to start a run, to fit its first head, and to judge it."""
    speed = speed_for(now, candidate)
    seconds = _START_SETUPS * speed.setup + candidate.examples * speed.decoding
    if candidate.backbone:
        seconds += max(candidate.examples - speed.cached_train, 0) * speed.rounded_image
        seconds += seconds_to_fit(now, candidate) / 2
    return seconds + 2 * seconds_to_judge(now, candidate)  # half-way, and at the end


def _seconds_per_image_seen(now: Situation, candidate: Candidate) -> float:
    """Returns the measured time, or else estimates it from the number of passes in a step."""
    if candidate.train_blocks == 0:
        return 0
    if measured := now.training_speeds.get(training_key(candidate)):
        return measured
    speed = speed_for(now, candidate)
    forward = max(speed.exact_image - speed.decoding, speed.exact_image / 10)
    return forward * _passes(now, candidate) * (2 if candidate.method == "student" else 1)


def _passes(now: Situation, candidate: Candidate) -> float:
    """Returns the cost of a step in forward passes. A backward pass costs two."""
    blocks = now.menu.sized_backbone_of(candidate).backbone.blocks or 12
    return 1 + 2 * min((candidate.train_blocks or blocks) / blocks, 1)


def _work(now: Situation, candidate: Candidate) -> float:
    if not candidate.backbone:
        return candidate.images_seen
    if candidate.train_blocks == 0:
        return 0
    seen = min(candidate.images_seen, _MAX_EPOCHS * candidate.examples)
    return seen * now.menu.sized_backbone_of(candidate).cost * _passes(now, candidate)


def _most_examples(now: Situation, head: Candidate) -> int:
    """Returns the largest sample whose head can be fitted and exported in time."""
    low, high = 0, now.data.train
    while low < high:
        middle = (low + high + 1) // 2
        has_time = _fits(now, head._replace(examples=middle))
        low, high = (middle, high) if has_time else (low, middle - 1)
    return low


def _fits(now: Situation, candidate: Candidate, time_share: float = 1) -> bool:
    return _total_seconds(now, candidate) <= time_share * now.seconds_left


def _total_seconds(now: Situation, candidate: Candidate) -> float:
    finishing = max(seconds_to_finish(now, candidate), _seconds_kept_back(now))
    return seconds_to_train(now, candidate) + finishing


def _seconds_kept_back(now: Situation) -> float:
    """Returns the time that it takes to finish with the best model so far."""
    return seconds_to_finish(now, now.best.candidate) if now.best else 0


def held_out_count(data: DataFacts, candidate: Candidate) -> int:
    """Returns how many images a run is judged on."""
    return data.validation or math.ceil(candidate.examples / folds_for_a_run(candidate.examples))


def folds_for_a_run(examples: int) -> int:
    """Returns the number of folds, of which a run holds one out."""
    return FOLDS if examples < 5000 else 2 * FOLDS


def _rounded_up(data: DataFacts, examples: int) -> int:
    """Returns all the training images, if they are not many more than `examples`."""
    return data.train if data.train < 1.5 * examples else examples


def _head(sized: SizedBackbone, examples: int) -> Candidate:
    return Candidate("head", sized.backbone.name, sized.side, examples)


def _scored(now: Situation, method: Method) -> list[Trial]:
    return [t for t in now.trials if t.outcome == SCORED and t.candidate.method == method]


def _heads_on(now: Situation, candidate: Candidate) -> list[Trial]:
    """Returns the heads that have been tried on the candidate's features."""
    heads = [trial for trial in now.trials if trial.candidate.method == "head"]
    return [trial for trial in heads if trial.candidate.features == candidate.features]


def _best_head(now: Situation) -> Trial:
    """Returns the last head that was the best model when it was scored."""
    return [trial for trial in _scored(now, "head") if trial.was_best][-1]
