"""Lists the metrics and keys that apply to each task, and declares the `decision` section."""

from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from classifier.config import values as v
from classifier.config.section import Section, option

LabelKind = Literal["classes", "tags", "numbers"]
Link = Literal["softmax", "sigmoid", "identity"]  # what turns logits into answers
_Target = Annotated[float, Field(gt=0, lt=1), v.Numeric]


class TaskKeys(NamedTuple):
    """Holds what the config must know about one task that the `tasks` package implements."""

    metrics: tuple[str, ...]  # the available metrics, starting with the main metric
    labels: LabelKind = "classes"
    always_logged: int = 1  # how many of the leading metrics are always logged
    refused: tuple[str, ...] = ()  # the config keys that do not apply to the task

    @property
    def link(self) -> Link:
        links: dict[LabelKind, Link] = {"classes": "softmax", "tags": "sigmoid"}
        return links.get(self.labels, "identity")


_ONLY_FOR_TAGS = ("train_dataset.label_separator",)
TASKS = {
    "multiclass": TaskKeys(
        ("accuracy", "top_5", "balanced_accuracy", "macro_f1"), refused=_ONLY_FOR_TAGS
    ),
    "multilabel": TaskKeys(("mean_average_precision", "roc_auc"), "tags"),
    "regression": TaskKeys(
        ("mean_absolute_error", "r2", "root_mean_squared_error"),
        "numbers",
        always_logged=2,
        refused=(
            *_ONLY_FOR_TAGS,
            *("train_dataset.sampling", "train_dataset.first_label"),
            *("model.loss.label_smoothing", "model.loss.class_weights"),
            "model.distill.temperature",
            *("decision.calibrate", "decision.precision", "decision.recall"),
        ),
    ),
}


def task_for(labels: LabelKind) -> str:
    """Returns the name of the task that uses this kind of labels."""
    return next(name for name, keys in TASKS.items() if keys.labels == labels)


class Decision(Section):
    """Configures how model outputs become decisions.

    The calibration and thresholds are fitted on the validation data, and exported with the model.
    """

    calibrate: bool = option(
        False,
        "Calibrate the probabilities by temperature scaling, with the temperature that gives the "
        "lowest validation loss.",
    )
    precision: _Target | None = option(
        None,
        "The target precision. A confidence threshold is chosen so that at least this fraction "
        "of the accepted predictions is correct. Predictions below the threshold are marked "
        "`unsure`.",
    )
    recall: dict[v.Name, _Target] | None = option(
        None,
        "The target recall for each listed class or tag: at least this fraction of its images "
        "must be detected. A key such as `crack|dent` sets one target for several classes "
        "together.",
    )
    unfamiliar: _Target | None = option(
        None,
        "Out-of-distribution detection: mark an image `unfamiliar` if its features are far from "
        "the training images. The threshold is chosen so that this fraction of the validation "
        "images is marked, or less if the rare classes would otherwise be marked more often.",
    )

    @property
    def is_stated(self) -> bool:
        """Tells whether any key of the section is turned on."""
        return any(self.to_dict().values())
