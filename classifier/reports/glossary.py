"""Explains the terms that a report uses, in a sentence or two each."""

from typing import NamedTuple


class Term(NamedTuple):
    """Holds one entry of a report's glossary."""

    title: str
    meaning: str
    tasks: tuple[str, ...] | None = None  # the tasks whose reports use it; None is all of them


_CLASSES = ("multiclass",)
_TAGS = ("multilabel",)
_CLASSES_AND_TAGS = _CLASSES + _TAGS
_NUMBERS = ("regression",)

# A metric's key here is its key in the scores.
_TERMS = {
    "accuracy": Term("Accuracy", "The share of images that get the right class.", _CLASSES),
    "balanced_accuracy": Term(
        "Balanced accuracy",
        "The mean of the classes' recalls, so that a rare class counts as much as a common one.",
        _CLASSES,
    ),
    "mean_average_precision": Term(
        "Average precision",
        "How well the images that have a tag are ranked above the others, whatever the threshold. "
        "100% is a perfect ranking. The mean is taken over the tags.",
        _TAGS,
    ),
    "mean_absolute_error": Term(
        "Mean absolute error",
        "The average distance between the predicted and the true value, in the target's units.",
        _NUMBERS,
    ),
    "root_mean_squared_error": Term(
        "Root mean squared error",
        "An average error in the target's units, in which large errors count for more.",
        _NUMBERS,
    ),
    "r2": Term(
        "R²",
        "The share of the true values' variance that the model explains. 1 is perfect, 0 is no "
        "better than always predicting their mean, and less than 0 is worse.",
        _NUMBERS,
    ),
    "bias": Term(
        "Bias", "The average of predicted minus true. Above 0, the model aims too high.", _NUMBERS
    ),
    "interval": Term(
        "95% interval",
        "The range in which the score on many more such images probably lies. Scoring more "
        "images narrows it.",
    ),
    "baseline": Term(
        "Baseline", "The score of giving every image the same answer. A useful model beats it."
    ),
    "precision": Term(
        "Precision",
        "Of the images to which the model gives a label, the share that really have it.",
        _CLASSES_AND_TAGS,
    ),
    "recall": Term(
        "Recall",
        "Of the images that really have a label, the share that the model finds.",
        _CLASSES_AND_TAGS,
    ),
    "f1": Term(
        "F1",
        "The harmonic mean of precision and recall, which is high only if both are. Macro F1 is "
        "the mean over the labels, and micro F1 pools all their answers.",
        _CLASSES_AND_TAGS,
    ),
    "threshold": Term("Threshold", "The probability from which the model gives a tag.", _TAGS),
    "roc": Term(
        "ROC curve",
        "Recall against the false positive rate, which is the share of the other images that get "
        "the label too. The area under it (AUC) is 100% at best, and 50% for guessing.",
        _CLASSES_AND_TAGS,
    ),
    "calibration": Term(
        "Calibration",
        "Whether the model's confidence can be believed: answers given with 80% should be right "
        "80% of the time. The calibration error is the mean gap, and 0% is best.",
        _CLASSES,
    ),
    "coverage": Term(
        "Coverage",
        "The share of images that get an answer, if the least confident answers are withheld.",
        _CLASSES,
    ),
    "loss": Term("Loss", "The penalty for wrong answers that training minimises. Lower is better."),
    "splits": Term(
        "Validation and test images",
        "Both are kept out of training. Validation images help to choose the model, so their "
        "score may flatter it. Test images are only scored.",
    ),
    "out_of_fold": Term(
        "Out-of-fold",
        "The images are split into parts, called folds. Each part is scored by a model that was "
        "fitted to the other parts.",
    ),
}


def meaning_of(key: str) -> str:
    return _TERMS[key].meaning


def terms_for(task_name: str, is_out_of_fold: bool) -> dict[str, Term]:
    """Returns the terms that a report on this task uses, by their keys."""
    terms = {
        key: term for key, term in _TERMS.items() if term.tasks is None or task_name in term.tasks
    }
    if not is_out_of_fold:
        del terms["out_of_fold"]
    return terms
