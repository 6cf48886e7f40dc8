"""Tests which images are chosen, and that the accuracy is of images that the model never saw."""

import csv

import numpy as np
import pytest
from scipy.stats import binomtest

import support
from classifier.data.examples import FACTS
from classifier.errors import UserError
from classifier.workflows.label import choosing, edits, learning, status, views
from classifier.workflows.label.learner import Learner
from classifier.workflows.label.learning import Score

COUNT = 240


@pytest.fixture
def project(labelling):
    """Row r is of the class r % 4, and its features lie around that class's axis."""
    support.write_pile(count=COUNT)
    project = labelling.open()
    facts = np.zeros(COUNT, FACTS)
    facts["channels"], facts["digest"] = 3, np.arange(COUNT)
    noise = np.random.default_rng(0).normal(0, 0.3, (COUNT, 8))
    project.pile.add(np.arange(COUNT), facts, np.eye(8)[np.arange(COUNT) % 4] + noise)
    project.learner = Learner(project.pile, project.snapshot)
    yield project
    project.learner.stop()


def give(project, rows, label_of=lambda row: "abcd"[row % 4]):
    decisions = [edits.Decision(project.pile.ids[row], [label_of(row)]) for row in rows]
    edits.decide(project.store, decisions, None)
    project.note_change()
    return project.learner.wait(None)


def screen(project, count=20):
    return choosing.choose(count, project.snapshot(), project.pile, project.learner.fit, seed=0)


def test_screens_cover_the_classes_then_take_small_margins_and_a_fifth_are_random(project):
    first = screen(project)
    assert first.random.tolist() == [0, 1, 2, 3] and set(first.chosen % 4) == {0, 1, 2, 3}
    give(project, [*first.chosen, *first.random])
    for _ in range(4):
        fit = give(project, np.concatenate(screen(project)))
    snapshot = project.snapshot()
    assert snapshot.label_count == 100 and 20 <= len(snapshot.sample) <= 26
    assert snapshot.sample.tolist() == list(range(len(snapshot.sample)))
    assert not set(fit.training) & set(snapshot.sample)

    chosen, random = screen(project, 8)
    logits = project.pile.features @ fit.head.layer.kernel + fit.head.layer.bias
    probabilities = np.sort(np.exp(logits) / np.exp(logits).sum(1, keepdims=True))
    margins = probabilities[:, -1] - probabilities[:, -2]
    candidates = np.setdiff1d(np.flatnonzero(snapshot.is_open), random)
    assert set(chosen) <= set(candidates[np.argsort(margins[candidates])[: 5 * len(chosen)]])
    assert len({*chosen, *random}) == 8


def test_the_sample_has_no_gaps_and_its_labels_and_copies_teach_nothing(project):
    project.pile.facts["digest"][100] = 5
    give(project, range(100, 160))
    fit = give(project, [*range(20), 21, 22], lambda row: "abcd"[row % 4 if row < 15 else 0])
    assert project.snapshot().sample.tolist() == list(range(20))
    assert set(fit.training) == {21, 22, *range(101, 160)}
    answers = (project.pile.features[:20] @ fit.head.layer.kernel + fit.head.layer.bias).argmax(1)
    correct = int(np.sum(answers == [row % 4 if row < 15 else 0 for row in range(20)]))
    shown = status._accuracy(fit.score)
    assert (shown["correct"], shown["examples"]) == (correct, 20) and correct <= 16
    wilson = binomtest(correct, 20).proportion_ci(method="wilson")
    assert shown["interval"] == pytest.approx(tuple(wilson))
    curve = learning.learning_curve(project.snapshot(), project.pile, fit)
    assert [score.labels for score in curve] == [15, 30, 61]


def test_a_model_that_labels_the_rest_is_later_scored_only_on_what_it_never_saw(project):
    give(project, range(100, 130))
    with pytest.raises(UserError, match="random sample needs 20 labels"):
        project.label_the_rest(True)
    give(project, range(24))
    project.label_the_rest(True)
    give(project, range(24, 40))  # These come too late to be held out.
    with open("labels.csv") as file:
        rows = {row["path"]: row for row in csv.DictReader(file)}
    by_row = [rows[f"photos/{project.pile.name(row)}"] for row in range(COUNT)]
    assert [row["split"] for row in by_row] == ["validation"] * 24 + ["train"] * (COUNT - 24)
    by_people = [index for index, row in enumerate(by_row) if row["source"] == "person"]
    assert by_people == [*range(40), *range(100, 130)]
    assert np.mean([row["label"] == "abcd"[index % 4] for index, row in enumerate(by_row)]) > 0.85


def test_similar_images_are_ranked_by_cosine(project):
    give(project, range(10))
    page = views.page_of(project, views.Query("similar", like=project.pile.ids[3]), 0, 6)
    cosines = project.pile.features[10:] @ project.pile.features[3]
    expected = [3, *(10 + np.argsort(-cosines)[:5])]
    assert [project.pile.rows[card["id"]] for card in page["images"]] == expected


def test_zero_shot_answers_suggest_until_there_are_enough_labels(project):
    edits.add_classes(project.store, list("abcd"))
    project.learner.zero_shot = {row: "abcd"[(row + 1) % 4] for row in range(200, 240)}
    fit = give(project, [0])
    assert fit.suggestions(project.pile, [200, 100]) == [("b",), ("b",)] and fit.score is None
    fit = give(project, range(100, 140))
    assert fit.suggestions(project.pile, [200]) == [("a",)]


@pytest.mark.parametrize(
    ("correct", "examples", "trend"),
    [((40, 45), 50, "rising"), ((45, 45), 50, "flat"), ((5, 15), 20, "unknown")],
)
def test_the_trend_compares_half_of_the_labels_with_all(correct, examples, trend):
    curve = [Score(50, correct[0], examples), Score(100, correct[1], examples)]
    assert status.trend_of(curve) == trend
