"""What each task's page draws of its `Details`. A task's template has its name."""

from collections.abc import Callable
from typing import Any

from classifier.evaluation.shipped import describe_scores, warnings_of
from classifier.reports import charts
from classifier.reports.charts import Series
from classifier.runs.spec import RunSpec
from classifier.tasks.base import Task
from classifier.tasks.multiclass.scoring import calibration_error
from classifier.tasks.records import Details

_MOST_IN_MATRIX = 30
_MOST_LINES = 16


def views(details: Details, spec: RunSpec, task: Task) -> dict[str, Any]:
    """Details that an earlier release has stored lack some keys."""
    found = {"by_column": details.get("by_column", {}), "has_figures": task.name in _VIEWS}
    found |= _VIEWS[task.name](details) if task.name in _VIEWS else {}
    return found | {
        "interval": task.scoring.interval(details),
        "doubts": warnings_of(spec, task, details["split"], details | found),
        "decided": list(describe_scores(task, details)),
    }


def _curves(details: Details) -> list[Any]:
    """Of each class or tag against the rest. Of many, those with the lowest F1."""
    curves = details.get("curves", {})
    worst = sorted(curves, key=lambda name: details["classes"][name]["f1"] or 0)[:_MOST_LINES]
    names = list(enumerate(name for name in curves if name in worst))
    some = f", the worst {len(names)}" * (len(details["classes"]) > _MOST_LINES)
    kinds = (
        ("precision_recall", "Precision against recall", "recall"),
        ("roc", "ROC: recall against false alarms", "share of the others that are taken for it"),
    )
    return [
        charts.chart(
            title + some,
            [Series(name, curves[name][key], at % 8, at >= 8) for at, name in names],
            (),
            x_name,
            is_share=True,
        )
        for key, title, x_name in kinds
    ]


def _multiclass(details: Details) -> dict[str, Any]:
    names, confusions = list(details["classes"]), details["confusions"]
    bins = [(each["confidence"], each["accuracy"]) for each in details["calibration"]]
    series = [Series("perfect", [(0, 0), (1, 1)], 7, True), Series("this model", bins, 0)]
    wrong = sorted((c for c in confusions if c[0] != c[1]), key=lambda cell: -cell[2])
    is_small = len(names) <= _MOST_IN_MATRIX
    rows = list(details["classes"].items())
    coverage = [Series("the surest first", details.get("coverage", []), 0)]
    return {
        "names": names,
        "baseline_accuracy": max(row["examples"] for _, row in rows) / details["examples"],
        "calibration_error": calibration_error(details["calibration"]),
        "charts": [
            charts.chart("How often it is right", series, (), "confidence", True),
            charts.chart("Accuracy of the answers given", coverage, (), "share answered", True),
        ],
        "curves": _curves(details),
        "matrix": {(t, p): count for t, p, count in confusions} if is_small else None,
        "map": None if is_small else charts.confusion_map(confusions, len(names)),
        "common": [(names[true], names[said], count) for true, said, count in wrong[:10]],
        "rows": rows if is_small else sorted(rows, key=lambda r: (r[1]["f1"] is None, r[1]["f1"])),
    }


def _regression(details: Details) -> dict[str, Any]:
    def scatter(name: str, points: list[tuple[float, float]]) -> Any:
        ends = [(points[at][0],) * 2 for at in (0, -1)]
        series = [Series("perfect", ends, 7, True), Series("an image", points, 0, is_scatter=True)]
        return charts.chart(f"Predicted {name}", series, (), f"true {name}", starts_at_zero=False)

    return {"charts": {name: scatter(name, x["points"]) for name, x in details["drawn"].items()}}


_VIEWS: dict[str, Callable[[Details], dict[str, Any]]] = {
    "multiclass": _multiclass,
    "multilabel": lambda details: {"charts": _curves(details)},
    "regression": _regression,
}
