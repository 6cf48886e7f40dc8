"""Renders and writes the HTML pages. Each page is one self-contained file."""

import base64
import hashlib
import importlib.resources
import os
import shlex
from collections.abc import Sequence
from typing import NamedTuple

import jinja2

from classifier.config.files.reading import dump_config
from classifier.errors import UserError, argument, listing
from classifier.evaluation.comparison import Comparison
from classifier.reports import changed_images, comparison_text, figures, glossary
from classifier.reports.audit_page import AuditPage
from classifier.reports.charts import COLOUR_COUNT, Chart, Series, axis_ticks, make_chart
from classifier.reports.differences import comparison_warnings, config_differences
from classifier.reports.history import History
from classifier.reports.overview import overview_of
from classifier.runtime import ownership
from classifier.runtime.files import absolute, files_at
from classifier.tasks.base import Task, task_of
from classifier.tasks.presentation import MIN_RELIABLE_EXAMPLES
from classifier.tasks.records import Details

# Every page contains this part of `layout.html`, which marks the file as safe to overwrite.
_SIGNATURE = b"""img-src data:; style-src 'unsafe-inline'">\n<link rel="icon" href="data:,">"""
_CURVE_TITLES = {
    "learning_rate": "Learning rate",
    "examples_per_second": "Images per second",
    "sparsity": "Sparsity",
    "gradient_norm": "Gradient norm",
    "cumulative_gradient_norm": "Sum of gradient norms",
    "vector_difference_norm": "Distance from the initial weights",
    "cosine_distance": "Cosine distance from the initial weights",
}
_PERCENTAGE_METRICS = ("accuracy", "mean_average_precision", "sparsity")


def _metric_title(metric: str) -> str:
    return metric.replace("_", " ").capitalize()


def read_asset(name: str) -> str:
    """Returns the text of one of this package's style sheets or scripts, such as `style.css`."""
    return (importlib.resources.files("classifier.reports") / name).read_text(encoding="utf-8")


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("classifier.reports", ""),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["percent"] = lambda value: "-" if value is None else f"{value:.2%}"
_TEMPLATES.filters["format_score"] = lambda value, task: task.presentation.show(value)
_TEMPLATES.filters["thousands"] = "{:,}".format
_TEMPLATES.filters["metric_title"] = _metric_title
_TEMPLATES.filters["shell_quote"] = shlex.quote
_TEMPLATES.globals["meaning_of"] = glossary.meaning_of
_TEMPLATES.globals["read_asset"] = read_asset


class Mean(NamedTuple):
    """Holds the mean validation score of one setting in a sweep."""

    title: str
    scored: int  # the number of the setting's runs that have a score
    runs: int
    value: float | None
    interval: tuple[float, float] | None  # the 95% confidence interval

    def describe(self, task: Task) -> str:
        """Formats the mean with its interval, and says so if some folds have no score."""
        if self.value is None:
            return "no score"
        text = task.presentation.show(self.value)
        if self.interval:
            low, high = map(task.presentation.show, self.interval)
            text += f" ({low} to {high})"
        if self.scored < self.runs:
            text += f", from {self.scored} of {self.runs} folds"
        return text


def sweep(name: str, metric: str, means: list[Mean], task: Task) -> str:
    """Returns the HTML of a sweep's page, which plots each setting's mean and interval."""
    ranges = [mean.interval or (mean.value, mean.value) for mean in means if mean.value is not None]
    ticks = [0.0, 1.0]
    if ranges:
        ticks = axis_ticks(min(low for low, _ in ranges), max(high for _, high in ranges))
    return _TEMPLATES.get_template("sweep.html").render(
        name=name,
        metric=metric,
        means=means,
        task=task,
        ticks=ticks,
        x_position=lambda value: f"{100 * (value - ticks[0]) / (ticks[-1] - ticks[0]):.1f}%",
    )


def report(history: History, details: Details | None) -> str:
    """Returns the HTML of a run's report. Without `details`, it has no per-class results."""
    task = task_of(history.spec)
    charts = []
    for key, title in _curve_titles([task]).items():
        series = [
            Series(split, history.curve_points(split, key), colour)
            for colour, split in enumerate(("train", "validation"))
        ]
        stops = history.interruption_epochs()
        charts.append(make_chart(title, series, stops, is_percentage=key in _PERCENTAGE_METRICS))
    charts.append(_environment_chart(history, task.main))
    tables = _method_tables(history, details, task)
    if details:
        details = details | figures.template_values(details, history.spec, task)
    return _TEMPLATES.get_template("report.html").render(
        run=history,
        charts=[chart for chart in charts if chart],
        tables=tables,
        task=task,
        details=details,
        overview=overview_of(details, task) if details else None,
        reliable_examples=MIN_RELIABLE_EXAMPLES,
        terms=glossary.terms_for(task.name, is_out_of_fold="out_of_fold" in (details or {})),
        config=dump_config(history.spec.config).decode(),
    )


def comparison(histories: list[History]) -> str:
    """Returns the HTML of a page that compares several runs' scores, curves and configs."""
    tasks = [task_of(history.spec) for history in histories]
    charts = []
    for split in ("validation", "train"):
        for key, title in _curve_titles(tasks).items():
            series = [
                Series(
                    history.name,
                    history.curve_points(split, key),
                    colour=index % COLOUR_COUNT,
                    is_dashed=index // COLOUR_COUNT % 2 == 1,
                )
                for index, history in enumerate(histories)
            ]
            is_percentage = key in _PERCENTAGE_METRICS
            charts.append(make_chart(f"{title}, {split}", series, is_percentage=is_percentage))
    return _TEMPLATES.get_template("comparison.html").render(
        runs=histories,
        tasks=tasks,
        warnings=list(comparison_warnings(histories)),
        charts=[chart for chart in charts if chart],
        differences=config_differences(histories),
    )


def two_models(comparison: Comparison, bit_depth: int | None) -> str:
    """Returns the HTML of the page of `compare`, which shows the images whose answers changed."""
    record, worse = comparison.record(), comparison.worse_classes
    return _TEMPLATES.get_template("compare.html").render(
        comparison=comparison,
        verdict=comparison_text.verdict(comparison),
        details=comparison_text.details(comparison),
        sides=[record["old"], record["new"]],
        classes=list(dict.fromkeys([*worse, *comparison.classes])),
        worse_count=len(worse),
        sections=changed_images.sections(comparison, bit_depth),
    )


def audit(content: AuditPage) -> str:
    """Returns the HTML of the page on which a user reviews an audit's findings."""
    return _TEMPLATES.get_template("audit.html").render(
        audit=content, data=content.for_script(), script=_inline_script("audit.js")
    )


def playground(class_names: Sequence[str]) -> str:
    """Returns the HTML of the front page of `classifier serve`, where a user can try photos."""
    template = _TEMPLATES.get_template("playground.html")
    return template.render(names=listing(class_names, 30), script=_inline_script("playground.js"))


def _inline_script(name: str) -> dict[str, str]:
    """Returns a script's text and hash. The page's security policy lets no other script run."""
    text = read_asset(name)
    return {
        "text": text,
        "sha256": base64.b64encode(hashlib.sha256(text.encode()).digest()).decode(),
    }


def write(html: str, path: str) -> None:
    """Writes a page to `path`, unless `check_page_path` refuses that path."""
    path = absolute(os.path.expanduser(path))
    check_page_path(path)
    files_at(path).write(path, html.encode(errors="replace"))


def check_page_path(path: str) -> None:
    """Raises if `path` is not an HTML file name, or holds a file that classifier did not write."""
    destination = argument("destination")
    if not path.lower().endswith((".html", ".htm")):
        raise UserError(f"{destination}: {path} should end in .html.")
    ownership.require_replaceable(path, lambda page: _SIGNATURE in page, destination)


def _curve_titles(tasks: list[Task]) -> dict[str, str]:
    """Returns the title of each training curve, by the curve's key in the metrics log."""
    main_metrics = {task.main: _metric_title(task.main) for task in tasks}
    return {"loss": "Loss"} | main_metrics | _CURVE_TITLES


def _environment_chart(history: History, metric: str) -> Chart | None:
    """Returns a chart of a validation metric in each environment, or None if there are none."""
    logged_keys = dict.fromkeys(key for line in history.lines for key in line)
    keys = [key for key in logged_keys if key.endswith(f"/{metric}") and key != f"worst/{metric}"]
    series = [
        Series(
            key.rpartition("/")[0],
            history.curve_points("validation", key),
            colour=index % COLOUR_COUNT,
            is_dashed=index >= COLOUR_COUNT,
        )
        for index, key in enumerate(keys)
    ]
    return make_chart(
        f"{_metric_title(metric)} by environment",
        series,
        history.interruption_epochs(),
        is_percentage=metric in _PERCENTAGE_METRICS,
    )


def _method_tables(
    history: History, details: Details | None, task: Task
) -> dict[str, dict[str, str]]:
    """Returns the tables of per-environment scores, sparsity and dynamics, by their titles.

    Validation scores and sparsity are those of the checkpoint that `details` describes, or else
    those of the last evaluation. Empty tables are left out.
    """
    candidates = [line for line in history.lines if line["split"] == "validation"] or history.lines
    if details:
        candidates = [line for line in candidates if line["step"] == details["step"]] or candidates
    line = candidates[-1] if candidates else {}
    tables = {}
    for split, scores in (("Validation", line), ("Test", history.summary.get("test") or {})):
        tables[f"{split} {_metric_title(task.main).lower()} by environment"] = {
            key.rpartition("/")[0]: task.presentation.show(value)
            for key, value in scores.items()
            if key.endswith(f"/{task.main}")
        }
    tables["Sparsity by layer"] = {
        key.partition("/")[2] or "all": f"{value:.2%}"
        for key, value in line.items()
        if key.partition("/")[0] == "sparsity"
    }
    best = history.best or {}
    if "gradient_norm" in best:
        tables["The best model"] = {
            key: f"{value:,.6g}" for key, value in best.items() if isinstance(value, int | float)
        }
    return {title: rows for title, rows in tables.items() if rows}
