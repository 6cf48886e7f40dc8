"""Works out the facts that open a report. `overview.html` puts them into sentences."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from classifier.tasks.base import Task
from classifier.tasks.presentation import MIN_RELIABLE_EXAMPLES
from classifier.tasks.records import Details

# How the main score compares with the baseline. `unbeatable` means that the baseline is perfect.
Standing = Literal["better", "not clearly better", "no better", "unbeatable", "unknown"]


class Weakest(NamedTuple):
    """Names the class, tag or target on which the model does worst."""

    name: str
    scores: dict[str, Any]  # its row of the table by class, tag or target
    ties: list[str]  # the others that score just as low
    mistaken_for: str | None = None  # the commonest wrong answer, unless two are equally common


class Overview(NamedTuple):
    """Holds what a reader should know first about a model's scores."""

    standing: Standing
    has_few_examples: bool
    has_leaks: bool
    is_perfect: bool
    weakest: Weakest | None  # None if the model makes no mistake
    unmeasured: list[str]  # the classes or tags that no scored image has


def overview_of(details: Details, task: Task) -> Overview:
    """Judges a split's scores. `details` must include `figures.template_values`."""
    find_weakest = _WEAKEST_FINDERS.get(task.name)
    weakest = find_weakest(details) if find_weakest else None
    classes = details.get("classes", {})
    return Overview(
        standing=_standing(details, task),
        has_few_examples=details["examples"] < MIN_RELIABLE_EXAMPLES,
        has_leaks="without_leaks" in details,
        is_perfect=find_weakest is not None and weakest is None,
        weakest=weakest,
        unmeasured=[name for name, row in classes.items() if not row["examples"]],
    )


def _standing(details: Details, task: Task) -> Standing:
    baseline = details.get(f"baseline_{task.main}")
    if baseline is None:
        return "unknown"
    score = details[task.main]
    low, high = details["interval"] or (score, score)
    if task.main in task.scoring.minimised:
        is_unbeatable, is_better, is_clear = baseline == 0, score < baseline, high < baseline
    else:
        is_unbeatable, is_better, is_clear = baseline == 1, score > baseline, low > baseline
    if is_unbeatable:
        return "unbeatable"
    if not is_better:
        return "no better"
    return "better" if is_clear else "not clearly better"


def _lowest(rows: dict[str, dict[str, Any]], metric: str) -> Weakest | None:
    """Returns the row with the lowest score, or None if every known score is a perfect 1."""
    imperfect = {name: row[metric] for name, row in rows.items() if row[metric] not in (None, 1)}
    if not imperfect:
        return None
    name = min(imperfect, key=lambda name: imperfect[name])
    ties = [other for other in imperfect if other != name and imperfect[other] == imperfect[name]]
    return Weakest(name, rows[name], ties)


def _weakest_class(details: Details) -> Weakest | None:
    weakest = _lowest(details["classes"], "recall")
    if not weakest:
        return None
    names = list(details["classes"])
    wrong_answers = {
        names[predicted]: count
        for true, predicted, count in details["confusions"]
        if names[true] == weakest.name and predicted != true
    }
    most = max(wrong_answers.values(), default=0)
    commonest = [name for name, count in wrong_answers.items() if count == most]
    return weakest._replace(mistaken_for=commonest[0]) if len(commonest) == 1 else weakest


def _weakest_tag(details: Details) -> Weakest | None:
    return _lowest(details["classes"], "f1")


def _weakest_target(details: Details) -> Weakest | None:
    """Compares the targets by R², because their errors may be in different units."""
    inexact = {name: row for name, row in details["targets"].items() if row["mean_absolute_error"]}
    if not inexact:
        return None
    name = min(inexact, key=lambda name: inexact[name]["r2"])
    return Weakest(name, inexact[name], ties=[])


_WEAKEST_FINDERS: dict[str, Callable[[Details], Weakest | None]] = {
    "multiclass": _weakest_class,
    "multilabel": _weakest_tag,
    "regression": _weakest_target,
}
