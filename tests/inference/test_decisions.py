"""Temperatures, thresholds and unfamiliar images, against their definitions."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import softmax
from sklearn import metrics
from sklearn.neighbors import NearestNeighbors

from classifier.config.tasks import Decision
from classifier.data.examples import Examples
from classifier.data.images.tf_preprocessing import TfPreprocessing
from classifier.errors import UserError
from classifier.evaluation.heatmaps import Heatmaps
from classifier.inference import neighbours, unfamiliar
from classifier.inference.decisions import Decisions
from classifier.tasks.base import make_task
from classifier.tasks.records import Outputs

TASK = make_task("multiclass", "abc")


def overconfident(seed, count=400):
    """Three times the logits by which the labels were drawn."""
    random = np.random.default_rng(seed)
    logits = 2.5 * random.normal(size=(count, 3))
    return Outputs((logits + random.gumbel(size=logits.shape)).argmax(1), (3 * logits).astype("f4"))


def decided(outputs, task=TASK, features=None, **options):
    """`features` has those of the bank, and those of the validation images."""
    bank = features and neighbours.unit(features[0])
    distances = features and unfamiliar.distances_of_split(bank, features[1])
    fitted = Decisions.fit(task, Decision(**options), outputs, lambda: (bank, distances))
    return fitted, fitted.of_split(outputs.logits, distances)


def bound(hits, tries):
    return stats.binomtest(int(hits), int(tries), alternative="greater").proportion_ci(0.9).low


def test_calibration_finds_the_temperature_and_changes_no_class():
    outputs = overconfident(0, 20_000)
    fitted, found = decided(outputs, calibrate=True)
    heat = fitted.task.rule.temperature
    losses = [
        metrics.log_loss(outputs.labels, softmax(outputs.logits / t, 1))
        for t in (heat, heat * 0.98, heat * 1.02)
    ]
    assert heat == pytest.approx(3, 0.03) and np.argmin(losses) == 0
    np.testing.assert_allclose(found["probabilities"], softmax(outputs.logits / heat, 1), atol=1e-6)
    assert (found["class_id"] == outputs.logits.argmax(1)).all()


@pytest.mark.parametrize("seed", range(3))
def test_precision_takes_the_lowest_threshold_whose_bound_holds(seed):
    outputs = overconfident(seed, 200)
    fitted, found = decided(outputs, calibrate=True, precision=0.9)
    order = np.argsort(-found["probabilities"].max(1))
    right = np.cumsum((found["class_id"] == outputs.labels)[order])
    count = max(n for n in range(1, 201) if bound(right[n - 1], n) >= 0.9)
    assert found["decision_id"][order].tolist() == [0] * count + [1] * (200 - count)
    scores = fitted.scores(outputs.labels, found, was_fitted_to_these=False)["decision"]
    assert (scores["answered"], scores["accuracy"]) == (count / 200, right[count - 1] / count)
    assert scores["targets"]["precision"]["held"]


def test_a_precision_that_cannot_be_assured_is_refused_with_the_examples_it_takes():
    labels = np.arange(20) % 3
    fitted, _ = decided(Outputs(labels, np.eye(3, dtype="f4")[labels]), precision=0.95)
    assert bound(45, 45) >= 0.95 > bound(44, 44)
    with pytest.raises(UserError, match=r"takes about (4[5-9]|5[01])\."):
        fitted.require_targets()
    with pytest.raises(UserError, match="at least 45"):
        TASK.calibration.check_targets(Decision(precision=0.95), labels)


def test_tags_are_refused_only_if_none_reaches_the_precision():
    one, logits = overconfident(1)
    outputs = Outputs(np.eye(3, dtype=np.int8)[one], logits * np.float32([1, 1, -1]))
    task = make_task("multilabel", "abc")
    rule = task.calibration.fit_rule(outputs, Decision(precision=0.8))
    assert not rule.refusal and "never answered: c." in rule.warnings[0]
    assert "no tag reaches" in task.calibration.fit_rule(outputs, Decision(precision=0.999)).refusal


def test_a_guard_that_cannot_be_calibrated_is_left_out():
    features = np.random.default_rng(0).normal(size=(2, 39, 6)).astype("f4")
    fitted, found = decided(overconfident(0, 39), features=tuple(features), unfamiliar=0.05)
    assert not found["decision_id"].any() and "takes 40" in fitted.task.rule.warnings[0]


@given(st.integers(0, 999), st.floats(0.5, 0.97), st.floats(0.5, 0.97))
def test_two_recall_targets_hold_at_once_or_are_refused_because_they_cannot(seed, of_a, of_b):
    outputs = overconfident(seed)
    fitted, found = decided(outputs, recall={"a": of_a, "b": of_b})
    labels, (a, b, _) = outputs.labels, found["probabilities"].astype(float).T
    needed = [
        next(n for n in range(1, 999) if stats.beta.ppf(0.1, n, np.sum(labels == at) - n + 1) >= r)
        for at, r in enumerate((of_a, of_b))
    ]
    # At best every image is called a or b, by a cut on the ratio of their probabilities.
    cut = np.sort((a / b)[labels == 0])[-needed[0]]
    is_possible = np.sum((a / b)[labels == 1] < cut) >= needed[1]
    assert bool(fitted.task.rule.refusal) != is_possible
    if is_possible:
        assert (np.diag(metrics.confusion_matrix(labels, found["class_id"]))[:2] >= needed).all()


def test_a_target_on_a_set_of_classes_goes_by_their_summed_probability():
    outputs = overconfident(0)
    fitted, found = decided(outputs, recall={"b | c": 0.97})
    answers, is_defect = found["probabilities"], outputs.labels > 0
    own = np.sort(answers[is_defect, 1:].sum(1))[::-1]
    least = next(own[n - 1] for n in range(1, len(own) + 1) if bound(n, len(own)) >= 0.97)
    expected = np.where(
        answers[:, 1:].sum(1) >= least, 1 + answers[:, 1:].argmax(1), answers.argmax(1)
    )
    assert (found["class_id"] == expected).all() and (expected != answers.argmax(1)).any()
    outcome = fitted.scores(outputs.labels, found, False)["decision"]["targets"]["recall/b | c"]
    assert outcome["value"] == metrics.recall_score(is_defect, expected > 0)
    assert outcome["false_positive_rate"] == np.mean(expected[~is_defect] > 0)


@pytest.mark.parametrize(
    ("task", "recall", "words"),
    [
        ("multiclass", {"a|b": 0.9, "b": 0.8}, "b is in both"),
        ("multiclass", {"a|x": 0.9}, "'x' is not known"),
        ("multiclass", {"c": 0.9}, "no image of c"),
        ("multilabel", {"a|b": 0.9}, "names several tags"),
    ],
)
def test_a_recall_target_that_means_nothing_is_refused_before_training(task, recall, words):
    labels = np.array([0, 1]) if task == "multiclass" else np.eye(3, dtype=np.int8)
    with pytest.raises(UserError, match=words):
        make_task(task, "abc").calibration.check_targets(Decision(recall=recall), labels)


def test_recall_takes_the_highest_threshold_whose_bound_holds():
    outputs = overconfident(0)
    fitted, found = decided(outputs, recall={"b": 0.95})
    own = np.sort(found["probabilities"][outputs.labels == 1, 1])[::-1]
    least = next(own[n - 1] for n in range(1, len(own) + 1) if bound(n, len(own)) >= 0.95)
    expected = np.where(found["probabilities"][:, 1] >= least, 1, outputs.logits.argmax(1))
    assert (found["class_id"] == expected).all() and (expected != outputs.logits.argmax(1)).any()
    row = {key: x[np.argmax(expected != outputs.logits.argmax(1))] for key, x in found.items()}
    assert fitted.task.presentation.answer(row, 2)["class_name"] == "b"


def test_a_tag_is_answered_only_at_its_precision_or_recall():
    one, logits = overconfident(1)
    outputs = Outputs(np.eye(3, dtype=np.int8)[one], logits)
    task = make_task("multilabel", "abc")
    said = decided(outputs, task, calibrate=True, precision=0.8, recall={"c": 0.9})[1]["is_present"]
    hits = (said & (outputs.labels > 0)).sum(0)
    right = np.cumsum(one[np.argsort(-logits[:, 0])] == 0)
    assert said[:, 0].sum() == max(n for n in range(1, 401) if bound(right[n - 1], n) >= 0.8)
    assert bound(hits[2] - 1, total := (one == 2).sum()) < 0.9 <= bound(hits[2], total)


def test_an_image_is_unfamiliar_beyond_the_quantile_of_its_fifth_neighbours_distance():
    bank, ours, others = np.random.default_rng(0).normal(1, 1, (3, 400, 6)).astype("f4")
    outputs = overconfident(0)
    fitted, found = decided(outputs, features=(bank, ours), unfamiliar=0.05, precision=0.9)
    search = NearestNeighbors(n_neighbors=5, metric="cosine").fit(bank)
    limit = np.quantile(search.kneighbors(ours)[0][:, 4], 0.95)
    assert (found["decision_id"] == 2).sum() == 20
    is_strange = fitted.outputs(outputs.logits, others - 1)["decision_id"] == 2
    assert (is_strange == (search.kneighbors(others - 1)[0][:, 4] > limit)).all()
    np.testing.assert_array_equal(neighbours.nearest(bank, 5)[0], search.kneighbors()[1])


def test_a_rare_class_is_refused_no_more_often_than_the_stated_share():
    random = np.random.default_rng(0)
    labels = np.repeat([0, 1, 2], [900, 60, 40])
    distances = random.normal(0.2, 0.02, 1000) + 0.05 * labels
    distances[-1] = 0.9  # One stray image must not switch the guard off.
    is_refused = distances > unfamiliar.max_distance(distances, labels, 0.05)
    assert [is_refused[labels == label].sum() for label in range(3)] == [0, 0, 2]


def test_an_out_of_fold_distance_is_to_the_images_of_the_other_folds():
    features = np.random.default_rng(0).normal(1, 1, (60, 6)).astype("f4")
    train = Examples.from_pixels("", np.arange(60, dtype="u1").reshape(-1, 1, 1, 1), np.zeros(60))
    folds = np.arange(60) % 3
    found = unfamiliar.out_of_fold_distances(train, features, folds, parameters=0)
    search = NearestNeighbors(n_neighbors=5, metric="cosine").fit(features[folds != 1])
    expected = search.kneighbors(features[folds == 1])[0][:, 4]
    np.testing.assert_allclose(found[folds == 1], expected, atol=1e-6)


def test_the_bank_has_as_many_of_each_class_as_it_can():
    labels = np.repeat([0, 1, 2], [50, 3, 20])
    train = Examples.from_pixels("", np.arange(73, dtype=np.uint8).reshape(-1, 1, 1, 1), labels)
    assert np.bincount(labels[unfamiliar.balanced_sample(train, 23)]).tolist() == [10, 3, 10]


@given(st.integers(40, 200), st.integers(40, 200), st.sampled_from(["whole", "crop", "pad"]))
def test_a_heatmap_lies_on_the_photo_where_the_model_saw_it(height, width, how):
    plain = TfPreprocessing((32, 32, 3), (0,), (1,))
    changes = {"crop": {"crop_fraction": 0.8}, "pad": {"is_padded": True}}.get(how, {})
    maps = object.__new__(Heatmaps)
    maps.preprocessing = dataclasses.replace(plain, **changes)
    photo, top, left = np.zeros((height, width, 3), np.uint8), height // 2 - 12, width // 2 + 2
    photo[top : top + 10, left : left + 10] = 255
    seen = maps.preprocessing.from_pixels(tf.constant(photo[None])).numpy()[0, ..., 0].astype("f4")
    heat = maps.align_to_photo(seen, height, width)
    centre = [np.average(axis, weights=heat) for axis in np.indices(heat.shape)]
    assert heat.shape == (height, width) and centre == pytest.approx([top + 4.5, left + 4.5], abs=4)
