"""Plays the policy of `auto` against a simulated machine, and tests its clock and comparisons."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from classifier.tasks.base import make_task
from classifier.workflows.auto import comparison, estimates, policy
from classifier.workflows.auto.candidates import Candidate, default_menu
from classifier.workflows.auto.clock import Clock, Pace, RanLate
from classifier.workflows.auto.comparison import Answers, Evidence
from classifier.workflows.auto.record import SCORED, Speed, Trial

TASK = make_task("multiclass", "ab")


def play(
    minutes,
    train=3000,
    *,
    side=400,
    image_seconds=0.022,
    skill=0.8,
    sample_gain=0.0,
    megabytes=math.inf,
    **facts,
):
    """Returns the candidates that are trained, and the seconds that the whole job takes.

    DINOv2-small at 224 pixels takes `image_seconds`. The latest model of all the images wins.
    """
    data = estimates.DataFacts(train, 0, 300, 10, may_weight_classes=False)._replace(**facts)
    menu = default_menu(side, 10, megabytes)
    now = estimates.Situation(menu, data, [], None, {}, {}, 0, 60 * minutes)
    spent = 5

    def speed_of(candidate):
        seconds = image_seconds * menu.sized_backbone_of(candidate).cost
        return Speed(1.5, min(0.001, seconds / 2), seconds, 1.7 * seconds, 0.003)

    while step := policy.next_step(now := now._replace(seconds_left=57.6 * minutes - spent)):
        if isinstance(step, policy.MeasureFeatures):
            now.speeds[step.candidate.features] = speed_of(step.candidate)
            spent += 4
            continue
        if isinstance(step, policy.MeasureTraining):
            candidate = step.candidate
            seconds = 2.5 * speed_of(candidate).exact_image if candidate.backbone else 0.001
            now.training_speeds[estimates.training_key(candidate)] = seconds
            spent += 8
            continue
        spent += estimates.seconds_to_train(now, step)
        scores = {"skill": skill, "calibrated_loss": 1 - skill}
        trial = Trial("", step, "", {}, outcome=SCORED, scores=scores, sample_gain=sample_gain)
        trial.was_best = not now.best or step.examples >= now.best.candidate.examples
        trial.was_best &= step.method != "head_run" and not step.is_padded
        now.trials.append(trial)
        now = now._replace(best=trial) if trial.was_best else now
        if step.method == "head":
            now.speeds[step.features] = speed_of(step)._replace(cached_train=step.examples)
        assert len(now.trials) < 30
    spent += estimates.seconds_to_finish(now, now.best.candidate)
    return [trial.candidate for trial in now.trials], spent


def test_the_first_model_comes_from_a_small_sample_which_then_grows():
    tried, _ = play(10)
    assert [(x.method, x.examples) for x in tried[:3]] == [("head", n) for n in (256, 768, 3000)]
    assert {x.features for x in tried[:3]} == {"facebook/dinov2-small at 224"}


@given(st.floats(1.5, 120), st.integers(20, 200_000), st.floats(1e-4, 0.03), st.floats(0.5, 0.97))
def test_any_search_ends_within_its_minutes(minutes, train, image_seconds, skill):
    _, seconds = play(minutes, train, image_seconds=image_seconds, skill=skill, sample_gain=1)
    assert seconds <= 60 * minutes


def test_less_time_means_a_smaller_size_and_then_a_smaller_backbone():
    firsts = [play(minutes)[0][0] for minutes in (3, 1, 0.75, 0.1)]
    assert [x.side for x in firsts[:3]] == [224, 168, 140] and "mobilenet" in firsts[3].backbone


def test_a_slow_machine_takes_many_smaller_images_over_a_few_large_ones():
    tried, _ = play(3, image_seconds=0.06, validation=340)
    assert tried[-1].side < 224 and tried[-1].examples > 1000


def test_a_weak_head_is_fine_tuned_and_a_strong_one_gets_a_larger_backbone():
    weak, strong = (play(10, 1200, skill=skill)[0] for skill in (0.8, 0.96))
    assert weak[2].method == "finetune" and weak[2].images_seen >= 3 * 1200
    assert (strong[2].method, strong[2].examples) == ("head", 256)


@pytest.mark.parametrize(("gain", "counts"), [(-1, [256]), (0.2, [256, 3000])])
def test_a_larger_backbone_gets_all_the_images_unless_it_loses_on_a_sample(gain, counts):
    tried, _ = play(60, side=224, skill=0.96, sample_gain=gain)
    assert [x.examples for x in tried if x.method == "head" and "base" in x.backbone] == counts


def test_the_search_ends_early_if_the_head_is_perfect_or_nothing_else_could_be_judged():
    tried, seconds = play(10, skill=0.995)
    assert len(tried) == 3 and seconds < 200
    assert {x.method for x in play(10, train=18)[0]} == {"head"}


def test_a_fast_machine_fine_tunes_all_of_the_larger_backbone():
    tuned = [x for x in play(10, image_seconds=0.0001)[0] if x.method == "finetune"]
    assert [(x.backbone, x.train_blocks) for x in tuned] == [("facebook/dinov2-base", None)]


def test_uneven_classes_varied_shapes_and_tiny_images_each_get_a_candidate():
    tried, _ = play(10, side=28, may_weight_classes=True, may_pad=True)
    assert [x.is_padded for x in tried[:3]] == [False, True, False]
    assert any(x.is_balanced for x in tried) and "scratch" in [x.method for x in tried]


@pytest.mark.parametrize(("megabytes", "student"), [(2.5, "small"), (5, "large")])
def test_a_limit_on_size_makes_a_student_of_what_fits(megabytes, student):
    *_, teacher, last = play(10, megabytes=megabytes)[0]
    assert (teacher.method, last.method) == ("head_run", "student")
    assert f"mobilenetv3_{student}" in last.backbone
    assert not any("base" in x.backbone for x in play(60, megabytes=30, skill=0.96)[0])


def test_a_student_with_less_time_has_less_trained():
    assert [play(minutes, megabytes=5)[0][-1].train_blocks for minutes in (1, 30)] == [0, None]


def test_a_search_whose_backbones_for_fine_tuning_are_missing_ends_with_its_head():
    menu = default_menu(224, 2, math.inf).without(["facebook/dinov2-small", "facebook/dinov2-base"])
    head = Candidate("head", menu.first_heads[0].backbone.name, 224, 200)
    scores = {"skill": 0.5, "calibrated_loss": 1}
    best = Trial("", head, "", {}, outcome=SCORED, scores=scores, was_best=True)
    data, speeds = (
        estimates.DataFacts(200, 0, 0, 2, False),
        {head.features: Speed(1, 0, 0.01, 0.01)},
    )
    assert (
        policy.next_step(estimates.Situation(menu, data, [best], best, speeds, {}, 500, 600))
        is None
    )


def test_a_slower_model_has_to_be_clearly_better_and_a_faster_one_only_as_good():
    small, base = (Candidate("head", f"facebook/dinov2-{x}", 224, 500) for x in ("small", "base"))
    speeds = {small.features: Speed(1, 0, 0.02, 0.04)}
    now = estimates.Situation(default_menu(224, 2, math.inf), None, [], None, speeds, {}, 0, 0)
    assert policy.margin_to_win(now, base, small) > 0 > policy.margin_to_win(now, small, base)


def seconds_until_given_up(unit_seconds_at):
    """Does 400 units of work that were planned at 1 s each, 100 s into a job of 600 s."""
    time = 100
    pace = Pace(Clock(600, 0, now=lambda: time), planned_unit_seconds=1, seconds_after=60)
    for left in range(400, -1, -1):
        try:
            pace.note(left)
        except RanLate:
            return time
        time += unit_seconds_at(time)
    return None


def test_work_is_given_up_soon_after_a_lasting_slowdown_but_not_after_a_brief_one():
    assert seconds_until_given_up(lambda time: 1) is None
    assert seconds_until_given_up(lambda time: 2 if 100 <= time < 106 else 1) is None
    assert 300 < seconds_until_given_up(lambda time: 2 if time >= 300 else 1) < 335
    assert 540 < seconds_until_given_up(lambda time: 1.2) <= 1.04 * 600 - 1.2 * 60 + 1.2


def test_a_download_does_not_count_against_the_budget():
    clock = Clock(60, 0, now=iter([10, 50, 55]).__next__)
    with clock.paused():
        assert clock.spent() == 10
    assert clock.spent() == 15


def evidence_of(margins, augmented_margins=(), first_digest=0, labels=None):
    """Each margin is the logit of an image's own class, where the other class has 0."""

    def answers(values, labels):
        labels = np.zeros(len(values), int) if labels is None else labels
        logits = np.eye(2)[labels] * np.reshape(values, (-1, 1))
        return Answers(first_digest + np.arange(len(values)), labels, logits)

    return Evidence(answers(margins, labels), answers(augmented_margins, None))


def test_the_gain_is_the_mean_of_the_paired_losses_on_the_shared_images():
    old, new = np.random.default_rng(0).uniform(0.2, 1, (2, 100))
    gain = comparison.gain_over(TASK, evidence_of(new, first_digest=60), evidence_of(old))
    # Both models are always right, so calibration doubles their logits.
    differences = np.logaddexp(0, -2 * old[60:]) - np.logaddexp(0, -2 * new[:40])
    assert gain == pytest.approx((differences.mean(), differences.std(ddof=1) / 40**0.5))


def test_a_model_that_fails_on_augmented_images_loses_despite_its_lower_plain_loss():
    brittle, robust = evidence_of([3] * 50, [-1, 1] * 20), evidence_of([1] * 50, [1] * 40)
    assert comparison.gain_over(TASK, robust, brittle).exceeds(2)


def test_the_noise_of_a_few_augmented_images_does_not_hide_a_gain_on_thousands():
    noise = np.random.default_rng(0).normal(1, 1.5, (2, 30))
    old, new = evidence_of([1] * 3000, noise[0]), evidence_of([1.1] * 3000, noise[1])
    assert comparison.gain_over(TASK, new, old).exceeds(1)


@pytest.mark.parametrize(("common_mistakes", "are_better"), [(10, True), (60, False)])
def test_class_weights_have_to_raise_the_balanced_accuracy_at_little_cost(
    common_mistakes, are_better
):
    labels, ids = np.repeat([0, 1], [360, 40]), np.arange(400)
    unweighted = evidence_of(np.where(ids >= 380, -1, 1), labels=labels)
    weighted = evidence_of(np.where(ids < common_mistakes, -1, 1), labels=labels)
    assert comparison.are_class_weights_better(TASK, weighted, unweighted) == are_better


@pytest.mark.parametrize(
    ("half_way", "examples", "is_dropped"), [(0.84, 250, False), (0.7, 250, True), (0.7, 10, False)]
)
def test_a_run_is_dropped_only_if_it_is_clearly_and_far_behind(half_way, examples, is_dropped):
    scores = [{"accuracy": accuracy} for accuracy in (half_way, 0.93)]
    assert comparison.is_hopeless(TASK, *scores, examples) == is_dropped


def test_the_optimism_is_near_the_expected_best_of_equally_good_models():
    """The largest of five standard normal values is 1.16 on average."""
    margins = np.where(np.random.default_rng(0).random((5, 400)) < 0.8, 1, -1)
    winner, *others = map(evidence_of, margins)
    count, bias = comparison.optimism(TASK, winner, others)
    assert count == 5 and bias == pytest.approx(1.16 * (0.8 * 0.2 / 400) ** 0.5, rel=0.35)
    assert comparison.optimism(TASK, evidence_of([1] * 400), others)[1] < 0.002
