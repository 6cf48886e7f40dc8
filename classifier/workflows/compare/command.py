"""Opens two models, compares them, and writes `compare.html` and `disagreements.csv`."""

import logging
import os
import shlex
from collections.abc import Iterable
from typing import Any

import numpy as np

from classifier.data import predictions, run_data, samples
from classifier.errors import UserError, argument, listing
from classifier.evaluation.comparison import Comparison, Side, in_new_spelling
from classifier.evaluation.cost import measure_costs
from classifier.reports import comparison_text, page
from classifier.runtime import ownership
from classifier.runtime.console import deduplicated_logs, show_logs
from classifier.runtime.files import absolute_if_given, files_at
from classifier.workflows.compare import images
from classifier.workflows.compare.contestant import Contestant

log = logging.getLogger(__name__)
PathLike = str | os.PathLike[str]
_PAGE, _TABLE = "compare.html", "disagreements.csv"


def compare(
    old: PathLike,
    new: PathLike,
    data: Any = None,
    *,
    destination: PathLike | None = None,
    image_dir: PathLike | None = None,
    overrides: Iterable[str] = (),
) -> dict[str, Any]:
    """Tests whether the model `new` is better than `old`, and returns the verdict and the scores.

    Each model is a run or an export. `data` is a path, a DataFrame or a pair of arrays. Without it,
    the models are compared on the images that both runs held out. With `destination`, the page and
    the table of disagreements are written to that folder. `image_dir` and `overrides` say how to
    read `data`, as in `evaluate`.
    """
    folder = None if destination is None else os.fspath(destination)
    return run_comparison(old, new, data, folder, image_dir, overrides).record()


def run_comparison(
    old_path: PathLike,
    new_path: PathLike,
    data: Any,
    destination: str | None,
    image_dir: PathLike | None = None,
    overrides: Iterable[str] = (),
    own_data: Any = None,
) -> Comparison:
    """Carries out one comparison. `own_data` is the `data=` that the new run was trained on."""
    show_logs()
    folder = absolute_if_given(destination)
    if folder:
        _check_destination(folder)
    old, new = Contestant(old_path), Contestant(new_path, own_data)
    for contestant in (old, new):
        for warning in contestant.model.warnings:
            log.warning(f"{contestant.name}: {warning}")
    names = _names_of_labels(old, new)
    keys = run_data.reading_keys(overrides, new.spec, "compare")
    with deduplicated_logs():
        if data is not None:
            path, given = (data, None) if isinstance(data, str | os.PathLike) else (None, data)
            source = images.Data(absolute_if_given(path), given, absolute_if_given(image_dir), keys)
            selection = images.from_data(old, new, source, names)
        elif keys or image_dir:
            name = f"train_dataset.{min(keys)}" if keys else argument("image_dir")
            raise UserError(f"{name}: says how to read data, but none was given. Remove it.")
        else:
            selection = images.held_out_by_both(old, new, names)
        log.info(f"Scoring both models on {len(selection.for_new):,} images.")
        comparison = _compare_on(selection, old, new)
    if folder:
        _write(comparison, folder, new.model.preprocessing.bit_depth)
    return comparison


def closing_lines(comparison: Comparison, destination: str) -> list[str]:
    """Returns the lines to print: the comparison, and where its files are."""
    lines = list(comparison_text.lines(comparison))
    lines.append(f"{destination}/{_PAGE} shows the images whose answers changed.")
    if comparison.changes and not comparison.test and comparison.task.presentation.has_names:
        table = shlex.quote(f"{destination}/{_TABLE}")
        labels = shlex.quote(f"{destination}/labels.csv")
        models = shlex.join([comparison.old.name, comparison.new.name])
        lines += [
            "To find out which model is right, label the disagreements, and compare on those:",
            f"  classifier label {table} --destination {labels}",
            f"  classifier compare {models} {labels}",
        ]
    return lines


def _names_of_labels(old: Contestant, new: Contestant) -> list[str]:
    """Returns the names that the data's labels may have. Refuses models with nothing in common."""
    old_task, new_task = old.model.task, new.model.task
    if old_task.name != new_task.name:
        raise UserError(
            f"{old.name} is a {old_task.name} model, but {new.name} is a {new_task.name} model. "
            "Name two models of one task."
        )
    old_names, new_names = in_new_spelling(old_task, new_task).class_names, new_task.class_names
    if set(old_names).isdisjoint(new_names):
        raise UserError(
            f"{old.name} answers {listing(old_names, 4)}, but {new.name} answers "
            f"{listing(new_names, 4)}. Name two models that have some of these in common."
        )
    if not new_task.presentation.has_names:  # Data for numbers has to have every target.
        return list(new_names)
    return list(dict.fromkeys([*new_names, *old_names]))


def _compare_on(selection: images.Selection, old: Contestant, new: Contestant) -> Comparison:
    old_answers, new_answers = old.answer(selection.for_old), new.answer(selection.for_new)
    (file,) = samples.files_of(selection.for_new, np.array([0]))
    old_cost, new_cost = measure_costs([old.model, new.model], file)
    old_task = in_new_spelling(old.model.task, new.model.task)
    return Comparison(
        Side(old.name, old_task, old_answers, old_cost, bool(old.records)),
        Side(new.name, new.model.task, new_answers, new_cost, bool(new.records)),
        selection.labelled,
        selection.is_labelled,
        selection.left_out,
        selection.notes,
    )


def _check_destination(folder: str) -> None:
    ownership.require_folder(folder, argument("destination"))
    page.check_page_path(f"{folder}/{_PAGE}")
    ownership.require_replaceable(
        f"{folder}/{_TABLE}", predictions.is_as_compare_writes, argument("destination")
    )


def _write(comparison: Comparison, folder: str, bit_depth: int | None) -> None:
    examples = comparison.examples
    rows = [
        (examples.path(each.row), each.old_answer, each.new_answer) for each in comparison.changes
    ]
    table = predictions.encode_disagreements(examples.kind, rows)
    files_at(folder).write(f"{folder}/{_TABLE}", table)
    page.write(page.two_models(comparison, bit_depth), f"{folder}/{_PAGE}")
