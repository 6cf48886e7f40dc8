"""Tests the paired test against SciPy and scikit-learn, and by simulation."""

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from classifier.evaluation.paired import Answered, paired_test
from classifier.tasks.base import make_task
from classifier.tasks.records import Outputs

STATISTICS = {"mean": [10.0], "deviation": [2.0], "median": [10.0]}


def classes(is_right):
    """A model of two classes, whose labels are all the first."""
    logits = np.stack([np.where(is_right, 1.0, -1.0), np.zeros(len(is_right))], 1)
    return Answered(make_task("multiclass", "ab"), Outputs(np.zeros(len(is_right), int), logits))


@pytest.mark.parametrize(
    ("fixed", "broken", "verdict"),
    [
        (0, 0, "undecided"),
        (5, 0, "undecided"),
        (6, 0, "better"),
        (9, 25, "worse"),
        (20, 13, "undecided"),
    ],
)
def test_accuracy_gets_mcnemars_exact_test(fixed, broken, verdict):
    kinds = np.repeat([0, 1, 2, 3], [fixed, broken, 150, 20])
    old, new = np.isin(kinds, [1, 2]), np.isin(kinds, [0, 2])
    test = paired_test(classes(old), classes(new), None)
    expected = min(1, 2 * stats.binom.cdf(min(fixed, broken), fixed + broken, 0.5))
    assert test.p_value == pytest.approx(expected)
    assert (test.is_fixed.sum(), test.is_broken.sum(), test.verdict) == (fixed, broken, verdict)
    assert test.difference == pytest.approx(new.mean() - old.mean())
    assert (test.interval[0] <= 0 <= test.interval[1]) == (verdict == "undecided")


def test_tags_agree_with_scipys_bootstrap_of_scikit_learns_score():
    random = np.random.default_rng(0)
    labels = (random.random((200, 2)) < 0.4).astype(np.int8)
    old, new = (gain * labels + random.normal(size=labels.shape) for gain in (1.0, 1.5))

    def difference(rows):
        before, after = (metrics.average_precision_score(labels[rows], x[rows]) for x in (old, new))
        return after - before

    task = make_task("multilabel", "ab")
    test = paired_test(*(Answered(task, Outputs(labels, x)) for x in (old, new)), None)
    expected = stats.bootstrap(
        [np.arange(200)], difference, n_resamples=300, method="percentile", rng=0
    )
    assert test.difference == pytest.approx(difference(np.arange(200)))
    assert test.interval == pytest.approx(tuple(expected.confidence_interval), abs=0.015)
    assert test.verdict == "better"


def test_numbers_agree_with_a_paired_t_test_in_the_labels_own_units():
    random = np.random.default_rng(0)
    labels = random.normal(10, 2, (300, 1))
    old, new = (labels + random.normal(0, noise, labels.shape) for noise in (1, 1.12))
    wide = {**STATISTICS, "deviation": [7.0]}
    test = paired_test(
        Answered(
            make_task("regression", "x", statistics=STATISTICS), Outputs(labels, (old - 10) / 2)
        ),
        Answered(make_task("regression", "x", statistics=wide), Outputs(labels, (new - 10) / 7)),
        None,
    )
    old_errors, new_errors = (np.abs(x - labels)[:, 0] for x in (old, new))
    expected = stats.ttest_rel(new_errors, old_errors)
    assert test.difference == pytest.approx(
        metrics.mean_absolute_error(labels, new) - metrics.mean_absolute_error(labels, old)
    )
    assert test.interval == pytest.approx(tuple(expected.confidence_interval()), abs=0.005)
    assert test.p_value == pytest.approx(expected.pvalue, rel=0.3)
    assert test.is_fixed.sum() == (new_errors < old_errors).sum()
    assert test.verdict == ("worse" if expected.pvalue < 0.05 else "undecided")


@pytest.mark.parametrize("group_count", [4, 30])
def test_equally_good_models_are_rarely_told_apart_though_groups_differ(group_count):
    random = np.random.default_rng(0)
    groups = random.choice(group_count, 240, p=random.dirichlet(np.full(group_count, 3)))

    def model():
        return classes(random.random(240) < random.beta(3, 1, group_count)[groups])

    verdicts = [paired_test(model(), model(), groups).verdict for _ in range(100)]
    assert verdicts.count("undecided") >= 92


def test_one_group_decides_nothing():
    test = paired_test(classes(np.zeros(50, bool)), classes(np.ones(50, bool)), np.zeros(50))
    assert (test.verdict, test.interval) == ("undecided", None)
