"""Checks the multiclass scores against scikit-learn and their definitions."""

import re

import numpy as np
import pytest
import scipy.special
from sklearn import metrics
from sklearn.calibration import calibration_curve

from classifier.tasks.base import make_task
from classifier.tasks.multiclass import scoring
from classifier.tasks.records import Outputs

TASK = make_task("multiclass", "abcdefg")
LABELS = np.random.default_rng(0).choice([0, 0, 0, 1, 2, 4, 5, 6], 200)  # d is only predicted
LOGITS = np.random.default_rng(1).normal(size=(200, 7)) + 2 * np.eye(7)[LABELS]
OUTPUTS, PREDICTED = Outputs(LABELS, LOGITS), LOGITS.argmax(axis=1)
PROBABILITIES = scipy.special.softmax(LOGITS, axis=1)


@pytest.mark.filterwarnings("ignore:y_pred contains")
def test_the_metrics_are_scikit_learns(monkeypatch):
    monkeypatch.setattr(scoring, "_CHUNK_ROWS", 64)
    balanced = metrics.balanced_accuracy_score(LABELS, PREDICTED)
    assert TASK.scoring.metrics(OUTPUTS) == pytest.approx(
        {
            "loss": metrics.log_loss(LABELS, PROBABILITIES, labels=range(7)),
            "accuracy": metrics.accuracy_score(LABELS, PREDICTED),
            "top_5": metrics.top_k_accuracy_score(LABELS, LOGITS, k=5, labels=range(7)),
            "balanced_accuracy": balanced,
            "macro_f1": metrics.f1_score(LABELS, PREDICTED, average="macro"),
        }
    )
    assert TASK.scoring.baselines(OUTPUTS) == pytest.approx(
        {"baseline_accuracy": np.mean(LABELS == 0), "balanced_accuracy": balanced}
    )


def test_each_class_its_confusions_and_the_calibration():
    matrix, classes = (
        metrics.confusion_matrix(LABELS, PREDICTED),
        TASK.scoring.breakdown(OUTPUTS)["classes"],
    )
    assert classes["d"] == {"precision": 0, "recall": None, "f1": 0, "examples": 0}
    assert (classes["b"]["precision"], classes["b"]["recall"]) == pytest.approx(
        (matrix[1, 1] / matrix[:, 1].sum(), matrix[1, 1] / matrix[1].sum())
    )
    assert scoring.confusions(LABELS, PREDICTED) == [
        [*at, n] for at, n in np.ndenumerate(matrix) if n
    ]
    bins = [
        (each["accuracy"], each["confidence"])
        for each in TASK.scoring.figures(OUTPUTS)["calibration"]
    ]
    expected = calibration_curve(LABELS == PREDICTED, PROBABILITIES.max(axis=1), n_bins=10)
    np.testing.assert_allclose(np.transpose(bins), expected)


def test_a_tie_goes_to_the_first_class_in_the_step_and_in_evaluation():
    labels, logits = np.arange(7, dtype="i4"), np.zeros((7, 7), "f4")
    assert np.sum(TASK.objective.measure(logits, labels), axis=1).tolist() == [1, 5]
    found = TASK.scoring.metrics(Outputs(labels, logits))
    assert (found["accuracy"], found["top_5"]) == (1 / 7, 5 / 7)


@pytest.mark.parametrize("share", [0, 31 / 40, 1])
def test_the_interval_is_wilsons(share):
    z, n = 1.959964, 40
    half = z * np.sqrt(share * (1 - share) / n + z**2 / 4 / n**2)
    expected = (share + z**2 / 2 / n + np.array([-half, half])) / (1 + z**2 / n)
    assert scoring.wilson_interval(share, n) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("right", "count", "baseline", "expected"),
    [
        (126, 139, 126 / 139, ["is no better than always answering the commonest class (90.65%)"]),
        (129, 139, 126 / 139, ["is not clearly better"]),
        (22, 22, 0.2, ["22 test examples are too few to rely on: .* from 85% to 100%"]),
        (136, 139, 126 / 139, []),
        (500, 500, 1, ["all of one class"]),
    ],
)
def test_an_unreliable_score_gets_a_warning(right, count, baseline, expected):
    scores = {"accuracy": right / count, "examples": count, "baseline_accuracy": baseline}
    for words, doubt in zip(
        expected, TASK.presentation.reliability_warnings("test", scores), strict=True
    ):
        assert words in doubt or re.search(words, doubt)
