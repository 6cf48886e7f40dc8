"""Reads the data, audits it, and writes `findings.csv` and `audit.html`."""

import csv
import functools
import io
import logging
import os
import shlex
from collections.abc import Iterable
from typing import NamedTuple

from classifier.config.suggesting import check_reading_keys
from classifier.config.tasks import TASKS
from classifier.data.account import UNREADABLE
from classifier.data.prepared import PreparedData
from classifier.errors import argument
from classifier.evaluation import pictures
from classifier.evaluation.audit.findings import KINDS, Audit, Finding
from classifier.reports import page
from classifier.reports.audit_page import AuditedImage, AuditPage, Card, Section
from classifier.runtime import ownership
from classifier.runtime.console import show_logs
from classifier.runtime.files import absolute, files_at
from classifier.text import escape_cell
from classifier.workflows.auto.request import Request
from classifier.workflows.backbone import feature_config, features_of

log = logging.getLogger(__name__)
_MAX_CARDS = 400  # on the page, for each kind of finding


class _CsvRow(NamedTuple):
    """Holds one row of `findings.csv`. The fields' names are the file's header."""

    kind: str
    path: str
    other: str  # the related image's path, or else the finding's note
    score: float


def audit(data: str, destination: str, overrides: Iterable[str]) -> list[str]:
    """Audits the data, writes the findings into `destination`, and returns a summary to print."""
    show_logs()
    overrides = list(overrides)
    check_reading_keys(overrides, "audit")
    folder = absolute(os.path.expanduser(destination))
    csv_path = f"{folder}/findings.csv"
    html_path = f"{folder}/audit.html"
    _check_destination(folder, csv_path)
    page.check_page_path(html_path)

    defaults = ["train_dataset.on_bad_image=skip"]
    request = Request(data, 1, None, [*defaults, *overrides], calibrates=False)
    splits = request.read(PreparedData())
    for line in splits.account.lines():
        log.info(line)
    config = feature_config(request, splits["train"])
    result = Audit(splits, config.task, config.train_dataset, features_of(config, splits))

    unreadable = splits.account.unused.get(UNREADABLE, [])
    files_at(csv_path).write(csv_path, _findings_csv(result, unreadable))
    image_count = sum(map(len, splits.values()))
    content = AuditPage(
        data=data,
        image_count=image_count,
        sections=_page_sections(result, unreadable, config.train_dataset.bit_depth),
        label_kind=TASKS[config.task].labels,
        label_names=splits["train"].class_names,
        earlier=splits.corrections,
    )
    page.write(page.audit(content), html_path)
    unreadable_note = f", unreadable: {len(unreadable):,}" if unreadable else ""
    return [
        f"Audited {image_count:,} images, and found {result.describe_counts()}{unreadable_note}.",
        f"Every finding is listed in {destination}/findings.csv. Open {destination}/audit.html, "
        "tick the images that are really wrong, and save the corrections. Then train with them:",
        f"  {_training_command(data, overrides, request.model_dir)}",
    ]


def _training_command(data: str, overrides: list[str], model_dir: str) -> str:
    """Returns the `auto` command that trains with the corrections saved from the page.

    The saved file includes any earlier corrections, so it replaces the file that `overrides` name.
    """
    words = ["classifier", "auto", data]
    if files_at(model_dir).exists(model_dir):  # That run was trained without these corrections.
        words += ["--model_dir", f"{model_dir}-corrected"]
    prefix = "train_dataset.corrections="
    for override in overrides:
        if not override.startswith(prefix):
            words += ["--set", override]
    return shlex.join([*words, "--set", f"{prefix}corrections.csv"])


def _check_destination(folder: str, csv_path: str) -> None:
    """Raises a UserError if writing the findings would overwrite one of the user's own files."""
    ownership.require_folder(folder, argument("destination"))
    header = ownership.starts_with(",".join(_CsvRow._fields) + "\n")
    ownership.require_replaceable(csv_path, header, argument("destination"))


def _findings_csv(audit: Audit, unreadable: list[str]) -> bytes:
    rows = []
    for finding in audit.findings:
        other = finding.note if finding.other is None else audit.path(finding.other)
        rows.append(_CsvRow(finding.kind, audit.path(finding.image), other, finding.score))
    rows += [_CsvRow("quality", path, UNREADABLE, 1.0) for path in unreadable]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(_CsvRow._fields)
    for row in sorted(rows, key=lambda row: (list(KINDS).index(row.kind), -row.score)):
        writer.writerow(
            [row.kind, escape_cell(row.path), escape_cell(row.other), f"{row.score:.6f}"]
        )
    return text.getvalue().encode(errors="backslashreplace")


def _page_sections(audit: Audit, unreadable: list[str], bit_depth: int | None) -> list[Section]:
    """Returns the sections of `audit.html`: one for each kind, with a card for each finding."""

    @functools.cache  # An image that is on several cards is rendered once.
    def describe_image(image: int) -> AuditedImage:
        split, examples, row = audit.locate(image)
        facts = examples.facts[row]
        return AuditedImage(
            path=audit.path(image),
            name=examples.names[row],
            split=split,
            label=audit.label(image),
            longer_side=int(max(facts["height"], facts["width"])),
            photo=lambda side: pictures.photo_of(examples, row, side, bit_depth),
        )

    def card(finding: Finding) -> Card:
        indices = [finding.image] if finding.other is None else [finding.other, finding.image]
        return Card([describe_image(image) for image in indices], finding.note, finding.score)

    sections = []
    for kind, title in KINDS.items():
        findings = [finding for finding in audit.findings if finding.kind == kind]
        paths = unreadable if kind == "quality" else []
        cards = [Card([AuditedImage(path, path)], UNREADABLE, 1) for path in paths[:_MAX_CARDS]]
        cards += map(card, findings[:_MAX_CARDS])
        sections.append(Section(kind, title, len(findings) + len(paths), cards))
    return sections
