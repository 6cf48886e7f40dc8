"""What a report shows of one checkpoint's predictions. A finished run keeps it, for rebuilding."""

import itertools
import json
from typing import Any

import numpy as np
from PIL import Image

from classifier.config.tasks import TASKS
from classifier.data import run_data, samples
from classifier.data.examples import Examples
from classifier.data.images.tf_preprocessing import in_tensorflow
from classifier.evaluation import pictures
from classifier.evaluation.answers import answers_of
from classifier.evaluation.evaluate import answer_split
from classifier.evaluation.heatmaps import Heatmaps, painted
from classifier.evaluation.shipped import Seen, shipped_scores
from classifier.inference.decisions import Decisions
from classifier.inference.model import AnsweredSplit
from classifier.inference.opening import open_checkpoint
from classifier.models.network import Network
from classifier.runs.directory import RunDirectory, open_saved
from classifier.runs.spec import RunSpec
from classifier.tasks.base import Task
from classifier.tasks.records import Details, Outputs

_FILE = "predictions.json"
_MISTAKES, _EXPLAINED = 24, 8
_THUMBNAIL_SIDE = 128
_MOST_COLUMNS, _MOST_VALUES = 12, 50


def make_details(
    spec: RunSpec,
    decisions: Decisions,
    answered: AnsweredSplit,
    seen: Seen,
    step: int,
    network: Network | None = None,
) -> Details:
    """With the `network` that gave those outputs, the worst mistakes get heatmaps."""
    task, (split, examples, outputs, decided) = decisions.task, answered
    errors, preprocessing = (
        task.scoring.errors(outputs),
        in_tensorflow(spec.config.train_dataset),
    )
    worst = np.argsort(-errors, kind="stable")[: min(_MISTAKES, np.count_nonzero(errors))]
    said = answers_of(task, {key: values[worst] for key, values in decided.items()})
    images = [preprocessing.from_bytes(file).numpy() for file in samples.files_of(examples, worst)]
    mistakes = [
        {
            "name": examples.names[index],
            "label": examples.label_text(index),
            "predicted": task.presentation.line(answer).strip(),
            "decision": answer.get("decision"),
            "picture": _thumbnail(pictures.as_image(pixels)),
        }
        for index, answer, pixels in zip(worst, said, images, strict=True)
    ]
    if images and network and Heatmaps.can_explain(network):
        maps = Heatmaps(network, task, preprocessing).of(np.stack(images[:_EXPLAINED]))
        for mistake, pixels, heat in zip(mistakes, images, maps, strict=False):
            whole = Image.fromarray(heat).resize(pixels.shape[1::-1], Image.Resampling.BILINEAR)
            mistake["heatmap"] = _thumbnail(painted(pixels, np.asarray(whole)))
    return {
        "split": split,
        "step": step,
        "is_partial": len(outputs.labels) < len(examples),
        **shipped_scores(spec, decisions, answered, seen, ["loss", *TASKS[task.name].metrics]),
        **task.scoring.breakdown(outputs),
        **task.scoring.figures(outputs),
        "by_column": _by_column(task, outputs, examples, spec.config.train_dataset.group_column),
        "mistakes": mistakes,
    }


def details_of(run: RunDirectory) -> Details:
    """Computes the report's figures for a run that has stored none."""
    spec, checkpoint = open_saved(run)
    model = open_checkpoint(run, spec, checkpoint)
    if "test" in run.summary():
        split, examples = "test", run_data.own_data(run, spec, "test")
    else:
        split, examples = run_data.scored_data(run, spec)
    answered, network = answer_split(model, split, examples), model.network.keras()
    return make_details(spec, model.decisions, answered, Seen.by(run), checkpoint.step, network)


def _by_column(task: Task, outputs: Outputs, examples: Examples, group: str | None) -> Details:
    """The main metric for the commonest values of each column whose values repeat."""
    columns = {} if examples.groups is None else {group or "group": examples.groups}
    tables = dict[str, Any]()
    for name, cells in (columns | dict(examples.columns)).items():
        cells = _in_ranges(cells[: len(outputs.labels)])
        values, ids, counts = np.unique(cells, return_inverse=True, return_counts=True)
        if 1 < len(values) <= 0.8 * len(cells) and len(tables) < _MOST_COLUMNS:
            rows = [
                [
                    values[at],
                    int(counts[at]),
                    task.scoring.metrics(outputs.subset(ids == at))[task.main],
                ]
                for at in np.argsort(-counts, kind="stable")[:_MOST_VALUES]
            ]
            tables[name] = {"rows": rows, "values": len(values)}
    return tables


def _in_ranges(cells: np.ndarray) -> np.ndarray:
    """Measurements as their quartiles. Any other cells stay as they are."""
    try:
        values = np.array([float(cell or "nan") for cell in cells])
    except ValueError:
        return cells
    known = values[np.isfinite(values)]
    if len(set(known)) <= 10 or not (known % 1).any():
        return cells
    edges = np.quantile(known, np.linspace(0, 1, 5))
    names = np.array(
        [f"{low:.4g} to {high:.4g}" for low, high in itertools.pairwise(edges)], object
    )
    return np.where(np.isfinite(values), names[np.searchsorted(edges[1:-1], values)], "")


def store_details(run: RunDirectory, details: Details) -> None:
    run.files.write(run / _FILE, json.dumps(details).encode())


def stored_details(run: RunDirectory) -> Details | None:
    """Returns None too for the figures of a release that scored targets before the decisions."""
    try:
        details = dict(json.loads(run.files.read(run / _FILE)))
    except (FileNotFoundError, ValueError, TypeError):
        return None
    is_outdated = "warnings" not in details and details.get("decision", {}).get("targets")
    return None if is_outdated else details


def _thumbnail(image: Image.Image) -> str:
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    return pictures.data_url(image)
