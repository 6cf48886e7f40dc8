"""Estimates how long a candidate takes, from what the search has measured on this machine."""

import bisect
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from classifier.inference.unfamiliar import MOST_IN_BANK
from classifier.workflows.auto.candidates import Candidate, Menu, Method, SizedBackbone
from classifier.workflows.auto.record import SCORED, Speed, Trial

FOLDS = 5
AUGMENTED_IMAGES = 64
# With this many validation images, nine in ten guards that are calibrated to refuse 5% of ordinary
# images refuse fewer than 10%.
MIN_IMAGES_FOR_GUARD = 100
_MAX_JUDGED_IMAGES = 2000  # of the user's validation split
# Starting a run and exporting one are mostly Python's work, as `Speed.setup` is. They take these
# many times as long.
_START_SETUPS = 5
_EXPORT_SETUPS = 6
_EXPORT_IMAGES = 70  # Verifying an export and drawing heatmaps take as long as encoding this many.
_INT8_CHECK_IMAGES = 2000  # Checking an int8 export takes as long as encoding this many images.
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
    exports_int8: bool = False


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


def training_key(candidate: Candidate) -> str:
    return f"{candidate.features}, {candidate.train_blocks} blocks"


def judged_images(data: DataFacts, examples: int) -> int:
    """Returns how many of the user's validation images a head on that many images is judged on."""
    enough = _MAX_JUDGED_IMAGES if examples >= data.train else max(examples // 4, 100)
    return min(data.validation, enough, _MAX_JUDGED_IMAGES)


def held_out_count(data: DataFacts, candidate: Candidate) -> int:
    """Returns how many images a run is judged on."""
    return data.validation or math.ceil(candidate.examples / folds_for_a_run(candidate.examples))


def folds_for_a_run(examples: int) -> int:
    """Returns the number of folds, of which a run holds one out."""
    return FOLDS if examples < 5000 else 2 * FOLDS


def speed_for(now: Situation, candidate: Candidate) -> Speed:
    """Returns the candidate's measured speed, or else the first one scaled by their costs."""
    if measured := now.speeds.get(candidate.features):
        return measured
    if not candidate.backbone:  # `MeasureTraining` gives a network from scratch its speed.
        return Speed(0, 0, 0, 0)
    measured_costs = [(head_on(each, 0).features, each) for each in now.menu.first_heads]
    known, first = next(
        (now.speeds[key], each) for key, each in measured_costs if key in now.speeds
    )
    sized = now.menu.sized_backbone_of(candidate)
    ratio, size_ratio = sized.cost / first.cost, sized.backbone.cost / first.backbone.cost

    def scaled(image_seconds: float) -> float:
        return known.decoding + max(image_seconds - known.decoding, 0) * ratio

    return Speed(
        setup=known.setup * max(size_ratio, 1) ** 0.3,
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


def seconds_to_judge(now: Situation, candidate: Candidate) -> float:
    """Estimates the time to score a run on its held-out images."""
    speed = speed_for(now, candidate)
    images = _KERAS_SLOWNESS * held_out_count(now.data, candidate) + AUGMENTED_IMAGES / 2
    return speed.setup + images * speed.exact_image


def seconds_to_finish(now: Situation, candidate: Candidate) -> float:
    """Estimates the time from the end of a candidate's training to the job's end, if it wins."""
    seconds = _seconds_to_export(now, candidate)
    is_teacher = now.menu.students and candidate.method != "student"
    if now.data.exports_int8 and not is_teacher:
        speed = speed_for(now, candidate)
        seconds += 2 * _EXPORT_SETUPS * speed.setup + _INT8_CHECK_IMAGES * speed.exact_image
    return seconds


def _seconds_to_export(now: Situation, candidate: Candidate) -> float:
    data, speed = now.data, speed_for(now, candidate)
    held_out = data.validation + data.test
    audit = (candidate.examples + held_out) * (speed.decoding + _AUDIT_SECONDS_PER_IMAGE)
    if candidate.method == "head":
        unscored = held_out - max(speed.cached_held_out, judged_images(data, candidate.examples))
        images = unscored + _EXPORT_IMAGES
        return audit + _EXPORT_SETUPS * speed.setup + images * speed.exact_image
    if heads := scored(now, "head"):  # The audit compares the frozen backbone's features.
        frozen = speed_for(now, heads[-1].candidate)
        audit += (held_out - frozen.cached_held_out) * frozen.exact_image
    judged = held_out_count(data, candidate)
    bank = min(candidate.examples, MOST_IN_BANK) if judged >= MIN_IMAGES_FOR_GUARD else 0
    images = judged + data.test + bank + _EXPORT_IMAGES
    return audit + (_EXPORT_SETUPS + 1) * speed.setup + images * speed.exact_image


def seconds_kept_back(now: Situation) -> float:
    """Returns the time that it takes to finish with the best model so far."""
    return seconds_to_finish(now, now.best.candidate) if now.best else 0


def total_seconds(now: Situation, candidate: Candidate) -> float:
    finishing = max(seconds_to_finish(now, candidate), seconds_kept_back(now))
    return seconds_to_train(now, candidate) + finishing


def fits(now: Situation, candidate: Candidate, time_share: float = 1) -> bool:
    return total_seconds(now, candidate) <= time_share * now.seconds_left


def most_examples(now: Situation, head: Candidate) -> int:
    """Returns the largest sample whose head can be fitted and exported in time."""

    def is_too_many(examples: int) -> bool:
        return not fits(now, head._replace(examples=examples))

    return bisect.bisect_left(range(1, now.data.train + 1), True, key=is_too_many)


def affordable_images(now: Situation, candidate: Candidate) -> float:
    """Returns how many images a run has time to train on."""
    fixed = _seconds_around_steps(now, candidate)
    fixed += max(seconds_to_finish(now, candidate), seconds_kept_back(now))
    if training_key(candidate) not in now.training_speeds:
        fixed += _START_SETUPS * speed_for(now, candidate).setup
    return (now.seconds_left - fixed) / _seconds_per_image_seen(now, candidate)


def passes_per_step(now: Situation, candidate: Candidate) -> float:
    """Returns the cost of a step in forward passes. A backward pass costs two."""
    blocks = now.menu.sized_backbone_of(candidate).backbone.blocks or 12
    return 1 + 2 * min((candidate.train_blocks or blocks) / blocks, 1)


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
    return forward * passes_per_step(now, candidate) * (2 if candidate.method == "student" else 1)


def scored(now: Situation, method: Method) -> list[Trial]:
    return [t for t in now.trials if t.outcome == SCORED and t.candidate.method == method]


def head_on(sized: SizedBackbone, examples: int) -> Candidate:
    return Candidate("head", sized.backbone.name, sized.side, examples)
