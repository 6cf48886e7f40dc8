"""Reads the data, audits it, and writes `findings.csv` and `audit.html`."""

import csv
import io
import logging
import os
import shlex
from collections.abc import Iterable
from typing import Any

from classifier.config.files import reading
from classifier.config.files.layers import keys_in
from classifier.config.suggesting import DATASETS, TRAINING_KEYS
from classifier.data.account import UNREADABLE
from classifier.data.prepared import PreparedData
from classifier.errors import UserError
from classifier.evaluation import pictures
from classifier.reports import page
from classifier.runtime import ownership
from classifier.runtime.console import show_logs
from classifier.runtime.files import absolute, files_at
from classifier.text import as_cell
from classifier.workflows.audit.findings import KINDS, Audit, Finding
from classifier.workflows.auto import evidence, recipes
from classifier.workflows.auto.request import Request
from classifier.workflows.backbone import features_of

log = logging.getLogger(__name__)
_COLUMNS = ("kind", "path", "other", "score")
_OWN_KEYS = ("task", *DATASETS, "model.pretrained", "runtime.precision")
_MOST_SHOWN, _MOST_BYTES = 400, 3_500_000  # of each kind, on the page


def audit(data: str, destination: str, overrides: Iterable[str]) -> list[str]:
    """Returns the closing lines."""
    show_logs()
    _check_keys(overrides := list(overrides))
    folder = absolute(os.path.expanduser(destination))
    table, html = f"{folder}/findings.csv", f"{folder}/audit.html"
    _check_place(folder, table)
    page.check_place(html)
    usual = ["train_dataset.validation_fraction=0", "train_dataset.on_bad_image=skip"]
    request = Request(data, 1, None, [*usual, *overrides], decides=False)
    splits = request.read(PreparedData())
    for line in splits.account.lines():
        log.info(line)
    side = 224 if max(evidence.sides_of(splits["train"])) > 112 else 112
    keys = {"model.pretrained": recipes.SMALL.name, "model.finetune.fit_head": True}
    if not request.states("model.pretrained"):
        keys["train_dataset"] = evidence.image_keys(splits["train"], side, recipes.SMALL.multiple)
    config = request.config(recipes.merged(keys))
    features = features_of(config, splits)
    found = Audit(splits, config.task, config.train_dataset, features)
    unreadable = splits.account.unused.get(UNREADABLE, [])
    files_at(table).write(table, _table(found, unreadable))
    sections = _sections(found, unreadable, config.train_dataset.bit_depth)
    count = sum(map(len, splits.values()))
    names = splits["train"].class_names
    page.write(page.audit(data, count, sections, names, splits.corrections), html)
    lost = f", unreadable: {len(unreadable):,}" * bool(unreadable)
    return [
        f"Of {count:,} images, {found.counts()}{lost}.",
        f"All are in {destination}/findings.csv. Open {destination}/audit.html, tick what is "
        "really wrong, and save. Then:",
        f"  {_next_command(data, overrides, request.model_dir)}",
    ]


def _next_command(data: str, overrides: list[str], model_dir: str) -> str:
    """The saved file has the earlier corrections too, so it takes the place of theirs."""
    key = "train_dataset.corrections="
    kept = [each for each in overrides if not each.startswith(key)]
    flags = (word for each in (*kept, f"{key}corrections.csv") for word in ("--set", each))
    is_taken = files_at(model_dir).exists(model_dir)  # by a run without these corrections
    place = ["--model_dir", f"{model_dir}-corrected"] if is_taken else []
    return shlex.join(["classifier", "auto", data, *place, *flags])


def _check_keys(overrides: list[str]) -> None:
    for key in keys_in(reading.override_layer(overrides).values):
        is_known = any(f"{'.'.join(key)}.".startswith(f"{own}.") for own in _OWN_KEYS)
        if not (is_known or key in (("model",), ("runtime",))) or key[-1] in TRAINING_KEYS:
            raise UserError(
                f"{'.'.join(key)}: is not for `audit`, which takes the keys that say how the data "
                "is read, `task`, and model.pretrained. Remove it."
            )


def _check_place(folder: str, table: str) -> None:
    files = files_at(folder)
    if files.is_taken(folder) and not files.is_folder(folder):
        raise UserError(f"--destination: {folder} is a file. Name a folder.")
    header = ownership.starts_with(",".join(_COLUMNS) + "\n")
    ownership.require_replaceable(table, header, "--destination")


def _table(audit: Audit, unreadable: list[str]) -> bytes:
    rows = [
        (x.kind, audit.path(x.image), x.note if x.other is None else audit.path(x.other), x.score)
        for x in audit.findings
    ]
    rows += [("quality", path, UNREADABLE, 1.0) for path in unreadable]
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(_COLUMNS)
    for kind, path, other, score in sorted(rows, key=lambda r: (list(KINDS).index(r[0]), -r[3])):
        writer.writerow([kind, as_cell(path), as_cell(other), f"{score:.6f}"])
    return text.getvalue().encode(errors="backslashreplace")


def _sections(audit: Audit, unreadable: list[str], bit_depth: int | None) -> list[dict[str, Any]]:
    def shown(image: int) -> dict[str, str]:
        split, examples, index = audit.locate(image)
        picture = pictures.data_url(pictures.photo_of(examples, index, 176, bit_depth), "jpeg")
        about = {"name": examples.names[index], "split": split, "label": audit.label(image)}
        return about | {"path": audit.path(image), "picture": picture}

    def card(finding: Finding) -> dict[str, Any]:
        images = [shown(image) for image in (finding.other, finding.image) if image is not None]
        return {"images": images, "note": finding.note, "score": finding.score}

    sections = []
    for kind, title in KINDS.items():
        mine = [finding for finding in audit.findings if finding.kind == kind]
        lost = unreadable * (kind == "quality")
        cards: list[dict[str, Any]] = [
            {"images": [{"path": path, "name": path}], "note": UNREADABLE, "score": 1}
            for path in lost[:_MOST_SHOWN]
        ]
        size = len(str(cards))
        for finding in mine[:_MOST_SHOWN]:
            if size < _MOST_BYTES:
                cards.append(card(finding))
                size += len(str(cards[-1]))
        sections.append(
            {"kind": kind, "title": title, "count": len(mine) + len(lost), "cards": cards}
        )
    return sections
