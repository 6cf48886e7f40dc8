"""Decides what `auto` does next, from the measurements, the scores and the time that is left.

Everything here is a pure function of a `Situation`. `next_step` lists the rules in order.
"""

from typing import NamedTuple

from classifier.workflows.auto.candidates import Candidate, SizedBackbone
from classifier.workflows.auto.estimates import (
    DataFacts,
    Situation,
    affordable_images,
    fits,
    head_on,
    held_out_count,
    most_examples,
    passes_per_step,
    scored,
    seconds_kept_back,
    speed_for,
    total_seconds,
    training_key,
)
from classifier.workflows.auto.record import SCORED, Trial, best_head

_FIRST_SAMPLE = 256
_MIN_SAMPLE_PER_OUTPUT = 8
_AMPLE_SAMPLE = 1500  # Up to this many, more images help a head more than larger ones do.
_SAMPLE_GROWTH = 3
_MIN_GROWTH = 1.25  # A sample that is less than this many times the last one is not worth fitting.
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
    if not scored(now, "head"):
        return _first_head(now)
    if step := _padding(now):
        return step
    if now.menu.students:
        has_teacher = bool(scored(now, "head_run"))
        return _distil(now) if has_teacher else _more_images(now, time_share=0.4) or _distil(now)
    assert now.best
    if step := _more_images(now, time_share=0.3 if now.menu.tries_scratch else 1):
        return step
    if now.best.scores["calibrated_loss"] < _PERFECT_LOSS and not now.data.wants_training:
        return None
    rules = [_weight_classes, _train_from_scratch, _finetune, _stronger_backbone]
    if now.best.scores["skill"] >= _HIGH_SKILL:
        rules[2:] = [_stronger_backbone, _finetune]
    if first_step := next(filter(None, (rule(now) for rule in rules)), None):
        return first_step
    # The time that was kept for training from scratch goes to the head, if the head is ahead.
    return _more_images(now, time_share=1) if now.best is _best_head(now) else None


def first_sample(data: DataFacts) -> int:
    return _rounded_up(data, max(_FIRST_SAMPLE, _MIN_SAMPLE_PER_OUTPUT * data.outputs))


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
    if not any(head_on(sized, 0).features in now.speeds for sized in choices):
        return MeasureFeatures(head_on(choices[0], examples))

    def fair_sample(sized: SizedBackbone) -> int:
        """A cheaper choice needs fewer images, since it gives up more accuracy for them."""
        wanted = _AMPLE_SAMPLE * sized.cost / choices[0].cost
        return int(min(max(wanted, examples), now.data.train))

    best_backbone = [sized for sized in choices if sized.backbone == choices[0].backbone]
    for sized in best_backbone:
        if fits(now, head_on(sized, fair_sample(sized)), 0.5 if now.menu.students else 1):
            return head_on(sized, examples)
    # Nothing fits, and most of the time goes to starting and exporting, whatever the choice is.
    costs = [total_seconds(now, head_on(sized, examples)) for sized in choices]
    bearable = max(1.2 * min(costs), now.seconds_left)
    sized = next(sized for sized, cost in zip(choices, costs, strict=True) if cost <= bearable)
    return head_on(sized, examples)


def _padding(now: Situation) -> Candidate | None:
    """Tries padding on the first sample, where the images' shapes vary."""
    padded = now.trials[0].candidate._replace(is_padded=True)
    is_due = now.data.may_pad and len(now.trials) == 1
    return padded if is_due and fits(now, padded, time_share=0.5) else None


def _more_images(now: Situation, time_share: float) -> Candidate | None:
    """Fits the best head's backbone to a larger sample, as far as a share of the budget allows."""
    best = _best_head(now).candidate
    same = _heads_on(now, best)
    largest = max(trial.candidate.examples for trial in same if trial.outcome == SCORED)
    spare_seconds = (1 - time_share) * now.budget_seconds
    most = most_examples(now._replace(seconds_left=now.seconds_left - spare_seconds), best)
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
    return candidate if fits(now, candidate) else None


def _stronger_backbone(now: Situation) -> Candidate | None:
    """Tries each stronger backbone or size on the first sample. If it gains, it gets the rest."""
    if now.best is not _best_head(now):  # Training has beaten the heads, so another would lose too.
        return None
    best = _best_head(now).candidate
    sample = scored(now, "head")[0].candidate.examples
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
            examples = min(best.examples, most_examples(now, whole))
            if examples >= best.examples / 2:
                return whole._replace(examples=examples)
        could_win = not is_first_backbone or best.backbone == whole.backbone
        if (
            not tried
            and could_win
            and fits(now, whole._replace(examples=int(0.75 * best.examples)))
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
    options = [option for option in options if _could_pay(now, option, head)]
    return _unless_tried(now, _longest_training(now, options)) if options else None


def _could_pay(now: Situation, finetuning: Candidate, head: Candidate) -> bool:
    """Tells whether a backbone is worth fine-tuning, given the best head."""
    cost, head_cost = (now.menu.sized_backbone_of(x).backbone.cost for x in (finetuning, head))
    if cost > 1:  # A larger backbone takes several times as long, so time has to be no object.
        return (
            affordable_images(now, finetuning) >= _AMPLE_TIME_FACTOR * _MAX_EPOCHS * head.examples
        )
    return cost >= head_cost or _best_head(now).scores["skill"] < _HIGH_SKILL


def _distil(now: Situation) -> Step | None:
    """Turns the best head into a teacher's run, and then trains a student, whatever the time."""
    teacher = _best_head(now).candidate._replace(method="head_run")
    if not scored(now, "head_run"):
        return teacher
    options = [
        teacher.on(sized)._replace(method="student", train_blocks=blocks)
        for sized, blocks in now.menu.students
    ]
    # Training no block at all takes next to no time, since the features are computed only once.
    head_only = options[0]._replace(train_blocks=0, images_seen=10_000 + teacher.examples)
    step = _longest_training(now, options)
    return _unless_tried(now, step) if scored(now, "student") else step or head_only


def _train_from_scratch(now: Situation) -> Step | None:
    """Trains a small network. If it is the only candidate, it is trained whatever the time."""
    if not now.menu.tries_scratch:
        return None
    candidate = Candidate("scratch", "", 0, now.data.train)
    if training_key(candidate) not in now.training_speeds:
        has_time = not now.trials or now.seconds_left > 3 * seconds_kept_back(now)
        return MeasureTraining(candidate) if has_time else None
    # Pretrained weights do better on colour images, so there fine-tuning gets most of the time.
    share = 0.35 if now.menu.finetunes and now.data.is_colour else 1
    seen = min(share * affordable_images(now, candidate), _MAX_EPOCHS_FROM_SCRATCH * now.data.train)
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
            seen = affordable_images(now, option)
            if is_measured and seen >= 0.8 * needed:
                return option._replace(images_seen=int(min(seen, _MAX_EPOCHS * examples)))
            if not is_measured and seen >= needed:
                return MeasureTraining(option._replace(images_seen=int(seen)))
    return None


def _work(now: Situation, candidate: Candidate) -> float:
    if not candidate.backbone:
        return candidate.images_seen
    if candidate.train_blocks == 0:
        return 0
    seen = min(candidate.images_seen, _MAX_EPOCHS * candidate.examples)
    return seen * now.menu.sized_backbone_of(candidate).cost * passes_per_step(now, candidate)


def _rounded_up(data: DataFacts, examples: int) -> int:
    """Returns all the training images, if they are not many more than `examples`."""
    return data.train if data.train < 1.5 * examples else examples


def _heads_on(now: Situation, candidate: Candidate) -> list[Trial]:
    """Returns the heads that have been tried on the candidate's features."""
    heads = [trial for trial in now.trials if trial.candidate.method == "head"]
    return [trial for trial in heads if trial.candidate.features == candidate.features]


def _best_head(now: Situation) -> Trial:
    head = best_head(now.trials)
    assert head, "Every rule after `_first_head` has a head to start from."
    return head
