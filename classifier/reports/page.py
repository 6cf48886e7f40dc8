"""The HTML pages: one file each, with nothing to fetch."""

import base64
import dataclasses
import hashlib
import importlib.resources
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jinja2

from classifier.config.files.reading import dump_config
from classifier.data import manifest
from classifier.errors import UserError, listing
from classifier.reports import charts, figures, fitted_head
from classifier.reports.charts import Series
from classifier.runs.directory import RunDirectory
from classifier.runs.spec import RunSpec
from classifier.runtime import ownership
from classifier.runtime.files import absolute, files_at
from classifier.tasks.base import Task, task_of
from classifier.tasks.records import Details

_SIGNATURE = b"""img-src data:; style-src 'unsafe-inline'">\n<link rel="icon" href="data:,">"""
_CURVES = {
    "learning_rate": "Learning rate",
    "examples_per_second": "Images a second",
    "sparsity": "Sparsity",
    "gradient_norm": "Gradient norm",
    "cumulative_gradient_norm": "Sum of gradient norms",
    "vector_difference_norm": "Distance from the start",
    "cosine_distance": "Cosine distance from the start",
}
_SHARES = ("accuracy", "mean_average_precision", "sparsity")
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("classifier.reports", ""),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["share"] = lambda value: "-" if value is None else f"{value:.2%}"
_TEMPLATES.filters["show"] = lambda value, task: task.presentation.show(value)
_TEMPLATES.filters["count"] = "{:,}".format


def _in_words(metric: str) -> str:
    return metric.replace("_", " ").capitalize()


def _as_line(path: str) -> str:
    return path.encode(errors="backslashreplace").decode()


_TEMPLATES.filters["in_words"] = _in_words
_TEMPLATES.filters["as_line"] = _as_line


Scored = set[tuple[int, str]]  # each image's digest and label


@dataclasses.dataclass(frozen=True)
class History:
    """Holds what a run has logged so far."""

    name: str
    spec: RunSpec
    lines: list[dict[str, Any]]
    summary: dict[str, Any]  # empty while a job runs
    best: dict[str, Any] | None
    scored: Mapping[str, Scored] = dataclasses.field(default_factory=dict)  # by split

    @classmethod
    def read(cls, run: RunDirectory) -> "History":
        """It changes nothing, so it is safe beside a running job."""
        spec = run.spec()
        summary = run.summary()
        saved = None if summary else run.checkpoints.newest_whole()[0]
        best = saved.metadata.progress.best if saved else summary.get("best")
        try:
            text = run.files.read(run / "metrics.jsonl")
            lines = [json.loads(line) for line in text.split(b"\n")[:-1]]  # the last is under way
        except (FileNotFoundError, ValueError):
            saved = saved or run.checkpoints.newest_whole()[0]
            lines = saved.metadata.progress.lines if saved else []
        splits = (split for split in spec.data if split in ("validation", "test"))
        scored = {split: manifest.labelled_digests(run.manifest(split)) for split in splits}
        return cls(run.shown, spec, lines, summary, best, scored)

    @property
    def status(self) -> str:
        return self.summary.get("status", "running, or killed")

    @property
    def head_description(self) -> str | None:
        """Says how the model was made if the run only fits a head, and is None otherwise."""
        return fitted_head.describe_fit(self.spec) if self.spec.config.only_fits_head else None

    def points(self, split: str, key: str) -> list[tuple[float, float]]:
        if self.spec.config.only_fits_head:
            return []
        return [(s["epoch"], s[key]) for s in self.lines if s["split"] == split and key in s]

    def stops(self) -> list[float]:
        stopped = [self.summary["step"]] if self.status in ("stopped", "failed") else []
        last = self.lines[-1] if self.lines else {"epoch": 0, "step": 1}
        return [step * last["epoch"] / last["step"] for step in self.spec.resumed_at + stopped]


class Mean(NamedTuple):
    """Holds one setting's score in a sweep."""

    title: str
    scored: int  # runs
    runs: int
    value: float | None
    interval: tuple[float, float] | None

    def describe(self, task: Task) -> str:
        if self.value is None:
            return "no score"
        ends = (
            " ({} to {})".format(*map(task.presentation.show, self.interval))
            if self.interval
            else ""
        )
        some = f", from {self.scored} of {self.runs} folds" * (self.scored < self.runs)
        return task.presentation.show(self.value) + ends + some


def sweep(name: str, metric: str, means: list[Mean], task: Task) -> str:
    spans = [each.interval or (each.value,) * 2 for each in means if each.value is not None]
    ticks = (
        charts.ticks(min(s[0] or 0 for s in spans), max(s[1] or 0 for s in spans))
        if spans
        else [0, 1]
    )
    return _TEMPLATES.get_template("sweep.html").render(
        name=name,
        metric=metric,
        means=means,
        task=task,
        ticks=ticks,
        x=lambda value: f"{100 * (value - ticks[0]) / (ticks[-1] - ticks[0]):.1f}%",
    )


def report(history: History, details: Details | None) -> str:
    def curve(key: str) -> dict[str, Any] | None:
        splits = enumerate(("train", "validation"))
        series = [Series(split, history.points(split, key), colour) for colour, split in splits]
        return charts.chart(titles[key], series, history.stops(), is_share=key in _SHARES)

    task = task_of(history.spec)
    titles = _titles([task])
    return _TEMPLATES.get_template("report.html").render(
        run=history,
        charts=list(filter(None, [*map(curve, titles), _environment_chart(history, task.main)])),
        tables=_method_tables(history, details, task),
        task=task,
        details=details and details | figures.views(details, history.spec, task),
        config=dump_config(history.spec.config).decode(),
    )


def comparison(histories: list[History]) -> str:
    def curve(key: str, split: str) -> dict[str, Any] | None:
        series = [
            Series(history.name, history.points(split, key), index % 8, index // 8 % 2 == 1)
            for index, history in enumerate(histories)
        ]
        return charts.chart(f"{titles[key]}, {split}", series, is_share=key in _SHARES)

    tasks = [task_of(history.spec) for history in histories]
    titles = _titles(tasks)
    values = [{key: value for key, value, _ in h.spec.config.leaves()} for h in histories]
    keys = dict.fromkeys(key for each in values for key in each if key != "model_dir")
    rows = {
        key: [
            "not used"
            if history.spec.config.only_fits_head and fitted_head.is_unused_key(key)
            else json.dumps(each.get(key), ensure_ascii=False, default=str)
            for history, each in zip(histories, values, strict=True)
        ]
        for key in keys
    }
    curves = (curve(key, split) for split in ("validation", "train") for key in titles)
    return _TEMPLATES.get_template("comparison.html").render(
        runs=histories,
        tasks=tasks,
        warnings=list(comparison_warnings(histories)),
        charts=list(filter(None, curves)),
        differences={key: row for key, row in rows.items() if len(set(row)) > 1},
    )


def comparison_warnings(histories: list[History]) -> Iterator[str]:
    """Says why the runs' scores cannot be compared as they stand."""
    for split in ("validation", "test"):
        scored = [history.scored[split] for history in histories if split in history.scored]
        images = [{digest for digest, _ in each} for each in scored]
        if any(each != images[0] for each in images):
            sizes = listing(f"{len(each):,}" for each in images)
            yield (
                f"the {split} scores are of different images ({sizes}, with "
                f"{len(set.intersection(*images)):,} in common), so they do not show which model "
                "is better. Give each run the same data, with `classifier evaluate --data_dir`."
            )
        elif any(each != scored[0] for each in scored):
            yield (
                f"the {split} scores are of the same images, but with different labels, so they "
                "do not show which model is better."
            )
    for history in histories:
        yield from (f"{history.name}: {warning}" for warning in history.spec.warnings)
        entries = filter(None, (history.best, history.summary.get("test")))
        if history.spec.config.decision.recall and any("warnings" not in x for x in entries):
            yield (
                f"{history.name}: a score here is from before its recall targets were applied. "
                "`classifier evaluate` scores the answers that it gives."
            )


def audit(
    name: str, count: int, sections: list[dict[str, Any]], labels: Sequence[str], earlier: list[Any]
) -> str:
    """`earlier` are the corrections that are in force, which the page saves with the new ones."""
    earlier = [(_as_line(path), label) for path, label in earlier]
    facts = {"name": name, "count": count, "labels": labels[:2000], "earlier": earlier}
    template = _TEMPLATES.get_template("audit.html")
    return template.render(sections=sections, script=_script("audit.js"), **facts)


def playground(class_names: Sequence[str]) -> str:
    """The front page of `serve`."""
    template = _TEMPLATES.get_template("playground.html")
    return template.render(names=listing(class_names, 30), script=_script("playground.js"))


def _script(name: str) -> dict[str, str]:
    """A page's policy lets only this text run."""
    text = (importlib.resources.files("classifier.reports") / name).read_text()
    return {
        "text": text,
        "sha256": base64.b64encode(hashlib.sha256(text.encode()).digest()).decode(),
    }


def write(html: str, path: str) -> None:
    check_place(path := absolute(os.path.expanduser(path)))
    files_at(path).write(path, html.encode(errors="replace"))


def check_place(path: str) -> None:
    if not path.lower().endswith((".html", ".htm")):
        raise UserError(f"--destination: {path} should end in .html.")
    ownership.require_replaceable(path, lambda page: _SIGNATURE in page, "--destination")


def _titles(tasks: list[Task]) -> dict[str, str]:
    """Of the curves, by their keys in the log."""
    return {"loss": "Loss"} | {task.main: _in_words(task.main) for task in tasks} | _CURVES


def _environment_chart(history: History, main: str) -> dict[str, Any] | None:
    keys = dict.fromkeys(key for line in history.lines for key in line if key.endswith(f"/{main}"))
    series = [
        Series(key.rpartition("/")[0], history.points("validation", key), index % 8, index >= 8)
        for index, key in enumerate(key for key in keys if key != f"worst/{main}")
    ]
    title = f"{_in_words(main)} by environment"
    return charts.chart(title, series, history.stops(), is_share=main in _SHARES)


def _method_tables(
    history: History, details: Details | None, task: Task
) -> dict[str, dict[str, str]]:
    """Of the checkpoint that is scored, or else of the last evaluation."""
    scored = [line for line in history.lines if line["split"] == "validation"] or history.lines
    same = [line for line in scored if details and line["step"] == details["step"]]
    line, tables = (same or scored or [{}])[-1], {}
    for split, found in (("Validation", line), ("Test", history.summary.get("test") or {})):
        tables[f"{split} {_in_words(task.main).lower()} by environment"] = {
            key.rpartition("/")[0]: task.presentation.show(value)
            for key, value in found.items()
            if key.endswith(f"/{task.main}")
        }
    tables["Sparsity by layer"] = {
        key.partition("/")[2] or "all": f"{value:.2%}"
        for key, value in line.items()
        if key.partition("/")[0] == "sparsity"
    }
    if "gradient_norm" in (best := history.best or {}):
        tables["The best model"] = {
            k: f"{v:,.6g}" for k, v in best.items() if isinstance(v, int | float)
        }
    return {title: rows for title, rows in tables.items() if rows}
