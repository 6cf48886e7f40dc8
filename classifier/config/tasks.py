"""What the config knows of each task, and the `decision` section."""

from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from classifier.config import values as v
from classifier.config.section import Section, option

LabelKind = Literal["classes", "tags", "numbers"]
_Target = Annotated[float, Field(gt=0, lt=1), v.Numeric]


class TaskKeys(NamedTuple):
    """Declares a module of `tasks`."""

    metrics: tuple[str, ...]  # that it can log. The first is its main one
    labels: LabelKind = "classes"
    always_logged: int = 1  # the first this many metrics
    refused: tuple[str, ...] = ()  # the keys that mean nothing for it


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
    return next(name for name, keys in TASKS.items() if keys.labels == labels)


class Decision(Section):
    """Turns outputs into answers. It is fitted on validation data, and exported with the model."""

    calibrate: bool = option(False, "Scale the logits by the temperature with the lowest loss.")
    precision: _Target | None = option(
        None, "Answer only where at least this share is right. Elsewhere the answer is `unsure`."
    )
    recall: dict[v.Name, _Target] | None = option(
        None,
        "By class or tag: catch at least this share of its images. A key such as `crack|dent` is "
        "one target for several classes.",
    )
    unfamiliar: _Target | None = option(
        None, "Say `unfamiliar` of an image that is stranger than all but this share of ours."
    )

    @property
    def is_stated(self) -> bool:
        return any(self.to_dict().values())
