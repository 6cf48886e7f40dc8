"""Computes the scores, chart data and worst mistakes that a report shows for one checkpoint.

A finished run stores them in `predictions.json`, so its report can be rebuilt without the data.
"""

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
from classifier.evaluation.heatmaps import Heatmaps, overlay_heatmap
from classifier.evaluation.shipped import SeenImages, shipped_scores
from classifier.inference.decisions import Decisions
from classifier.inference.model import AnsweredSplit
from classifier.inference.opening import open_checkpoint
from classifier.models.network import Network
from classifier.runs.directory import RunDirectory, open_saved
from classifier.runs.spec import RunSpec
from classifier.tasks.base import Task
from classifier.tasks.records import Details, Outputs

_FILE = "predictions.json"
_MAX_MISTAKES = 24
_MAX_HEATMAPS = 8
_THUMBNAIL_SIDE = 128
_MAX_COLUMNS = 12
_MAX_VALUES_PER_COLUMN = 50


def make_details(
    spec: RunSpec,
    decisions: Decisions,
    answered: AnsweredSplit,
    seen: SeenImages,
    step: int,
    network: Network | None = None,
) -> Details:
    """Returns the report's data for one answered split.

    If `network`, which produced the outputs, is given, the worst mistakes also get heatmaps.
    """
    task = decisions.task
    split, examples, outputs, *_ = answered
    mistakes = _worst_mistakes(spec, task, answered, network)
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


def _worst_mistakes(
    spec: RunSpec, task: Task, answered: AnsweredSplit, network: Network | None
) -> list[dict[str, Any]]:
    """Describes the worst mistakes, worst first, each with a thumbnail of the model's input."""
    examples = answered.examples
    errors = task.scoring.errors(answered.outputs)
    preprocessing = in_tensorflow(spec.config.train_dataset)
    worst = np.argsort(-errors, kind="stable")[: min(_MAX_MISTAKES, np.count_nonzero(errors))]
    answers = answers_of(task, {key: values[worst] for key, values in answered.decided.items()})
    images = [preprocessing.from_bytes(file).numpy() for file in samples.files_of(examples, worst)]
    mistakes = [
        {
            "name": examples.names[index],
            "label": examples.label_text(index),
            "predicted": task.presentation.line(answer).strip(),
            "decision": answer.get("decision"),
            "picture": _thumbnail(pictures.as_image(pixels)),
        }
        for index, answer, pixels in zip(worst, answers, images, strict=True)
    ]
    if images and network and Heatmaps.can_explain(network):
        heatmaps = Heatmaps(network, task, preprocessing).compute(np.stack(images[:_MAX_HEATMAPS]))
        for mistake, pixels, heatmap in zip(mistakes, images, heatmaps, strict=False):
            height, width = pixels.shape[:2]
            enlarged = Image.fromarray(heatmap).resize((width, height), Image.Resampling.BILINEAR)
            mistake["heatmap"] = _thumbnail(overlay_heatmap(pixels, np.asarray(enlarged)))
    return mistakes


def compute_details(run: RunDirectory) -> Details:
    """Computes the report's data for a run that has not stored it, by scoring the run's data."""
    spec, checkpoint = open_saved(run)
    model = open_checkpoint(run, spec, checkpoint)
    if "test" in run.summary():
        split, examples = "test", run_data.read_run_split(run, spec, "test")
    else:
        split, examples = run_data.read_held_out_split(run, spec)
    answered = answer_split(model, split, examples)
    network = model.network.keras()
    return make_details(
        spec, model.decisions, answered, SeenImages.by(run), checkpoint.step, network
    )


def _by_column(
    task: Task, outputs: Outputs, examples: Examples, group_column: str | None
) -> Details:
    """Breaks the main metric down by each metadata column whose values repeat.

    A column's table has a row of [value, examples, score] for each of its commonest values.
    """
    columns = {} if examples.groups is None else {group_column or "group": examples.groups}
    tables: dict[str, Any] = {}
    for name, cells in (columns | dict(examples.columns)).items():
        cells = _bin_into_quartiles(cells[: len(outputs.labels)])
        values, value_ids, counts = np.unique(cells, return_inverse=True, return_counts=True)
        if 1 < len(values) <= 0.8 * len(cells) and len(tables) < _MAX_COLUMNS:
            rows = []
            for value_id in np.argsort(-counts, kind="stable")[:_MAX_VALUES_PER_COLUMN]:
                scores = task.scoring.metrics(outputs.subset(value_ids == value_id))
                rows.append([values[value_id], int(counts[value_id]), scores[task.main]])
            tables[name] = {"rows": rows, "values": len(values)}
    return tables


def _bin_into_quartiles(cells: np.ndarray) -> np.ndarray:
    """Replaces each value of a continuous column with its quartile's range, as text.

    A column of text, of integers, or of at most ten distinct numbers is returned unchanged.
    """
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
    """Returns the run's stored report data, or None if it is missing, damaged or outdated.

    The data is outdated if its release scored the targets before applying the decisions.
    """
    try:
        details = dict(json.loads(run.files.read(run / _FILE)))
    except (FileNotFoundError, ValueError, TypeError):
        return None
    is_outdated = "warnings" not in details and details.get("decision", {}).get("targets")
    return None if is_outdated else details


def _thumbnail(image: Image.Image) -> str:
    """Shrinks the image in place, and returns it as a data URL."""
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    return pictures.data_url(image)
