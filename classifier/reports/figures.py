"""Turns a split's `Details` into the charts and tables of a report.

A task with figures of its own has an entry in `_TASK_FIGURES`, and a template named after the task.
"""

from collections.abc import Callable
from typing import Any

from classifier.evaluation.shipped import describe_scores, warnings_of
from classifier.reports.charts import (
    COLOUR_COUNT,
    GREY,
    Chart,
    Series,
    confusion_heatmap,
    make_chart,
)
from classifier.runs.spec import RunSpec
from classifier.tasks.base import Task
from classifier.tasks.multiclass.scoring import calibration_error
from classifier.tasks.records import Details

_MAX_MATRIX_CLASSES = 30  # for a confusion matrix that is a table, and not a heatmap
_MAX_CURVES = 16  # in one chart
_MAX_LISTED_CONFUSIONS = 10


def template_values(details: Details, spec: RunSpec, task: Task) -> dict[str, Any]:
    """Returns what the report's templates need in addition to `details`.

    Details that an earlier release stored may lack some keys, such as `by_column` and `curves`.
    """
    has_figures = task.name in _TASK_FIGURES
    values = {"by_column": details.get("by_column", {}), "has_figures": has_figures}
    if has_figures:
        values |= _TASK_FIGURES[task.name](details)
    return values | {
        "interval": task.scoring.interval(details),
        "warning_lines": warnings_of(spec, task, details["split"], details | values),
        "decision_lines": list(describe_scores(task, details)),
    }


def _one_vs_rest_charts(details: Details) -> list[Chart | None]:
    """Returns the precision-recall and ROC charts, with one curve for each class or tag.

    If there are too many curves, only those of the classes with the lowest F1 are drawn.
    """
    curves = details.get("curves", {})
    lowest_f1 = sorted(curves, key=lambda name: details["classes"][name]["f1"] or 0)[:_MAX_CURVES]
    names = [name for name in curves if name in lowest_f1]
    suffix = f", for the {len(names)} lowest in F1" if len(details["classes"]) > _MAX_CURVES else ""

    def chart_of(key: str, title: str, x_label: str) -> Chart | None:
        series = [
            Series(name, curves[name][key], index % COLOUR_COUNT, is_dashed=index >= COLOUR_COUNT)
            for index, name in enumerate(names)
        ]
        return make_chart(title + suffix, series, x_label=x_label, is_percentage=True)

    return [
        chart_of("precision_recall", "Precision against recall", "recall"),
        chart_of("roc", "ROC: recall against false positive rate", "false positive rate"),
    ]


def _multiclass_figures(details: Details) -> dict[str, Any]:
    names = list(details["classes"])
    confusions = details["confusions"]
    class_rows = list(details["classes"].items())
    matrix = heatmap = None
    if len(names) <= _MAX_MATRIX_CLASSES:
        matrix = {(true, predicted): count for true, predicted, count in confusions}
    else:
        heatmap = confusion_heatmap(confusions, len(names))
        class_rows.sort(key=lambda item: (item[1]["f1"] is None, item[1]["f1"]))
    mistakes = [
        (names[true], names[predicted], count)
        for true, predicted, count in confusions
        if true != predicted
    ]
    mistakes.sort(key=lambda mistake: -mistake[2])
    bins = [(row["confidence"], row["accuracy"]) for row in details["calibration"]]
    calibration_chart = make_chart(
        "Calibration: accuracy against confidence",
        [Series("perfect", [(0, 0), (1, 1)], GREY, is_dashed=True), Series("this model", bins, 0)],
        x_label="confidence",
        is_percentage=True,
    )
    coverage_chart = make_chart(
        "Accuracy against coverage",
        [Series("most confident first", details.get("coverage", []), 0)],
        x_label="fraction of images answered",
        is_percentage=True,
    )
    return {
        "names": names,
        "baseline_accuracy": max(row["examples"] for _, row in class_rows) / details["examples"],
        "calibration_error": calibration_error(details["calibration"]),
        "charts": [calibration_chart, coverage_chart],
        "curves": _one_vs_rest_charts(details),
        "matrix": matrix,
        "confusion_heatmap": heatmap,
        "top_confusions": mistakes[:_MAX_LISTED_CONFUSIONS],
        "class_rows": class_rows,
    }


def _multilabel_figures(details: Details) -> dict[str, Any]:
    return {"charts": _one_vs_rest_charts(details)}


def _regression_figures(details: Details) -> dict[str, Any]:
    """Returns a scatter plot of predicted against true values for each target."""
    charts = {}
    for name, target in details["drawn"].items():
        points = target["points"]  # sorted by the true value
        lowest = points[0][0]
        highest = points[-1][0]
        series = [
            Series("perfect", [(lowest, lowest), (highest, highest)], GREY, is_dashed=True),
            Series("an image", points, 0, is_scatter=True),
        ]
        charts[name] = make_chart(
            f"Predicted {name}", series, x_label=f"true {name}", starts_at_zero=False
        )
    return {"charts": charts}


_TASK_FIGURES: dict[str, Callable[[Details], dict[str, Any]]] = {
    "multiclass": _multiclass_figures,
    "multilabel": _multilabel_figures,
    "regression": _regression_figures,
}
